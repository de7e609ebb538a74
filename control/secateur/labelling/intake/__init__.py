"""From the journal in the store to what the labeller holds: which segments are new, and which are missing."""
