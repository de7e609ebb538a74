"""The re-prune job, with its rows, readings and runs, and the removal of old data."""
