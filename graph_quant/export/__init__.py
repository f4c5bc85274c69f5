"""Ways out: TorchScript, exported programs, and the files that hold them."""
