"""TorchScript as an input: a module to capture, or one to quantize inside TorchScript."""
