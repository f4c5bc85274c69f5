"""What capture, the passes and lowering share about FX graphs."""
