"""The feature schema: which raw columns a model needs, and how each becomes rows of its table."""

import math
from collections.abc import Iterable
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

ColumnKind = Literal["id", "quantity", "time", "list", "vector"]
End = Literal["first", "last"]
FieldKind = Literal["id", "list", "bucket", "hour", "weekday", "number"]


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """A raw column, which every request has to carry."""

    name: str
    kind: ColumnKind
    separator: str = "|"
    time_format: str | None = None
    """The strptime pattern of a time column that is neither Unix time nor ISO 8601."""
    dated: bool = False
    """Its times are real dates, so a number of five digits is a spreadsheet's day, and no second of 1970."""
    dates_back: bool = False
    """Its time is not the impression's. It is that of a release or a sign-up, whose age counts."""
    ordered: bool = False
    """Its ids may be counts as well as codes, so a model reads them in both ways."""
    loose: bool = False
    """Brackets, quotes and spaces around the ids of a list are no part of them."""
    padding: str = ""
    """What fills a list up, and is no id."""
    newest: End = "first"
    """The end of a list that is kept if it is too long."""
    width: int = 1
    """The length of a vector."""


def row_values(columns: Iterable[Column]) -> int:
    return sum(column.width for column in columns)


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One input of the model, read from one column. A `number` is passed on as it is and has no rows."""

    column: str
    kind: FieldKind
    vocabulary: tuple[str, ...] = ()
    """Ids in the order of their rows. The empty id stands for an empty cell."""
    edges: tuple[float, ...] = ()
    width: int = 1
    """How many values of a list are read."""
    part: int | None = None
    """Which of a vector's values it reads, or else the number of its `direction`."""
    direction: tuple[float, ...] = ()
    """It reads the product of a vector with this."""
    measure: Literal["age", "size"] | None = None
    """It reads the seconds from a time to that of the impression, or an id as a number."""

    @property
    def name(self) -> str:
        if self.part is not None:
            return f"{self.column}[{self.part}]"
        aspect = self.kind if self.kind in ("hour", "weekday") else self.measure
        return f"{self.column} ({aspect})" if aspect else self.column

    @property
    def is_derived(self) -> bool:
        """Whether its number has to be worked out from the column's value."""
        return self.part is not None or self.measure is not None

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
    """Whether it takes one column as it is: the shape is [rows], or [rows, width] for a vector."""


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
        widths = {column.name: column.width for column in self.columns if column.kind == "vector"}
        for index, row in enumerate(rows):
            row |= {name: [math.sin(index + at) for at in range(width)] for name, width in widths.items()}
        for field in (field for field in self.fields if not field.is_derived):
            values = field.vocabulary or field.edges or (1.0 if field.kind == "number" else blank,)
            for index, row in enumerate(rows):
                row[field.column] = values[index % len(values)]
        return rows

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def from_json(data: bytes) -> "Schema":
        return decode(data, Schema, FORMAT, "The feature schema")
