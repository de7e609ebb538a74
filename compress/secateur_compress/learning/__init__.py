"""What parents and recipes share for training: rows, optimisers, calibration and weights files."""
