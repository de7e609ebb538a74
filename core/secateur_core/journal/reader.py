"""Segments as polars frames. Bodies stay unparsed until `scored_rows` is asked for rows of theirs."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import astuple

from secateur_core.errors import InputError
from secateur_core.features.batch import values_struct
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.features.values import read_id, read_list, read_quantity, read_time
from secateur_core.home.registry import Registry
from secateur_core.journal.blocks import Block, unpack
from secateur_core.journal.segments import Segment

_STORED: dict[str, type[pl.DataType]] = {
    "request_id": pl.String,
    "unit": pl.String,
    "assigned": pl.String,
    "version": pl.String,
    "revision": pl.Int64,
    "probability": pl.Float64,
    "latency": pl.Float64,
    "error": pl.String,
    "layout": pl.String,
    "body": pl.Binary,
    "scores": pl.Binary,
}


@dataclass(frozen=True)
class Records:
    requests: pl.DataFrame
    """A row for each request: `time`, the fields of `blocks.Request`, and `rows`, how many were scored."""
    feedback: pl.DataFrame
    """A row for each index that a feedback lists: `time`, `request_id`, `row`, `clicked`. Repeats stay."""
    outages: tuple[tuple[float, float], ...]
    """Periods in which a writer had no room, and so dropped requests and refused feedback."""
    damaged_bytes: int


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


def read_segment(registry: Registry, segment: Segment) -> Records:
    """A segment that retention has deleted since it was listed reads as empty."""
    return read_bytes(registry.store.get(segment.key) or b"")


@_without_collection()
def read_bytes(data: bytes) -> Records:
    blocks, damaged = unpack(data)
    outages = tuple((block.refused_since, block.time) for block in blocks if block.refused_since is not None)
    return Records(_requests(blocks), _feedback(blocks), outages, damaged)


def _requests(blocks: Sequence[Block]) -> pl.DataFrame:
    times = [block.time for block in blocks for _ in block.requests]
    records = [astuple(request) for block in blocks for request in block.requests]
    columns = _transpose(records, len(_STORED))
    stored = (
        pl.Series(name, values, dtype) for (name, dtype), values in zip(_STORED.items(), columns, strict=True)
    )
    frame = pl.DataFrame([pl.Series("time", times, pl.Float64), *stored])
    return frame.with_columns(rows=(pl.col("scores").bin.size() // 4).cast(pl.Int64))


def _feedback(blocks: Sequence[Block]) -> pl.DataFrame:
    records = [record for block in blocks for record in block.feedback]
    heads = pl.DataFrame(
        {
            "time": [block.time for block in blocks for _ in block.feedback],
            "request_id": [record.request_id for record in records],
        },
        {"time": pl.Float64, "request_id": pl.String},
    )
    lists = [rows for record in records for rows in (record.shown, record.clicked)]
    owner = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64, len(lists)))
    rows = np.fromiter(chain.from_iterable(lists), np.int64, len(owner))
    return heads[owner // 2].with_columns(row=pl.Series(rows), clicked=pl.Series(owner % 2 == 1))


@_without_collection()
def scored_rows(
    requests: pl.DataFrame, columns: Sequence[Column], picks: pl.DataFrame | None = None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Two aligned frames: what is known of each scored row, and its raw `columns`, conformed.

    `picks` names the wanted rows by `request_id` and `row`; None means all. The first frame has the requests'
    columns without `layout`, `body` and `scores`, then those of `picks`, then `score`. A pick that matches no
    scored row is left out, and of requests with one id the first answered one counts. A value that is absent
    or does not fit its column is missing.
    """
    answered = requests.filter(pl.col("rows") > 0).unique("request_id", keep="first", maintain_order=True)
    if picks is None:
        picks = answered.select("request_id", row=pl.int_ranges("rows")).explode("row", empty_as_null=False)
    picks = picks.with_columns(pl.col("row").cast(pl.Int64))
    wanted = answered.join(picks, on="request_id", how="semi", maintain_order="left")
    known = (
        wanted.drop("layout", "body", "scores")
        .with_row_index("__request__")
        .join(picks, on="request_id", maintain_order="left_right")
        .filter(pl.col("row").is_between(0, pl.col("rows"), closed="left"))
    )
    request, row = known["__request__"].to_numpy(), known["row"].to_numpy()
    counts = wanted["rows"].to_numpy()
    scores = np.frombuffer(b"".join(wanted["scores"].to_list()), "<f4")
    known = known.drop("__request__").with_columns(
        score=pl.Series(scores[(np.cumsum(counts) - counts)[request] + row])
    )
    if not columns:
        return known, pl.DataFrame()
    bounds = np.searchsorted(request, np.arange(len(wanted) + 1)).tolist()
    names, rows, raw = [column.name for column in columns], row.tolist(), []
    decode_row = _row_decoder(columns)
    for body, start, end in zip(wanted["body"].to_list(), bounds, bounds[1:], strict=False):
        raw += _picked_rows(body, rows[start:end], names, decode_row)
    values = _transpose(raw, len(columns))
    return known, pl.DataFrame([_series(*pair) for pair in zip(columns, values, strict=True)])


