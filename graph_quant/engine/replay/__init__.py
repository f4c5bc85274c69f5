"""Skips the Python of a repeated call, where only the libraries' own code would run."""
