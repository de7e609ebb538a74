"""The built-in rankers and their training."""
