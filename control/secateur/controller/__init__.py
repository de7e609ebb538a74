"""The process that runs the loop: its tick, its lease and its schedule."""
