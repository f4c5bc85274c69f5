"""The native decoding loop behind `generate`. docs/generate.md describes it."""
