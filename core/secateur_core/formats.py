"""The check that every stored JSON document passes before it is read."""

import msgspec

from secateur_core.errors import StoreError


class _Stamp(msgspec.Struct):
    format: int


def require_format(document: bytes, newest: int, what: str) -> None:
    try:
        found = msgspec.json.decode(document, type=_Stamp).format
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StoreError(f"{what} is damaged: {error}") from None
    if found > newest:
        raise StoreError(
            f"{what} has format {found}, and this release reads up to {newest}. Upgrade Secateur."
        )
