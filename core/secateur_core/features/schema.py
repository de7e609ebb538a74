"""The feature schema: which raw columns a model needs, and how each becomes rows of its table."""

from itertools import accumulate
from typing import Literal

import msgspec

from secateur_core.home.formats import decode

FORMAT = 2

IDS, NUMBERS, SCORE = "ids", "numbers", "score"
"""A ranker's ONNX inputs (int32 and float32, a row for each raw row) and its output (a probability)."""

IDS_BESIDE_PORTS = "secateur:ids"
"""The same as `ids`, for the refresh of a team's own graph, whose inputs may have any name."""

FALLBACK, PADDING = 0, 1
"""Rows that open a field's part of the table: any field's rare, unseen or missing value; a list's filler."""

UNKNOWN_ID = "<unknown>"
"""Stands in stored and made-up rows for an id that no model knows."""

ColumnKind = Literal["id", "quantity", "time", "list"]
FieldKind = Literal["id", "list", "bucket", "hour", "weekday", "number"]


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """A raw column, which every request has to carry."""

    name: str
    kind: ColumnKind
    separator: str = "|"
    time_format: str | None = None
    """The strptime pattern of a time column that is neither Unix time nor ISO 8601."""


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One input of the model, read from one column. A `number` is passed on as it is and has no rows."""

    column: str
    kind: FieldKind
    vocabulary: tuple[str, ...] = ()
    """Ids in the order of their rows. The empty id stands for an empty cell."""
    edges: tuple[float, ...] = ()
    width: int = 1
    """How many values of a list are read."""

    @property
    def name(self) -> str:
        return f"{self.column} ({self.kind})" if self.kind in ("hour", "weekday") else self.column

    @property
    def first_row(self) -> int:
        """Where the vocabulary or the buckets start, counted from the field's own first row."""
        return PADDING + 1 if self.kind == "list" else FALLBACK + 1

    @property
    def rows(self) -> int:
        if self.kind == "number":
            return 0
        sizes = {"bucket": len(self.edges) + 1, "hour": 24, "weekday": 7}
        return self.first_row + sizes.get(self.kind, len(self.vocabulary))


class Port(msgspec.Struct, frozen=True):
    """An input of a team's own graph, which takes the values of raw columns side by side."""

    name: str
    columns: tuple[str, ...]
    dtype: str
    """As numpy names it; `object` for text."""
    flat: bool = False
    """Whether its shape is [rows], and not [rows, columns]."""


class Schema(msgspec.Struct, frozen=True):
    """All fields share one table, in which each owns a run of rows."""

    columns: tuple[Column, ...]
    """The parent's columns, including those that no field reads any more."""
    fields: tuple[Field, ...]
    ports: tuple[Port, ...] = ()
    """If there are any, the graph takes these in place of `ids`. The fields then serve only the loop."""
    format: int = FORMAT

    @property
    def offsets(self) -> list[int]:
        """Each field's first row in the table, and then the table's length."""
        return [0, *accumulate(field.rows for field in self.fields)]

    def example_rows(self, count: int) -> list[dict[str, object]]:
        """Valid raw rows, put together from the vocabularies so that none is a row of anyone's log."""
        blank = 1.0 if self.ports else None  # A team's own graph may have no rule for a missing value.
        rows: list[dict[str, object]] = [
            {column.name: blank for column in self.columns} for _ in range(count)
        ]
        for field in self.fields:
            values = field.vocabulary or field.edges or (1.0 if field.kind == "number" else blank,)
            for index, row in enumerate(rows):
                row[field.column] = values[index % len(values)]
        return rows

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def from_json(data: bytes) -> "Schema":
        return decode(data, Schema, FORMAT, "The feature schema")
