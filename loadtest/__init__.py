"""Benchmarks and long checks of the service. From the repository's root: `python -m loadtest.NAME`."""
