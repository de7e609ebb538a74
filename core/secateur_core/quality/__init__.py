"""Metrics with their sampling errors, for the gate and the loop alike."""
