"""Within one `generate`, records a decoding step once and replays it for the later tokens."""
