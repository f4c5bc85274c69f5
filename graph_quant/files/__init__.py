"""`save` and `load`: TorchScript, exported programs, safetensors and ONNX."""
