"""A ranker's schema, fitted to the training rows alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from msgspec.structs import replace

from secateur_compress.learning.vectors import MOST_VALUES, directions_of
from secateur_core.errors import InputError
from secateur_core.features.derived import Derived, impression_time
from secateur_core.features.schema import UNKNOWN_ID, Column, Field, FieldKind, Schema
from secateur_core.logs.splits import LABEL, LOGGED
from secateur_core.quality.metrics import logits_of
from secateur_core.settings.loop import DAY

LEAST_RETURNS = 0.5
"""Ids seen once get rows if each would be expected back this often in another log of the same length."""
MAX_LIST_WIDTH = 64

_QUANTILE_ROWS, _SAMPLE_VALUES = 200_000, 20_000_000
_CYCLES: tuple[tuple[FieldKind, float], ...] = (("hour", 2 * DAY), ("weekday", 14 * DAY))


def fit_schema(
    train: pl.LazyFrame, columns: Sequence[Column], parent: Schema | None = None, *, fine: bool = False
) -> Schema:
    """A child keeps its `parent`'s buckets, and a row for each rare id that the parent knows.

    `fine` buckets suit a model that learns from scores, which have none of the noise of clicks.
    """
    fitter = _Fitter(train, columns, parent, fine)
    fields = tuple(field for column in columns for field in fitter.fields(column))
    if not fields:
        raise InputError("No column is left to learn from: the log needs an id, a quantity or a list.")
    return Schema(tuple(columns), fields)


def _named(name: str) -> pl.Expr:
    # Polars reads a name such as "^a$" or "*" as a pattern.
    return pl.selectors.by_name(name).as_expr()


class _Fitter:
    def __init__(
        self, train: pl.LazyFrame, columns: Sequence[Column], parent: Schema | None, fine: bool
    ) -> None:
        self._train, self._columns, self._fine = train, tuple(columns), fine
        self._rows = train.select(pl.len()).collect().item()
        self._known: dict[str, list[Field]] = defaultdict(list)
        for field in parent.fields if parent else ():
            self._known[field.column].append(field)

    def fields(self, column: Column) -> Iterator[Field]:
        values, value = self._train.select(value=_named(column.name)), pl.col("value")
        known = next((field for field in self._known[column.name] if field.kind == column.kind), None)
        if column.kind == "id":
            yield Field(column.name, "id", _vocabulary(values, known))
        if column.kind == "list":
            lists = values.select(value.str.split(column.separator))
            lengths = self._thinned(lists).select(value.list.len().quantile(0.999))
            width = int(np.clip(lengths.collect().item() or 1, 1, MAX_LIST_WIDTH))
            kept = value.list.head(width) if column.newest == "first" else value.list.tail(width)
            parts = lists.select(kept).explode("value").filter(value != "")
            yield Field(column.name, "list", _vocabulary(parts, known), width=width)
        elif column.kind == "time" and not column.dates_back:
            # A cycle that the log has not been round twice would only name the period in which a row fell.
            span = values.select(value.max() - value.min()).collect().item() or 0
            yield from (Field(column.name, kind) for kind, least in _CYCLES if span >= least)
        elif column.kind != "id" or column.ordered:
            yield from [each for each in self._known[column.name] if each.kind == "bucket"] or self._buckets(
                column
            )

    def _thinned(self, rows: pl.LazyFrame, most: int = _QUANTILE_ROWS) -> pl.LazyFrame:
        return rows.gather_every(1 + self._rows // most)

    def _buckets(self, column: Column) -> list[Field]:
        now, plain = impression_time(self._columns), Field(column.name, "bucket")
        target = LOGGED if LOGGED in self._train.collect_schema() else LABEL
        names = [
            column.name,
            *([now.name] if now and column.dates_back else []),
            *[target] * (column.width > MOST_VALUES),
        ]
        most = min(_QUANTILE_ROWS, _SAMPLE_VALUES // column.width)
        sample = self._thinned(self._train.select(map(_named, names)), most).collect()
        if column.width > MOST_VALUES:
            targets = sample[target].cast(float).to_numpy()
            directions = directions_of(
                sample[column.name].to_numpy(), logits_of(targets) if target == LOGGED else targets
            )
            fields = [
                replace(plain, part=at, direction=tuple(each)) for at, each in enumerate(directions.tolist())
            ]
        elif column.kind == "vector":
            fields = [replace(plain, part=part) for part in range(column.width)]
        elif column.kind == "quantity" or (column.dates_back and not now):
            fields = [plain]
        else:
            fields = [replace(plain, measure="age" if column.dates_back else "size")]
        derived = Derived(Schema(self._columns, tuple(fields))).of_frame(sample)
        numbers = (derived.get(field.name, sample[column.name]).to_numpy() for field in fields)
        return [
            replace(field, edges=_edges(each[np.isfinite(each)], self._rows, self._fine, field.is_derived))
            for field, each in zip(fields, numbers, strict=True)
        ]


def _vocabulary(values: pl.LazyFrame, known: Field | None) -> tuple[str, ...]:
    counts = values.filter(pl.col("value") != UNKNOWN_ID).group_by("value").len().collect(engine="streaming")
    once, twice = (int((counts["len"] == count).sum()) for count in (1, 2))
    is_known = pl.col("value").is_in(pl.Series(known.vocabulary if known else [], dtype=pl.String).implode())
    # Good and Turing's estimate of those returns is 2 × twice / once.
    kept = counts if 2 * twice >= LEAST_RETURNS * once else counts.filter((pl.col("len") > 1) | is_known)
    return tuple(kept.sort("len", "value", descending=[True, False])["value"].to_list())


def _edges(sample: np.ndarray, rows: int, fine: bool, derived: bool) -> tuple[float, ...]:
    """Buckets of equal count, more of them for a longer log. A value at an edge falls in the upper one."""
    if not len(sample):
        return ()
    buckets = int(np.clip(rows ** (1 / 3) / 2, 8, 128)) * (4 if fine else 1)
    distinct = np.unique(sample)
    firsts = np.arange(1, len(distinct))
    if len(distinct) > buckets:
        tops = np.unique(np.quantile(sample, np.linspace(0, 1, buckets + 1)[1:-1], method="lower"))
        firsts = np.searchsorted(distinct, tops[tops < distinct[-1]]) + 1
    # A module's numbers and derived ones have been rounded, and an edge between two values allows for that.
    return tuple(
        ((distinct[firsts - 1] + distinct[firsts]) / 2 if fine or derived else distinct[firsts]).tolist()
    )
