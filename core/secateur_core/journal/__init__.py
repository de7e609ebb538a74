"""What was served and what came of it.

A worker's `writer` appends `blocks` to an open segment in its `spool`. Each is compressed (`sealed`) and
becomes one of the store's `segments`. `watermarks` say up to when they are all there, and `trimming` deletes
the oldest. `reader` is the way back to frames, through `cells` and, for old segments, `format_1`. `export` is
the table that `secateur journal` writes.
"""
