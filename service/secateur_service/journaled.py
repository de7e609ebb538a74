"""Which of a request's values the journal keeps: those of the models' columns, and of listed keys."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec

from secateur_core.features.schema import Column
from secateur_core.journal.blocks import encode, pack_columns

Layout = Literal["rows", "items", "tensors"]
"""Where a body has its rows: as in /v1/predict, as in /v1/rank, or nowhere, since tensors are not kept."""

_Object = dict[str, msgspec.Raw]


class _Body(msgspec.Struct, gc=False):
    rows: list[_Object] = []
    context: _Object = {}
    items: _Object = {}


_decode_body = msgspec.json.Decoder(_Body).decode
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_scalar = msgspec.json.Decoder(str | int | float | bool | None).decode
_NULL = msgspec.Raw(b"null")


class JournaledColumns:
    def __init__(self, columns: Sequence[Column], listed: Sequence[str]) -> None:
        needed = [column.name for column in columns]
        self._listed = [name for name in dict.fromkeys(listed) if name not in needed]
        self.names = encode([*needed, *self._listed])
        self._flat = not self._listed and all(column.kind not in ("list", "vector") for column in columns)

    def pack(self, layout: Layout, raw: Sequence[Any], body: bytes) -> bytes:
        """`raw` has the values as they were sent: a tuple for each row, or a sequence for each column."""
        if layout == "rows":
            raw = raw[0] if self._flat and len(raw) == 1 else list(zip(*raw, strict=True))
        return pack_columns([*raw, *self._listed_values(body)] if self._listed else raw)

    def _listed_values(self, data: bytes) -> list[list[Any]]:
        """Nobody has checked these, so none may fail the request."""
        found: dict[str, list[Any]] = {name: [None] for name in self._listed}
        with suppress(ValueError, RecursionError):
            body = _decode_body(data)
            for name in self._listed:
                values = [row.get(name, _NULL) for row in body.rows] or [body.context.get(name, _NULL)]
                with suppress(ValueError):
                    found[name] = list(
                        map(_value, _decode_list(body.items[name]) if name in body.items else values)
                    )
        return list(found.values())


def _value(raw: msgspec.Raw) -> Any:
    """An array or an object is kept as its JSON."""
    try:
        return _decode_scalar(raw)
    except ValueError:
        return str(raw, errors="replace")
