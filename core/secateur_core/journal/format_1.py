"""Segments of format 1, which hold each request's JSON as it arrived."""

from collections.abc import Collection
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from secateur_core.journal.blocks import (
    Batch,
    Feedback,
    Request,
    block,
    encode,
    feedback_batch,
    fingerprint,
    intact_blocks,
    pack_columns,
    request_batch,
)
from secateur_core.journal.sealed import Contents, join_batches

_Request = tuple[str, str | None, str, str | None, int, float, float, str | None, str, bytes, bytes]
"""The first eight fields of `Request`, then the layout, the body and the scores."""


class _Block(msgspec.Struct, array_like=True):
    time: float
    requests: list[_Request]
    feedback: list[Feedback]
    refused_since: float | None = None


class _Body(msgspec.Struct):
    rows: list[dict[str, Any]] = []
    context: dict[str, Any] = {}
    items: dict[str, Any] = {}


_decode_block = msgspec.msgpack.Decoder(_Block).decode
_decode_body = msgspec.json.Decoder(_Body, float_hook=float).decode


def read_format_1(data: bytes) -> tuple[Contents, int]:
    """The contents, and the number of damaged bytes."""
    payloads, damaged = intact_blocks(data)
    batches: list[Batch] = []
    for stored in map(_decode_block, payloads):
        found = [*map(_converted, stored.requests), feedback_batch(stored.feedback)]
        found[-1].refused_since = stored.refused_since
        for batch in found:
            batch.time = stored.time
        batches += found
    return join_batches(batches), damaged


def without(data: bytes, positions: Collection[int], ids: Collection[str]) -> bytes:
    """A segment less the requests at these positions, the feedback for these ids, and any damaged bytes."""
    blocks, position = list(map(_decode_block, intact_blocks(data)[0])), count()
    for stored in blocks:
        stored.requests = [request for request in stored.requests if next(position) not in positions]
        stored.feedback = [feedback for feedback in stored.feedback if feedback.request_id not in ids]
    return b"".join(block(encode(stored), 1) for stored in blocks)


def _converted(stored: _Request) -> Batch:
    body, scores = stored[-2:]
    rows, columns = len(scores) // 4, {}
    # The service skipped keys that no model read, so it could accept what cannot be parsed in full.
    with suppress(ValueError, RecursionError):
        columns = _columns(_decode_body(body), rows)
    packed = pack_columns(list(columns.values()))
    values = scores + packed if rows else b""
    request = Request(*stored[:8], rows, fingerprint(stored[1], packed), len(values))
    return request_batch(encode(list(columns)), [request], values)


def _columns(body: _Body, rows: int) -> dict[str, list[Any]]:
    columns = {name: [value] for name, value in body.context.items()}
    columns |= {name: each for name, each in body.items.items() if type(each) is list and len(each) == rows}
    columns |= {name: [row.get(name) for row in body.rows] for name in set().union(*body.rows)}
    return dict(sorted(columns.items()))
