"""ONNX files that stock ONNX Runtime runs. They need the extra `onnx`."""
