"""The loop: labelling what was served, judging rollouts, and re-pruning."""
