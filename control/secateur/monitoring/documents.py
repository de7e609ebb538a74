"""Reading the loop's JSON documents from the store."""

from secateur_core.errors import DamagedFile
from secateur_core.home.formats import Document, decode
from secateur_core.home.registry import Registry


def load(registry: Registry, key: str, kind: type[Document], newest: int) -> Document | None:
    data = registry.store.get(key)
    return None if data is None else decode(data, kind, newest, key, "Restore or delete it.")


def load_cached(registry: Registry, key: str, kind: type[Document], newest: int) -> Document | None:
    """For a document that can be done without, or made again: a damaged one counts as absent."""
    try:
        return load(registry, key, kind, newest)
    except DamagedFile:
        return None
