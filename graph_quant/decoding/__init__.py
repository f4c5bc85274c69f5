"""The native decoding loop: one program over rows, and the sequences that it advances."""
