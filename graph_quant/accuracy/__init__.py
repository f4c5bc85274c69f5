"""Measures the error against float, and lowers it with data or a tuned config."""