class _Body(msgspec.Struct, gc=False):
    rows: list[msgspec.Raw] = []
    context: dict[str, Any] = {}
    items: dict[str, Any] = {}


_decode_body = msgspec.json.Decoder(_Body, float_hook=float).decode
RowDecoder = Callable[[msgspec.Raw], tuple[Any, ...]]


def _row_decoder(columns: Sequence[Column]) -> RowDecoder:
    struct = values_struct(columns, [Any] * len(columns), None)
    decode = msgspec.json.Decoder(struct or dict[str, Any], float_hook=float).decode
    names = [column.name for column in columns]
    return (lambda row: astuple(decode(row))) if struct else (lambda row: tuple(map(decode(row).get, names)))


def _picked_rows(
    data: bytes, picked: list[int], names: list[str], decode_row: RowDecoder
) -> list[tuple[Any, ...]]:
    try:
        body = _decode_body(data)
        if body.rows:
            return [decode_row(body.rows[row]) for row in picked]
    except (ValueError, RecursionError, IndexError):
        # The service skips keys that no model reads, so it can accept what cannot be parsed in full.
        return [(None,) * len(names)] * len(picked)
    last, count = max(picked, default=0), len(picked)
    parts = [
        map(each.__getitem__, picked)
        if type(each := body.items.get(name)) is list and last < len(each)
        else repeat(body.context.get(name), count)
        for name in names
    ]
    return list(zip(*parts, strict=True))


def _transpose(rows: Sequence[tuple[Any, ...]], width: int) -> Iterable[list[Any]]:
    flat = list(chain.from_iterable(rows))
    return (flat[index::width] for index in range(width))


def _series(column: Column, values: list[Any]) -> pl.Series:
    types = set(map(type, values)) - {type(None)}
    dtype = pl.String if column.kind in ("id", "list") else pl.Float64
    try:
        if column.kind == "quantity" and types <= {int, float}:
            return conform_series(pl.Series(column.name, values, pl.Float64), column)
        if types <= {str} or types == {int}:
            plain = pl.Series(column.name, values, pl.Int64 if int in types else pl.String)
            return conform_series(plain, column)
    except (InputError, TypeError, OverflowError):
        pass  # An id beyond 64 bits, or a value that does not fit: go through them one by one.
    return pl.Series(column.name, [_read(column, value) for value in values], dtype)


def _read(column: Column, value: object) -> str | float | None:
    try:
        if column.kind == "list":
            return column.separator.join(read_list(column, value))
        return {"id": read_id, "quantity": read_quantity, "time": read_time}[column.kind](column, value)
    except InputError:
        return "" if column.kind in ("id", "list") else None
