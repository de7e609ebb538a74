"""What every recipe shares: scan, allocate, search, export, time and gate."""
