"""Erasing units, or a whole model, from the home while it is in use."""
