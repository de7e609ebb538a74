"""A response, before it is sent."""

from typing import NamedTuple

import msgspec

Headers = dict[bytes, bytes]
"""A request's headers, by their names in lower case."""


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    headers: tuple[tuple[bytes, bytes], ...] = ((b"content-type", b"application/json"),)


encode_json = msgspec.json.Encoder().encode


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply(encode_json(document), status)
