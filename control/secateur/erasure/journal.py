"""Erasing units from the journal."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from secateur.erasure.units import Units
from secateur_core.features.schema import Column
from secateur_core.home.registry import Registry
from secateur_core.journal import format_1, segments
from secateur_core.journal.blocks import block
from secateur_core.journal.reader import every_row, requests_of, scored_rows
from secateur_core.journal.sealed import Contents, compress_index, compress_values, read_index, without
from secateur_core.journal.segments import INDEX, Segment, Unreadable
from secateur_core.logs.splits import UNIT


def rows_of(contents: Contents, columns: Sequence[Column]) -> pl.DataFrame:
    """The columns of each journaled row, with its unit and its request's position."""
    requests = requests_of({0: contents.head})
    known, features = scored_rows(requests, every_row(requests), columns, lambda _: contents.values)
    return pl.DataFrame([*features, known["unit"].alias(UNIT), known["request"].alias("__request__")])


def erase_from_journal(registry: Registry, units: Units, known_ids: Collection[str]) -> tuple[int, list[str]]:
    """Returns the number of requests erased, and the keys of the segments that cannot be read.

    Feedback goes first, since only a request says whose it is. `known_ids` may have outlived theirs.
    """
    listed, damaged = segments.list_segments(registry), set()
    positions, ids = dict[Segment, set[int]](), set(known_ids)
    for segment in listed:
        try:
            contents, lost = segments.fetch(registry, segment)
        except Unreadable as error:
            damaged |= {segment} if error.reason == "damaged" else set()
            continue
        requests, rows = requests_of({0: contents.head}), rows_of(contents, units.columns)
        own = {*np.flatnonzero(requests["unit"].is_in(list(units.stand_ins)).fill_null(False)).tolist()}
        own.update(rows.filter(units.rows(rows.columns))["__request__"])
        # A rewrite drops the damaged bytes too, in which nobody can tell what stands.
        if own or lost:
            positions[segment] = own
            ids.update(requests["request_id"].gather(list(own)))
    for segment in (each for each in listed if ids and each not in damaged):
        if _has_feedback(registry, segment, ids):
            _rewrite(registry, segment, set(), ids)
    for segment, own in positions.items():
        _rewrite(registry, segment, own, ids)
    return sum(map(len, positions.values())), [segment.key for segment in damaged]


def _has_feedback(registry: Registry, segment: Segment, ids: set[str]) -> bool:
    try:
        index = read_index(segments.fetch_block(registry, segment, INDEX))
    except Unreadable:
        return False
    return any(feedback.request_id in ids for feedback in index.feedback_records())


def _rewrite(registry: Registry, segment: Segment, positions: set[int], ids: set[str]) -> None:
    if (data := registry.store.get(segment.key)) is None:
        return
    if segment.is_format_1:
        data = format_1.without(data, positions, ids)
    else:
        index, values = without(segments.contents_of(segment, data)[0], positions, ids)
        data = block(compress_index(index)) + block(compress_values(values))
    registry.store.put(segment.key, data)
