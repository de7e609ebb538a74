"""A sealed segment: two compressed blocks, which can be read apart.

The small index, with the feedback and who was answered, is needed at once. The values are needed only when
the attribution window has closed, and it is known which rows were shown.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

import msgspec
import zstandard

from secateur_core.journal.blocks import (
    Batch,
    Feedback,
    Request,
    as_array,
    encode,
    feedback_batch,
    intact_blocks,
)

_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, window_log=20, hash_log=15, min_match=7)
"""The fastest level, with a longer memory for the ids that come again."""
_SIZE_BYTES = 8


class Index(msgspec.Struct, array_like=True):
    names: list[bytes] = []
    """Each list of column names that the segment's requests use."""
    times: list[float] = []
    """This and the next three have an entry for each batch."""
    names_used: list[int] = []
    request_counts: list[int] = []
    feedback_counts: list[int] = []
    requests: bytes = b""
    feedback: bytes = b""
    shown: int = 0
    outages: list[tuple[float, float]] = []
    """Periods in which the writer had no room, and so dropped requests and refused feedback."""

    def request_records(self) -> list[Request]:
        return _decode_requests(as_array(sum(self.request_counts), self.requests))

    def feedback_records(self) -> list[Feedback]:
        return _decode_feedback(as_array(sum(self.feedback_counts), self.feedback))


class Contents(NamedTuple):
    head: Index
    values: bytes


_decode_batch = msgspec.msgpack.Decoder(Batch).decode
_decode_index = msgspec.msgpack.Decoder(Index).decode
_decode_requests = msgspec.msgpack.Decoder(list[Request]).decode
_decode_feedback = msgspec.msgpack.Decoder(list[Feedback]).decode


def _index_of(batches: Sequence[Batch]) -> Index:
    names: dict[bytes, int] = {}
    used = [names.setdefault(batch.names, len(names)) for batch in batches]
    return Index(
        list(names),
        [batch.time for batch in batches],
        used,
        [batch.request_count for batch in batches],
        [batch.feedback_count for batch in batches],
        b"".join([batch.requests for batch in batches]),
        b"".join([batch.feedback for batch in batches]),
        sum([batch.shown for batch in batches]),
        [(batch.refused_since, batch.time) for batch in batches if batch.refused_since is not None],
    )


def join_batches(batches: Sequence[Batch]) -> Contents:
    return Contents(_index_of(batches), b"".join([batch.values for batch in batches]))


def read_open(data: bytes) -> tuple[list[Batch], int]:
    """An open segment's batches, and how many of its bytes are torn or damaged."""
    payloads, damaged = intact_blocks(data)
    return list(map(_decode_batch, payloads)), damaged


def without(contents: Contents, positions: Collection[int], ids: Collection[str]) -> Contents:
    """Less the requests at these positions, and the feedback for these ids."""
    index, requests, feedback = (
        contents.head,
        contents.head.request_records(),
        contents.head.feedback_records(),
    )
    edges = [0, *accumulate(request.size for request in requests)]
    asked = [position not in positions for position in range(len(requests))]
    told = [each.request_id not in ids for each in feedback]

    def counts(before: list[int], stays: list[bool]) -> list[int]:
        return [sum(stays[start:end]) for start, end in pairwise([0, *accumulate(before)])]

    kept = feedback_batch(list(compress(feedback, told)))
    index = msgspec.structs.replace(
        index,
        request_counts=counts(index.request_counts, asked),
        feedback_counts=counts(index.feedback_counts, told),
        requests=b"".join(map(encode, compress(requests, asked))),
        feedback=kept.feedback,
        shown=kept.shown,
    )
    return Contents(
        index, b"".join(contents.values[start:end] for start, end in compress(pairwise(edges), asked))
    )


class Sealer:
    """Compresses values as they come, without the interpreter's lock, so that requests go on."""

    def __init__(self) -> None:
        self._stream = zstandard.ZstdCompressor(compression_params=_SETTINGS).compressobj()
        self._batches: list[Batch] = []
        self._parts: list[bytes] = []
        self._size = 0

    def add(self, batches: Sequence[Batch]) -> None:
        """Takes their values away."""
        values = b"".join([batch.values for batch in batches])
        for batch in batches:
            batch.values = b""
        self._batches += batches
        self._parts.append(self._stream.compress(values))
        self._size += len(values)

    def finish(self) -> tuple[Index, bytes]:
        """The index, and the payload of the second block."""
        size = self._size.to_bytes(_SIZE_BYTES, "little")
        return _index_of(self._batches), b"".join([size, *self._parts, self._stream.flush()])


def compress_values(values: bytes) -> bytes:
    sealer = Sealer()
    sealer.add([Batch(values=values)])
    return sealer.finish()[1]


def compress_index(index: Index) -> bytes:
    return zstandard.ZstdCompressor(compression_params=_SETTINGS).compress(encode(index))


def read_index(payload: memoryview) -> Index:
    return _decode_index(zstandard.decompress(payload))


class ValuesReader:
    """Decompresses into one buffer, since touching fresh memory takes a third as long again."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray())

    def read(self, payload: memoryview) -> memoryview:
        """Valid until the next call."""
        if (size := int.from_bytes(payload[:_SIZE_BYTES], "little")) > len(self._buffer):
            self._buffer = memoryview(bytearray(size + size // 8))
        zstandard.ZstdDecompressor().stream_reader(payload[_SIZE_BYTES:]).readinto(self._buffer[:size])
        return self._buffer[:size].toreadonly()
