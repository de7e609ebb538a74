"""The daily refresh: what live versions learn from the newest labels, and how that goes live."""
