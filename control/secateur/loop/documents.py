"""Reading the loop's JSON documents from the store."""

from typing import TypeVar

import msgspec

from secateur_core.errors import StoreError
from secateur_core.formats import require_format
from secateur_core.registry import Registry

Document = TypeVar("Document")


class DamagedFile(StoreError):
    """The store answered, and what it holds cannot be read."""


class _Stamp(msgspec.Struct):
    format: int


def load(registry: Registry, key: str, kind: type[Document], newest: int) -> Document | None:
    data = registry.store.get(key)
    if data is None:
        return None
    try:
        if msgspec.json.decode(data, type=_Stamp).format > newest:
            require_format(data, newest, key)
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedFile(f"{key} is damaged. Restore or delete it. {error}") from None


def load_cached(registry: Registry, key: str, kind: type[Document], newest: int) -> Document | None:
    """For a document that can be done without, or made again: a damaged one counts as absent."""
    try:
        return load(registry, key, kind, newest)
    except DamagedFile:
        return None
