"""What each writer says it has handed in, and for how long the controller needs a segment."""

import msgspec

from secateur_core.errors import DamagedFile
from secateur_core.home.formats import decode, load_cached
from secateur_core.home.registry import Registry

FORMAT = 2


class Watermark(msgspec.Struct, frozen=True):
    until: float
    """Every record of this writer that is older is in the store."""
    since: float = 0.0
    """When the writer began."""
    segments: int = 0
    shown: int = 0
    """How many segments it has sealed, and how many rows their feedback lists as shown."""
    period: float = 10.0
    """The seconds between two watermarks."""
    written: float = 0.0
    """The writer's clock as this was written."""
    away: tuple[float, float] | None = None
    """The last time for which it could not reach the store."""
    closed: bool = False
    """No more will come. The controller deletes it once it has labelled all that came."""
    format: int = FORMAT


def watermark_key(registry: Registry, writer: str = "") -> str:
    return f"{registry.prefix}/journal/writers/{writer}".rstrip("/")


def publish(registry: Registry, writer: str, watermark: Watermark) -> None:
    registry.store.put(watermark_key(registry, writer), msgspec.json.encode(watermark))


class Watermarks:
    """Reads only those that have changed. List segments after this, not before it."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._known: dict[str, tuple[str | None, Watermark]] = {}

    def read(self) -> dict[str, Watermark]:
        store, found = self._registry.store, {}
        for key, tag in store.tags(watermark_key(self._registry)).items():
            if key in self._known and self._known[key][0] == tag is not None:
                found[key] = self._known[key]
            elif (document := store.get(key)) is not None:
                try:
                    found[key] = tag, decode(document, Watermark, FORMAT, key)
                except DamagedFile:
                    # It promises nothing. A running writer replaces it, and any other counts as silent.
                    found[key] = tag, Watermark(until=0.0)
        self._known = found
        return {key.rpartition("/")[2]: watermark for key, (_, watermark) in found.items()}


class _Needs(msgspec.Struct):
    seconds: float
    format: int = 1


def _needs_key(registry: Registry) -> str:
    return f"{registry.prefix}/journal/unread.json"


def publish_unread_seconds(registry: Registry, seconds: float) -> None:
    """The controller's settings may differ from the service's."""
    registry.store.put(_needs_key(registry), msgspec.json.encode(_Needs(seconds)))


def unread_seconds(registry: Registry) -> float | None:
    needs = load_cached(registry, _needs_key(registry), _Needs, 1)
    return needs.seconds if needs else None
