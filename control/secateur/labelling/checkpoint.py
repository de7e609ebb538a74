"""How far the journal has been labelled, and what was counted on the way. Writing it commits a batch."""

import msgspec

from secateur.labelling.exclusions import excluded_spans, list_exclusions
from secateur.labelling.feed import FeedWatch
from secateur.labelling.labelled import list_labelled
from secateur.monitoring.documents import load_cached
from secateur.monitoring.figures import Totals
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry

FORMAT = 1


class Health(msgspec.Struct):
    """For each arm of one experiment: its requests, failed requests and slow requests by group of units."""

    salt_revision: int = 0
    arms: dict[str, list[list[float]]] = {}
    through: str = ""
    """The key of the last segment counted."""


class Checkpoint(msgspec.Struct):
    labelled_until: float = 0.0
    """Every request before this time is in a labelled file, or had no impression."""
    reread_from: float = 0.0
    """The start of the oldest segment that still holds a request or feedback to be used."""
    feed: FeedWatch = msgspec.field(default_factory=FeedWatch)
    health: Health = msgspec.field(default_factory=Health)
    totals: dict[str, Totals] = {}
    ignored_feedback: dict[str, int] = msgspec.field(
        default_factory=lambda: {"late": 0, "unknown": 0, "repeated": 0}
    )
    format: int = FORMAT

    def excluded(self, registry: Registry) -> list[Span]:
        return excluded_spans([outage.span for outage in self.feed.outages], list_exclusions(registry))


def _keys(registry: Registry) -> tuple[str, str]:
    return f"{registry.prefix}/loop/checkpoint.json", f"{registry.prefix}/loop/checkpoint-copy.json"


def load_checkpoint(registry: Registry) -> Checkpoint:
    """The copy stands in for a damaged one. At worst it is a batch behind, which is then labelled again."""
    for key in _keys(registry):
        if checkpoint := load_cached(registry, key, Checkpoint, FORMAT):
            return checkpoint
    # With neither, the labelled files still say how far the work got. Counters and outages are lost.
    files = list_labelled(registry)
    return Checkpoint(labelled_until=files[-1].end if files else 0.0)


def save_checkpoint(registry: Registry, checkpoint: Checkpoint) -> None:
    for key in _keys(registry):
        registry.store.put(key, msgspec.json.encode(checkpoint))
