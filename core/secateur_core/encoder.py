"""Raw values to a ranker's ONNX inputs: row by row for requests, column by column for files."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from secateur_core.errors import InputError
from secateur_core.schema import FALLBACK, IDS, NUMBERS, PADDING, Field, Schema
from secateur_core.values import read_id, read_list, read_quantity, read_time

if TYPE_CHECKING:
    import polars as pl

Inputs = dict[str, np.ndarray]

# Seconds in a step, steps in the cycle, and the step that 1970-01-01, a Thursday, falls on.
_CYCLES = {"hour": (3600, 24, 0), "weekday": (86400, 7, 3)}


class Encoder:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._columns = {column.name: column for column in schema.columns}
        self._indexed = [
            (field, offset)
            for field, offset in zip(schema.fields, schema.offsets, strict=False)
            if field.kind != "number"
        ]
        self._numbers = [field.column for field in schema.fields if field.kind == "number"]

    @cached_property
    def _lookups(self) -> list[dict[str, int]]:
        return [
            {value: row for row, value in enumerate(field.vocabulary, field.first_row)}
            for field, _ in self._indexed
        ]

    def encode_rows(self, rows: Sequence[Mapping[str, object]]) -> Inputs:
        ids, numbers = [], []
        for index, row in enumerate(rows):
            if missing := [name for name in self._columns if name not in row]:
                raise InputError(f"Row {index} lacks the column {', '.join(map(repr, missing))}.")
            ids.append(
                [
                    offset + local
                    for (field, offset), lookup in zip(self._indexed, self._lookups, strict=True)
                    for local in self._encode_value(field, lookup, row[field.column])
                ]
            )
            numbers.append([read_quantity(self._columns[name], row[name]) or 0.0 for name in self._numbers])
        inputs = {IDS: np.array(ids, np.int32)} if self._indexed else {}
        return inputs | ({NUMBERS: np.array(numbers, np.float32)} if self._numbers else {})

    def _encode_value(self, field: Field, lookup: dict[str, int], value: object) -> list[int]:
        column = self._columns[field.column]
        if field.kind == "id":
            return [lookup.get(read_id(column, value), FALLBACK)]
        if field.kind == "list":
            found = [lookup.get(part, FALLBACK) for part in read_list(column, value)[: field.width]]
            return found + [PADDING] * (field.width - len(found))
        number = (read_quantity if field.kind == "bucket" else read_time)(column, value)
        if number is None:
            return [FALLBACK]
        if field.kind == "bucket":
            return [field.first_row + bisect_right(field.edges, number)]
        step, steps, shift = _CYCLES[field.kind]
        return [field.first_row + int(number // step + shift) % steps]

    @cached_property
    def _enums(self) -> list["pl.Enum"]:
        import polars as pl

        return [pl.Enum(field.vocabulary) for field, _ in self._indexed]

    def encode_frame(self, frame: "pl.DataFrame") -> Inputs:
        """Encode a frame that `conform` has been through."""
        inputs = {}
        if self._indexed:
            slots = [
                offset + slot
                for (field, offset), enum in zip(self._indexed, self._enums, strict=True)
                for slot in self._encode_column(field, enum, frame[field.column])
            ]
            inputs[IDS] = np.stack(slots, axis=1, dtype=np.int32)
        if self._numbers:
            numbers = [frame[name].fill_null(0).to_numpy() for name in self._numbers]
            inputs[NUMBERS] = np.stack(numbers, axis=1, dtype=np.float32)
        return inputs

    def _encode_column(self, field: Field, enum: "pl.Enum", series: "pl.Series") -> list[np.ndarray]:
        def look_up(ids: "pl.Series") -> np.ndarray:
            rows = ids.cast(enum, strict=False).to_physical().cast(int) + field.first_row
            return rows.fill_null(FALLBACK).to_numpy()

        if field.kind == "id":
            return [look_up(series)]
        if field.kind == "list":
            lists = series.str.split(self._columns[field.column].separator)
            parts = (lists.list.get(slot, null_on_oob=True).fill_null("") for slot in range(field.width))
            return [np.where((part == "").to_numpy(), PADDING, look_up(part)) for part in parts]
        numbers = series.fill_null(0).to_numpy()
        if field.kind == "bucket":
            found = np.searchsorted(field.edges, numbers, side="right")
        else:
            step, steps, shift = _CYCLES[field.kind]
            found = (numbers // step + shift).astype(np.int64) % steps
        return [np.where(series.is_null().to_numpy(), FALLBACK, field.first_row + found)]
