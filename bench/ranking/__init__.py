"""The compression benchmark: our rankers beside their peers."""
