"""Telling whether clients still report what was shown and clicked, and send sound values."""
