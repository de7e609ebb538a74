"""What was served and what came of it.

`blocks` is the byte format, `writer` a worker's end of it, `segments` the sealed files and the watermarks in
the store, `reader` the way back to frames, and `export` the table that `secateur journal` writes.
"""
