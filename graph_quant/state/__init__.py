"""The `state_dict` of a quantized module: its keys, and reading those of every format."""
