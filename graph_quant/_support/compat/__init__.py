"""The private and version-dependent names of torch that graph-quant uses, by subject."""
