"""A user's own PyTorch module, with its data and metric."""
