"""Looks through a TorchScript or .pt2 archive for code that no ordinary model has."""
