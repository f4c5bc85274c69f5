"""Portable forms, which keep the quantized weights and need only stock torch."""
