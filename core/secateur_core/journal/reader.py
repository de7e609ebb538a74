"""Segments as polars frames. Values stay packed until `scored_rows` is asked for rows of theirs."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain

import msgspec
import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.features.values import read_id, read_list, read_quantity, read_time, read_vector
from secateur_core.journal.blocks import Request
from secateur_core.journal.cells import FLOAT, INTEGER, OTHER, TEXT, Cells
from secateur_core.journal.sealed import Index

_KINDS = dict(
    zip(
        Request.__struct_fields__,
        (TEXT, TEXT, TEXT, TEXT, INTEGER, FLOAT, FLOAT, TEXT, INTEGER, INTEGER, INTEGER),
        strict=True,
    )
)

ValuesOf = Callable[[int], bytes | memoryview]
"""A segment's values, by its number."""

Indexes = Mapping[int, Index]
"""By any numbers that the caller gives their segments."""


def _for_each_record(
    indexes: Indexes, counts_of: Callable[[Index], list[int]]
) -> tuple[np.ndarray, pl.DataFrame]:
    """The number of records in each batch, and each record's `segment` and `time`."""
    counts = np.fromiter(chain.from_iterable(map(counts_of, indexes.values())), np.int64)
    times = np.fromiter(chain.from_iterable(index.times for index in indexes.values()), np.float64)
    numbers = np.repeat(np.fromiter(indexes, np.uint32), [len(index.times) for index in indexes.values()])
    return counts, pl.DataFrame({"segment": np.repeat(numbers, counts), "time": np.repeat(times, counts)})


def requests_of(indexes: Indexes) -> pl.DataFrame:
    """A row for each request: `segment`, `time`, the fields of `Request`, and where its values are."""
    counts, frame = _for_each_record(indexes, lambda index: index.request_counts)
    cells, each = Cells(len(_KINDS), frame.height), np.arange(frame.height)
    records = b"".join(index.requests for index in indexes.values())
    cells.read(records, each * 0 - 1, np.arange(frame.height + 1), each * 0, each, np.arange(len(_KINDS)))
    fields = {
        name: _patched(cells.series(column, kind), dict(cells.others(column)))
        for column, (name, kind) in enumerate(_KINDS.items())
    }
    names, used = list[bytes](), [np.empty(0, np.int64)]
    for index in indexes.values():
        used.append(np.array(index.names_used, np.int64) + len(names))
        names += index.names
    size = pl.col("size")
    return frame.with_columns(
        **fields, names=pl.Series(names, dtype=pl.Binary).gather(np.repeat(np.concatenate(used), counts))
    ).with_columns(offset=size.cum_sum().over("segment") - size)


def _patched(series: pl.Series, values: Mapping[int, object]) -> pl.Series:
    return (
        series.scatter(list(values), pl.Series(list(values.values()), dtype=series.dtype))
        if values
        else series
    )


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would walk a segment's many small objects again and again, and they hold no cycles."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def feedback_of(indexes: Indexes) -> pl.DataFrame:
    """A row for each feedback: `segment`, `time`, `request_id`, how many rows were `shown`, and `entries`."""
    _, frame = _for_each_record(indexes, lambda index: index.feedback_counts)
    records = [record for index in indexes.values() for record in index.feedback_records()]
    lists = [rows for record in records for rows in (record.shown, record.clicked)]
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    entries = 2 * np.fromiter(chain.from_iterable(lists), "<u4", lengths.sum())
    entries += np.repeat(np.arange(len(lists), dtype="<u4") & 1, lengths)
    sizes = 4 * (lengths[::2] + lengths[1::2])
    packed = pl.lit(entries.tobytes()).bin.slice(pl.Series(np.cumsum(sizes) - sizes), pl.Series(sizes))
    return frame.with_columns(
        request_id=pl.Series([record.request_id for record in records], dtype=pl.String),
        shown=pl.Series(lengths[::2], dtype=pl.UInt32),
        entries=packed if records else pl.Series(dtype=pl.Binary),
    )


