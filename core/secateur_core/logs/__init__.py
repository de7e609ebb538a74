"""Click logs on disk: finding the files, deciding what their columns are, and splitting the rows."""
