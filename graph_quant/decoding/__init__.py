"""The native decoding loop: one program over rows, and the texts that it advances."""
