"""What a ranker's child learns from: its parent, further teachers, and rows made up to ask them about."""
