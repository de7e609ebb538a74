"""Reading a stored JSON document, each of which carries the number of its format."""

from typing import TYPE_CHECKING, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from secateur_core.errors import DamagedFile, StoreError

if TYPE_CHECKING:
    from secateur_core.home.registry import Registry

Document = TypeVar("Document")


class _Stamp(msgspec.Struct):
    format: int


def decode(data: bytes, kind: type[Document], newest: int, what: str, remedy: str = "") -> Document:
    """`what` names the document in errors, and `remedy` is what to do if it is damaged."""
    try:
        if (found := msgspec.json.decode(data, type=_Stamp).format) > newest:
            raise StoreError(
                f"{what} has format {found}, and this release reads up to {newest}. Upgrade Secateur."
            )
        if issubclass(kind, BaseModel):
            return kind.model_validate_json(data)
        return msgspec.json.decode(data, type=kind)
    except (ValidationError, msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise DamagedFile(f"{what} is damaged: {cause}. {remedy}".strip()) from None


def load(registry: "Registry", key: str, kind: type[Document], newest: int) -> Document | None:
    data = registry.store.get(key)
    return None if data is None else decode(data, kind, newest, key, "Restore or delete it.")


def load_cached(registry: "Registry", key: str, kind: type[Document], newest: int) -> Document | None:
    """For a document that can be done without, or made again: a damaged one counts as absent."""
    try:
        return load(registry, key, kind, newest)
    except DamagedFile:
        return None
