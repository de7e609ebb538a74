"""Raw rows on their way to the encoder: checked, held by column, and otherwise changed as little as possible.

A plain value is text, an integer, a finite float or None for an id; a number or None for a quantity; Unix
seconds or None for a time; a tuple of ids for a list; and an array for a vector. A JSON parser yields the
first two by itself.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from operator import iadd
from typing import Any, NamedTuple

import msgspec

from secateur_core.errors import InputError
from secateur_core.features.schema import Column
from secateur_core.features.values import read_id, read_list, read_quantity, read_time, read_vector

_PLAIN_IDS = {str, int, type(None)}


class Batch(NamedTuple):
    size: int
    columns: Sequence[Sequence[Any]]
    """Plain values, in the order of the schema's columns."""
    shared: tuple[bool, ...] = ()
    """For each column, whether it holds a value for each request and not each row. Empty if none does."""
    sizes: Sequence[int] = ()
    """The rows of each request, if any column is shared."""

    def unshared(self) -> list[Sequence[Any]]:
        """The columns with a value for each row."""
        return [self.for_each_row(index) for index in range(len(self.columns))]

    def for_each_row(self, column: int) -> Sequence[Any]:
        values = self.columns[column]
        if not (self.shared and self.shared[column]):
            return values
        return [value for value, size in zip(values, self.sizes, strict=True) for _ in range(size)]


def join_batches(batches: Sequence[Batch]) -> Batch:
    """The batches have to share the same columns."""
    if len(batches) == 1:
        return batches[0]
    parts = zip(*(batch.columns for batch in batches), strict=True)
    sizes = [batch.size for batch in batches]
    return Batch(sum(sizes), [reduce(iadd, each, []) for each in parts], batches[0].shared, sizes)


@lru_cache(maxsize=1024)
def _split(column: Column, text: str) -> tuple[str, ...]:
    return tuple(read_list(column, text))


def plain_values(column: Column, values: Sequence[object]) -> Sequence[Any]:
    if column.kind == "list":
        return [
            _split(column, value) if isinstance(value, str) else tuple(read_list(column, value))
            for value in values
        ]
    if column.kind == "id" and set(map(type, values)) <= _PLAIN_IDS:
        return values
    read = {"id": read_id, "quantity": read_quantity, "time": read_time, "vector": read_vector}[column.kind]
    return [read(column, value) for value in values]


def values_struct(columns: Sequence[Column], types: Iterable[Any], *default: object) -> Any:
    """A struct with a field for each column, which JSON decodes into several times faster than into a dict.

    None if a name is repeated or has to be escaped in JSON, since msgspec has no struct for those.
    """
    names = {f"column_{index}": column.name for index, column in enumerate(columns)}
    if len(set(names.values())) < len(names) or b"\\" in msgspec.json.encode(names):
        return None
    fields: Any = [(name, kind, *default) for name, kind in zip(names, types, strict=True)]
    return msgspec.defstruct("Values", fields, rename=names, gc=False)


def raw_columns(columns: Sequence[Column], rows: Sequence[Mapping[str, object]]) -> list[list[object]]:
    try:
        return [[row[name] for row in rows] for name in (column.name for column in columns)]
    except KeyError:
        names = dict.fromkeys(column.name for column in columns)
        index, row = next(pair for pair in enumerate(rows) if not names.keys() <= pair[1].keys())
        missing = ", ".join(repr(name) for name in names if name not in row)
        raise InputError(f"Row {index} lacks the column {missing}. Send null for no value.") from None


def batch_of_rows(columns: Sequence[Column], rows: Sequence[Mapping[str, object]]) -> Batch:
    return Batch(len(rows), list(map(plain_values, columns, raw_columns(columns, rows))))
