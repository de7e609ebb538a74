"""The built-in rankers: their training, pruning and lowering."""
