"""Raw values to a ranker's ONNX inputs: from Python values for requests, from polars columns for files."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from secateur_core.features import lookups
from secateur_core.features.batch import Batch, batch_of_rows
from secateur_core.features.derived import Derived
from secateur_core.features.lookups import CUT, FLAG_BITS, NULL, UNSEEN, Lookup, Placed
from secateur_core.features.schema import FALLBACK, IDS, NUMBERS, PADDING, Column, Schema

if TYPE_CHECKING:
    import polars as pl

Inputs = dict[str, np.ndarray]

_MOST_PLANS = 32
_BUCKETS_AT_ONCE = 32
"""A bucket lookup's table grows with the square of its fields."""


class Encoded(NamedTuple):
    inputs: Inputs
    codes: np.ndarray
    """What `Encoder.count_misses` reads: a row for each slot, and a column for each raw row."""


class _Step(NamedTuple):
    look_up: Lookup
    columns: list[int]
    slots: np.ndarray
    shared: bool


def kept_ids(lists: "pl.Series", column: Column, width: int) -> "pl.Series":
    """Of each conformed list, the ids that a field of this width reads."""
    ids = lists.str.split(column.separator).list
    return ids.head(width) if column.newest == "first" else ids.tail(width)


def cut_lists(schema: Schema, frame: "pl.DataFrame") -> dict[str, float]:
    """For each column with lists that are too long for its field, their share of the conformed rows."""
    separators = {column.name: column.separator for column in schema.columns}
    cut = {
        field.column: frame[field.column].str.count_matches(separators[field.column], literal=True)
        >= field.width
        for field in schema.fields
        if field.kind == "list"
    }
    return {name: int(rows.sum()) / len(rows) for name, rows in cut.items() if rows.any()}


