"""`compile`: records the ops that a model's own Python calls, and runs them as a fused plan."""
