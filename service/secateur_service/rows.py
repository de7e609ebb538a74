"""A request's body to checked, plain values.

Most bodies take one pass of a decoder that is typed by the model's columns. Whatever it does not take, from a
boolean id to a mistake, goes through the general path, which alone words the errors.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta
from msgspec.structs import astuple

from secateur_core.errors import InputError
from secateur_core.features.batch import Batch, plain_values, raw_columns, values_struct
from secateur_core.features.schema import Column
from secateur_core.features.values import LARGEST
from secateur_service import wire
from secateur_service.limits import MAX_VALUE_LENGTH, Refusal

_Id = Annotated[str, Meta(max_length=MAX_VALUE_LENGTH)] | int | float | None
_PLAIN: dict[str, Any] = {"id": _Id, "quantity": Annotated[float, Meta(ge=-LARGEST, le=LARGEST)] | None}

Rows = list[tuple[Any, ...]]

_decode_predict = msgspec.json.Decoder(wire.Predict).decode
_decode_rank = msgspec.json.Decoder(wire.Rank).decode


class RowReader:
    def __init__(self, columns: Sequence[Column], max_rows: int) -> None:
        self.columns = columns
        self._max_rows = max_rows
        self._unfinished = [index for index, column in enumerate(columns) if column.kind not in _PLAIN]
        """The columns whose values the typed decoders leave raw."""
        self._typed_predict, self._typed_rank = _typed_decoders(columns)

    def read_predict(self, body: bytes) -> tuple[wire.Routed, Rows, Rows]:
        """The rows as tuples, which several requests can join: plain, and as they were sent."""
        unfinished: Sequence[int]
        try:
            request, unfinished = self._typed_predict(body), self._unfinished
        except (ValueError, RecursionError):
            request, unfinished = wire.parse(_decode_predict, body), range(len(self.columns))
            self._check_size(len(request.rows))
            raw = list(zip(*raw_columns(self.columns, request.rows), strict=True))
        else:
            self._check_size(len(request.rows))
            raw = list(map(astuple, request.rows))
        if not unfinished:
            return request, raw, raw
        return request, list(zip(*self._finish(list(zip(*raw, strict=True)), unfinished), strict=True)), raw

    def read_rank(self, body: bytes) -> tuple[wire.Rank, Batch, list[Any]]:
        """The batch, and its columns as they were sent."""
        unfinished: Iterable[int]
        try:
            request = self._typed_rank(body)
            context, items, unfinished = astuple(request.context), astuple(request.items), self._unfinished
            sizes = {len(values) for values in items if values is not UNSET}
        except (ValueError, RecursionError):
            sizes = set()
        if len(sizes) != 1:
            request = wire.parse(_decode_rank, body)
            context = tuple(request.context.get(column.name, UNSET) for column in self.columns)
            items = tuple(request.items.get(column.name, UNSET) for column in self.columns)
            unfinished = range(len(self.columns))
            sizes = {len(values) for values in items if values is not UNSET}
            sizes = sizes or set(map(len, request.items.values()))
        shared = tuple([values is UNSET for values in items])
        if shared != tuple([value is not UNSET for value in context]):
            raise self._misplaced(context, items)
        if len(sizes) != 1:
            lengths = ", ".join(f"{name!r} has {len(values)}" for name, values in request.items.items())
            raise InputError(f"The lists in `items` differ in length: {lengths[:500]}.")
        self._check_size(size := sizes.pop())
        columns = [(one,) if each is UNSET else each for one, each in zip(context, items, strict=True)]
        return request, Batch(size, self._finish(columns.copy(), unfinished), shared, (size,)), columns

    def _misplaced(self, context: Sequence[Any], items: Sequence[Any]) -> InputError:
        places = {
            column.name: (one is not UNSET) + (each is not UNSET)
            for column, one, each in zip(self.columns, context, items, strict=True)
        }
        if missing := [repr(name) for name, count in places.items() if count == 0]:
            return InputError(f"Neither `context` nor `items` has the column {', '.join(missing)}.")
        twice = [repr(name) for name, count in places.items() if count == 2]
        return InputError(f"Both `context` and `items` have the column {', '.join(twice)}.")

    def _check_size(self, size: int) -> None:
        if size > self._max_rows:
            raise Refusal(413, f"The request has {size} rows, and the limit is {self._max_rows}.")
        if not size:
            raise InputError("The request has no rows.")

    def _finish(self, columns: list[Any], indexes: Iterable[int]) -> list[Any]:
        for index in indexes:
            _check_lengths(self.columns[index], columns[index])
            columns[index] = plain_values(self.columns[index], columns[index])
        return columns


def _check_lengths(column: Column, values: Sequence[object]) -> None:
    lists = [value for value in values if type(value) is list]
    texts = [value for value in chain(values, *lists) if type(value) is str]
    if max(map(len, chain(lists, texts)), default=0) > MAX_VALUE_LENGTH:
        raise InputError(f"A value of the column {column.name!r} is longer than {MAX_VALUE_LENGTH}.")


def _decline(body: bytes) -> None:
    raise ValueError


def _typed_decoders(columns: Sequence[Column]) -> tuple[Callable[[bytes], Any], Callable[[bytes], Any]]:
    types = [_PLAIN.get(column.kind, Any) for column in columns]
    if (row := values_struct(columns, types)) is None:
        return _decline, _decline

    def decoder(*fields: Any) -> Callable[[bytes], Any]:
        return msgspec.json.Decoder(msgspec.defstruct("Body", fields, bases=(wire.Routed,), gc=False)).decode

    many: Any = list
    context = values_struct(columns, types, UNSET)
    items = values_struct(columns, (many[kind] for kind in types), UNSET)
    no_context = msgspec.field(default_factory=context)
    return (
        decoder(("rows", many[row])),
        decoder(("items", items), ("context", context, no_context), ("top_k", wire.Index | None, None)),
    )
