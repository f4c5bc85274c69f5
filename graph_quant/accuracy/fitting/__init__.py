"""Chooses weights' smoothing and rounding from data, in one way for both entry points."""
