"""Click logs on disk: finding the files, deciding what their columns are, and splitting the rows."""

from secateur_core.tables.log import Log, read_batches, read_log
from secateur_core.tables.splitting import load_splits

__all__ = ["Log", "load_splits", "read_batches", "read_log"]