class Encoder:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        position = {column.name: index for index, column in enumerate(schema.columns)}
        # Numbers come last, so that the slots before them are the columns of `ids`.
        pairs = zip(schema.fields, schema.offsets, strict=False)
        ordered = sorted(pairs, key=lambda pair: pair[0].kind == "number")
        slots = [0, *accumulate(field.width for field, _ in ordered)]
        # A derived field reads a column of its own, which comes after the raw ones.
        self._derived = Derived(schema)
        places = {field: len(schema.columns) + index for index, field in enumerate(self._derived.fields)}
        placed = [
            Placed(field, places[field] if field.is_derived else position[field.column], offset, slot)
            for (field, offset), slot in zip(ordered, slots, strict=False)
        ]
        self._indexed = [each for each in placed if each.field.kind != "number"]
        self._numbers = placed[len(self._indexed) :]
        self._id_slots, self._slots = slots[len(self._indexed)], slots[-1]
        self._plans: dict[tuple[bool, ...], list[_Step]] = {}

    def encode_rows(self, rows: Sequence[Mapping[str, object]]) -> Inputs:
        return self.encode_batch(batch_of_rows(self.schema.columns, rows)).inputs

    def encode_batch(self, batch: Batch) -> Encoded:
        """A shared value is encoded once."""
        batch = self._derived.added_to(batch) if self._derived.fields else batch
        size, columns, sizes = batch.size, batch.columns, batch.sizes
        codes = np.empty((self._slots, size), np.int32)
        for look_up, sources, slots, shared in self._plan(batch.shared) if size else ():
            some = [columns[source] for source in sources]
            codes[slots] = look_up(some, len(sizes)).repeat(sizes, 1) if shared else look_up(some, size)
        inputs = {}
        if self._indexed:
            inputs[IDS] = np.ascontiguousarray((codes[: self._id_slots] >> FLAG_BITS).T)
        if self._numbers:
            numbers = np.empty((len(self._numbers), size), np.float32)
            for row, placed in zip(numbers, self._numbers, strict=True):
                values = columns[placed.column]
                row[:] = values if len(values) == size else np.array(values, np.float32).repeat(sizes)
            missing = np.isnan(numbers)
            numbers[missing] = 0
            codes[self._id_slots :] = missing * NULL
            inputs[NUMBERS] = np.ascontiguousarray(numbers.T)
        return Encoded(inputs, codes)

    def count_misses(self, codes: np.ndarray) -> dict[str, tuple[int, int, int]]:
        """By each field's name, how many values were unseen, how many missing, and how many lists cut."""
        flags = UNSEEN, NULL, CUT
        unseen, nulls, cuts = (((codes & flag).sum(1, np.int32) // flag).tolist() for flag in flags)
        return {
            field.name: (sum(unseen[slot : slot + field.width]), nulls[slot], cuts[slot])
            for field, _, _, slot in self._indexed + self._numbers
        }

    def unseen_rows(self, frame: "pl.DataFrame") -> dict[str, np.ndarray]:
        """For each column of ids or lists that is read, which conformed rows hold an id without a row."""
        return {
            each.field.column: np.any(
                np.equal(self._encode_series(each, frame[each.field.column]), FALLBACK), 0
            )
            for each in self._indexed
            if each.field.kind in ("id", "list")
        }

    @cached_property
    def _id_codes(self) -> dict[int, dict[object, int]]:
        fields = (placed for placed in self._indexed if placed.field.kind in ("id", "list"))
        return {placed.slot: lookups.id_codes(placed) for placed in fields}

    def _plan(self, shared: tuple[bool, ...]) -> list[_Step]:
        if (plan := self._plans.get(shared)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            once = [placed for placed in self._indexed if shared and shared[placed.column]]
            each = [placed for placed in self._indexed if not (shared and shared[placed.column])]
            plan = self._plans[shared] = self._steps(once, True) + self._steps(each, False)
        return plan

    def _steps(self, fields: Sequence[Placed], shared: bool) -> list[_Step]:
        groups: list[tuple[Lookup, Sequence[Placed]]] = []
        if ids := [placed for placed in fields if placed.field.kind == "id"]:
            groups.append((lookups.id_lookup(ids, [self._id_codes[placed.slot] for placed in ids]), ids))
        buckets = [placed for placed in fields if placed.field.kind == "bucket"]
        for start in range(0, len(buckets), _BUCKETS_AT_ONCE):
            some = buckets[start : start + _BUCKETS_AT_ONCE]
            groups.append((lookups.bucket_lookup(some), some))
        for placed in fields:
            if placed.field.kind == "list":
                newest = self.schema.columns[placed.column].newest
                groups.append((lookups.list_lookup(placed, self._id_codes[placed.slot], newest), [placed]))
            elif placed.field.kind in ("hour", "weekday"):
                groups.append((lookups.cycle_lookup(placed), [placed]))
        return [
            _Step(
                look_up,
                [placed.column for placed in group],
                np.array([placed.slot + part for placed in group for part in range(placed.field.width)]),
                shared,
            )
            for look_up, group in groups
        ]

    def encode_frame(self, frame: "pl.DataFrame") -> Inputs:
        """Encode a frame that `conform` has been through."""
        inputs, derived = {}, self._derived.of_frame(frame)

        def series_of(placed: Placed) -> "pl.Series":
            return derived[placed.field.name] if placed.field.is_derived else frame[placed.field.column]

        if self._indexed:
            ids = np.empty((self._id_slots, len(frame)), np.int32)
            for placed in self._indexed:
                for slot, rows in enumerate(self._encode_series(placed, series_of(placed))):
                    np.add(rows, placed.offset, out=ids[placed.slot + slot], dtype=np.int32, casting="unsafe")
            inputs[IDS] = np.ascontiguousarray(ids.T)
        if self._numbers:
            numbers = [series_of(placed).fill_null(0).to_numpy() for placed in self._numbers]
            inputs[NUMBERS] = np.stack(numbers, axis=1, dtype=np.float32)
        return inputs

    @cached_property
    def _enums(self) -> dict[int, "pl.Enum"]:
        import polars as pl

        return {placed.slot: pl.Enum(placed.field.vocabulary) for placed in self._indexed}

    def _encode_series(self, placed: Placed, series: "pl.Series") -> list[np.ndarray]:
        field = placed.field

        def look_up(ids: "pl.Series") -> np.ndarray:
            rows = ids.cast(self._enums[placed.slot], strict=False).to_physical().cast(int)
            return rows.fill_null(FALLBACK - field.first_row).to_numpy() + field.first_row

        if field.kind == "id":
            return [look_up(series)]
        if field.kind == "list":
            lists = kept_ids(series, self.schema.columns[placed.column], field.width)
            parts = (lists.list.get(slot, null_on_oob=True).fill_null("") for slot in range(field.width))
            return [np.where((part == "").to_numpy(), PADDING, look_up(part)) for part in parts]
        numbers = series.fill_null(0).to_numpy()
        if field.kind == "bucket":
            found = np.searchsorted(field.edges, numbers, side="right")
        else:
            found = lookups.cycle_steps(field.kind, numbers)
        return [np.where(series.is_null().to_numpy(), FALLBACK, field.first_row + found)]
