"""Finding the files of a log, and reading them as one table."""
