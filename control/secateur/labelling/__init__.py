"""From the journal to labelled rows: the join, its checkpoint, the feed's health and exclusions."""
