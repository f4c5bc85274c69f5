"""Where accuracy goes, and how to win it back."""
