"""Any PyTorch module, cut in place: criteria, methods and recovery."""
