"""Benchmarks of the loop."""
