"""The version of graph-quant and of its runtime, which are released together."""

__version__ = "0.2.0"
