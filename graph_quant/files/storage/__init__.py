"""Replaces files and folders in one step, and only those that graph-quant may replace."""
