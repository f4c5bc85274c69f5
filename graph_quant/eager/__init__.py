"""Quantized layers for `quantize_dynamic`, which needs no capture."""
