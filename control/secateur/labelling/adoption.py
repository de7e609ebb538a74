"""Going on from a checkpoint of format 1, or from the labelled files alone."""

from contextlib import suppress

import polars as pl

from secateur.labelling.checkpoint import FORMAT, Checkpoint, Cursor
from secateur.labelling.join import KEY, SEEN, memory_of
from secateur.labelling.labelled import REQUEST, list_labelled, read_rows
from secateur_core.errors import DamagedFile
from secateur_core.home.registry import Registry
from secateur_core.journal.segments import list_segments
from secateur_core.journal.watermarks import Watermarks
from secateur_core.logs.splits import TIME


def adopt(registry: Registry, state: Checkpoint, window: float) -> pl.DataFrame:
    """Fill in what such a checkpoint does not say. Returns the ids that have lately been labelled."""
    until, since = state.labelled_until, state.reread_from or 0.0
    if state.format == 1:
        read = [
            each
            for each in list_segments(registry, since)
            if each.is_format_1 and each.key <= state.health.through
        ]
    else:
        marks = Watermarks(registry).read()
        state.cursors = {name: Cursor(mark.until, mark.segments, mark.shown) for name, mark in marks.items()}
        read = [
            each
            for each in list_segments(registry, since - window)
            if each.is_format_1 or each.writer not in marks or each.number < marks[each.writer].segments
        ]
        state.health.through = max((each.key for each in read if each.is_format_1), default="")
    files = list_labelled(registry, until=until)
    state.pending = dict.fromkeys(each.key for each in read)
    state.complete_until, state.settled_until = until + window if until else 0.0, until
    state.accounted = {"labelled": sum(file.rows for file in files)}
    state.reread_from, state.format = None, FORMAT

    seen = [SEEN.to_frame()]
    for file in files:
        with suppress(DamagedFile):  # Monitoring and the job report it.
            recent = file.end > until - memory_of(window)
            if recent and (rows := read_rows(registry, file.key, [REQUEST, TIME])) is not None:
                ids = rows.rename({REQUEST: "request_id"}).unique("request_id")
                seen.append(
                    ids.select(KEY, fingerprint=None, closes=pl.col(TIME) + window, matched=True).cast(SEEN)
                )
    return pl.concat(seen)
