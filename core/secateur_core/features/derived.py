"""Numbers that fields read and no column holds as such: a vector's parts, an age, the size of an id."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from secateur_core.features.batch import Batch
from secateur_core.features.schema import Column, Field, Schema

if TYPE_CHECKING:
    import polars as pl


def impression_time(columns: Sequence[Column]) -> Column | None:
    return next((column for column in columns if column.kind == "time" and not column.dates_back), None)


class Derived:
    """NaN stands for a missing number."""

    def __init__(self, schema: Schema) -> None:
        self.fields = [field for field in schema.fields if field.is_derived]
        self._places = {column.name: index for index, column in enumerate(schema.columns)}
        self._now = impression_time(schema.columns)
        self._runs = [list(run) for _, run in groupby(self.fields, lambda field: field.column)]
        self._directions = [np.array([field.direction for field in run]) for run in self._runs]

    def added_to(self, batch: Batch) -> Batch:
        """With a column for each of `fields`."""
        places = self._places

        def values_of(name: str) -> Sequence[Any]:
            return batch.for_each_row(places[name]) if name in times else batch.columns[places[name]]

        times = {field.column for field in self.fields if field.measure == "age"}
        times |= {self._now.name} if self._now else set()
        shared = batch.shared and tuple(
            batch.shared[places[field.column]] and field.column not in times for field in self.fields
        )
        return batch._replace(
            columns=[*batch.columns, *self._numbers(values_of)], shared=batch.shared + shared
        )

    def of_frame(self, frame: "pl.DataFrame") -> dict[str, "pl.Series"]:
        """By the fields' names, with null in place of NaN."""
        import polars as pl

        numbers = zip(self.fields, self._numbers(lambda name: frame[name].to_numpy()), strict=True)
        return {field.name: pl.Series(values, nan_to_null=True) for field, values in numbers}

    def _numbers(self, values_of: Callable[[str], Any]) -> Iterator[Any]:
        for run, directions in zip(self._runs, self._directions, strict=True):
            values = values_of(run[0].column)
            if run[0].measure == "size":
                yield _sizes(values)
            elif run[0].measure == "age":
                assert self._now
                yield np.asarray(values_of(self._now.name), float) - np.asarray(values, float)
            else:
                yield from _parts(run, directions, np.asarray(values, float))


def _parts(fields: Sequence[Field], directions: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    if not directions.size:
        return vectors.T[[field.part or 0 for field in fields]]
    missing = np.isnan(vectors)
    return np.where(missing.all(1), np.nan, directions @ np.where(missing, 0, vectors).T)


def _sizes(ids: Any) -> np.ndarray:
    sizes = dict.fromkeys(ids, np.nan)
    for value in sizes:
        with suppress(TypeError, ValueError, OverflowError):
            sizes[value] = float(value)
    return np.fromiter(map(sizes.__getitem__, ids), float, len(ids))
