"""Pruning of any PyTorch module: criteria, methods, recovery and the stored form."""
