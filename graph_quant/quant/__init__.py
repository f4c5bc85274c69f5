"""Quantization itself: qparams, observers, and how a weight is rounded and stored."""