def listed_rows(feedback: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """For each index that a feedback lists: which feedback, and twice the index, plus 1 if it is a click."""
    entries = np.frombuffer(b"".join(feedback["entries"].to_list()), "<u4")
    return np.repeat(np.arange(feedback.height), feedback["entries"].bin.size().to_numpy() // 4), entries


def every_row(requests: pl.DataFrame) -> pl.DataFrame:
    """The picks of all rows that the journal has."""
    kept = requests.select("rows", "size").with_row_index("request").filter(pl.col("size") > 0)
    return kept.select("request", row=pl.int_ranges("rows")).explode("row", empty_as_null=False)


def scored_rows(
    requests: pl.DataFrame, picks: pl.DataFrame, columns: Sequence[Column], values_of: ValuesOf
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Two frames with a row for each pick: what is known of it, and its raw `columns`, conformed.

    A pick has `request`, a position in `requests`, and `row`, and they are sorted by both. The first frame
    has the columns of the picks and of their requests, and `score`. A value that does not fit is missing.
    """
    request, row = picks["request"].to_numpy(), picks["row"].to_numpy().astype(np.int64)
    offsets, counts = requests["offset"].to_numpy(), requests["rows"].to_numpy()
    cells, scores = Cells(len(columns), picks.height), np.empty(picks.height, "<f4")
    wanted = {column.name: index for index, column in enumerate(columns)}
    bounds = np.searchsorted(request, np.arange(requests.height + 1))
    picked = requests.select("segment", "names").with_row_index().filter(np.diff(bounds) > 0)
    last = data = None
    for (segment, names), part in sorted(picked.partition_by("segment", "names", as_dict=True).items()):
        last, data = segment, data if data and segment == last else values_of(segment)
        own = part["index"].to_numpy()
        sizes = bounds[own + 1] - bounds[own]
        edges = np.append(0, np.cumsum(sizes))
        places = np.repeat(bounds[own] - edges[:-1], sizes) + np.arange(edges[-1])
        at = offsets[request[places]] + 4 * row[places]
        scores[places] = np.frombuffer(data, np.uint8)[at[:, None] + np.arange(4)].view("<f4").ravel()
        targets = np.array([wanted.get(name, -1) for name in msgspec.msgpack.decode(names)])
        cells.read(data, offsets[own] + 4 * counts[own], edges, row[places], places, targets)
    known = requests.drop("names", "offset")[request].hstack(picks).with_columns(score=pl.Series(scores))
    return known, pl.DataFrame([_conformed(cells, wanted[column.name], column) for column in columns])


def _conformed(cells: Cells, index: int, column: Column) -> pl.Series:
    kinds, series = cells.kinds[index], None
    if column.kind == "vector":
        return _vectors(cells, index, column)
    for kind in [kind for kind in (TEXT, INTEGER, FLOAT) if (kinds == kind).any()] or [INTEGER]:
        raw = cells.texts(index) if kind == TEXT else cells.series(index, kind)
        try:
            part = conform_series(raw, column)
        except InputError:
            part = pl.Series(
                [_read(column, value) for value in raw], dtype=conform_series(raw.clear(), column).dtype
            )
        series = part if series is None else part.zip_with(pl.Series(kinds == kind), series)
    assert series is not None
    if (kinds == OTHER).any():
        series = _patched(series, {row: _read(column, value) for row, value in cells.others(index)})
    return series.alias(column.name)


def _vectors(cells: Cells, index: int, column: Column) -> pl.Series:
    matrix = np.full((len(cells.kinds[index]), column.width), np.nan, np.float32)
    texts = np.flatnonzero(cells.kinds[index] == TEXT)
    for row, value in chain(
        cells.others(index), zip(texts.tolist(), cells.texts(index).gather(texts), strict=True)
    ):
        with suppress(InputError):
            matrix[row] = read_vector(column, value)
    return pl.Series(column.name, matrix, pl.Array(pl.Float32, column.width))


def _read(column: Column, value: object) -> str | float | None:
    try:
        if column.kind == "list":
            return column.separator.join(read_list(column, value))
        return {"id": read_id, "quantity": read_quantity, "time": read_time}[column.kind](column, value)
    except InputError:
        return "" if column.kind in ("id", "list") else None
