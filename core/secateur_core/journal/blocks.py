"""The bytes of a segment: checksummed blocks, each written by one system call."""

import struct
import zlib
from collections.abc import Sequence
from typing import Literal

import msgspec

from secateur_core.errors import StoreError

FORMAT = 1

# 0xFF occurs in no UTF-8 text, so the search for the next block after damage does not stop inside a body.
_MARK = b"\xffSJ"
_HEADER = struct.Struct("<3sBII")
"""The mark, the format, the payload's length, and its CRC-32 started from the format."""

Layout = Literal["rows", "items", "tensors"]
"""Where a body has its rows: as in /v1/predict, as in /v1/rank, or nowhere, since tensors are not kept."""


class Request(msgspec.Struct, array_like=True, gc=False):
    request_id: str
    unit: str | None
    assigned: str
    """The version of the unit's arm."""
    version: str | None
    """The version that answered: the incumbent if the assigned one failed, and None if that failed too."""
    revision: int
    probability: float
    """The chance that sampling kept this request."""
    latency: float
    """Seconds."""
    error: str | None
    """Why the assigned version did not answer."""
    layout: Layout
    body: bytes
    """The request's JSON as it arrived."""
    scores: bytes
    """Little-endian float32, one for each row."""


class Feedback(msgspec.Struct, array_like=True, gc=False):
    request_id: str
    shown: Sequence[int]
    clicked: Sequence[int]


class Block(msgspec.Struct, array_like=True, gc=False):
    time: float
    requests: Sequence[Request]
    feedback: Sequence[Feedback]
    refused_since: float | None = None
    """Set if the writer could keep nothing from then until this block."""


_encode = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(Block).decode


def pack(block: Block) -> bytearray:
    data = bytearray(_HEADER.size)
    _encode(block, data, _HEADER.size)
    checksum = zlib.crc32(memoryview(data)[_HEADER.size :], FORMAT)
    _HEADER.pack_into(data, 0, _MARK, FORMAT, len(data) - _HEADER.size, checksum)
    return data


def unpack(data: bytes) -> tuple[list[Block], int]:
    """Every intact block, and the number of bytes that belong to none."""
    view, blocks, position, intact = memoryview(data), [], 0, 0
    while 0 <= position <= len(data) - _HEADER.size:
        mark, version, length, checksum = _HEADER.unpack_from(data, position)
        start = position + _HEADER.size
        payload = view[start : start + length]
        if mark == _MARK and len(payload) == length > 0 and zlib.crc32(payload, version) == checksum:
            if version > FORMAT:
                raise StoreError(
                    f"The journal has format {version}, and this release reads up to {FORMAT}. "
                    "Upgrade Secateur."
                )
            try:
                blocks.append(_decode(payload))
            except (ValueError, RecursionError):
                pass
            else:
                intact += _HEADER.size + length
                position = start + length
                continue
        position = data.find(_MARK, position + 1)
    return blocks, len(data) - intact
