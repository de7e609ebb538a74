"""The journal's records, and the checksummed blocks that hold them."""

import struct
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from secateur_core.errors import StoreError

FORMAT = 2

# 0xFF occurs in no UTF-8 text, so the search for the next block after damage seldom stops inside one.
_MARK = b"\xffSJ"
_HEADER = struct.Struct("<3sBII")
"""The mark, the format, the payload's length, and its CRC-32 started from the format."""

encode = msgspec.msgpack.Encoder().encode


class Request(msgspec.Struct, array_like=True, gc=False):
    request_id: str
    unit: str | None
    assigned: str
    """The version of the unit's arm."""
    version: str | None
    """The version that answered: the incumbent if the assigned one failed, and None if that failed too."""
    revision: int
    probability: float
    """The chance that sampling kept this request, or 0 if it left it out."""
    latency: float
    """Seconds."""
    error: str | None
    """Why the assigned version did not answer."""
    rows: int
    """How many got a score that feedback can refer to."""
    fingerprint: int
    """Tells a retry from another request under the same id. 0 if the service made the id."""
    size: int
    """The bytes of its values: a little-endian float32 score for each row, and then `pack_columns`."""


class Feedback(msgspec.Struct, array_like=True, gc=False):
    request_id: str
    shown: Sequence[int]
    clicked: Sequence[int]


class Batch(msgspec.Struct, array_like=True, gc=False):
    """What a writer appends at once. Its records are encoded already, so that sealing only joins bytes."""

    time: float = 0.0
    names: bytes = b"\x90"
    """Of the requests' columns."""
    request_count: int = 0
    requests: bytes = b""
    values: bytes = b""
    feedback_count: int = 0
    feedback: bytes = b""
    shown: int = 0
    refused_since: float | None = None
    """Set if the writer could keep nothing from then until this batch."""


def request_batch(names: bytes, requests: Sequence[Request], values: bytes) -> Batch:
    return Batch(0.0, names, len(requests), b"".join(map(encode, requests)), values)


def feedback_batch(feedback: Sequence[Feedback]) -> Batch:
    shown = sum([len(each.shown) for each in feedback])
    return Batch(feedback_count=len(feedback), feedback=b"".join(map(encode, feedback)), shown=shown)


def as_array(count: int, records: bytes) -> bytes:
    """Records that were encoded one by one, as one MessagePack array."""
    return b"\xdd" + count.to_bytes(4) + records


def pack_columns(columns: Sequence[Any]) -> bytes:
    """A column is an array with a value for each row. An array of one, or a bare value, is for all."""
    try:
        return encode(columns)
    except OverflowError:
        return encode(_storable(columns))


def _storable(value: Any) -> Any:
    """An integer beyond 64 bits becomes its text, which every kind of column reads alike."""
    if isinstance(value, list | tuple):
        return list(map(_storable, value))
    return str(value) if type(value) is int and abs(value) >> 63 else value


def fingerprint(unit: str | None, columns: bytes) -> int:
    return zlib.crc32(columns, zlib.crc32((unit or "").encode())) or 1


def header(payload: bytes, version: int = FORMAT) -> bytes:
    return _HEADER.pack(_MARK, version, len(payload), zlib.crc32(payload, version))


def block(payload: bytes, version: int = FORMAT) -> bytes:
    return header(payload, version) + payload


def intact_blocks(data: bytes) -> tuple[list[memoryview], int]:
    """The payload of every intact block, and the number of bytes that belong to none."""
    view, payloads, position, intact = memoryview(data), [], 0, 0
    while 0 <= position <= len(view) - _HEADER.size:
        mark, version, length, checksum = _HEADER.unpack_from(data, position)
        start = position + _HEADER.size
        payload = view[start : start + length]
        if mark == _MARK and len(payload) == length > 0 and zlib.crc32(payload, version) == checksum:
            if version > FORMAT:
                raise StoreError(
                    f"The journal has format {version}, and this release reads up to {FORMAT}. "
                    "Upgrade Secateur."
                )
            payloads.append(payload)
            intact += _HEADER.size + length
            position = start + length
        else:
            position = data.find(_MARK, position + 1)
    return payloads, len(view) - intact
