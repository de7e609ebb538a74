"""What is compressed: one file or folder for each kind of parent."""
