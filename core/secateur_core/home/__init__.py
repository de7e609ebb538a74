"""What is stored: the store, the registry of versions, the rollout, and their formats."""
