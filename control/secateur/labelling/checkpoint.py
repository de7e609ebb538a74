"""How far the journal has been labelled, and what was counted on the way. Writing it commits a batch."""

import msgspec

from secateur.labelling.books import Gap
from secateur.labelling.exclusions import excluded_spans, list_exclusions
from secateur.labelling.feed.watch import FeedWatch
from secateur.labelling.labelled import list_labelled
from secateur.monitoring.figures import Totals
from secateur_core.home.formats import load_cached
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry

FORMAT = 2


class Progress(msgspec.Struct):
    """The part that goes back when late records have a stretch of time labelled again."""

    labelled_until: float = 0.0
    """Every request before this time is in a labelled file, or had no impression."""
    complete_until: float = 0.0
    """The labels rest on there being no record before this time that has not been read."""
    settled_until: float = 0.0
    """Feedback before this time is accounted for, unless its request is still to be labelled."""
    feed: FeedWatch = msgspec.field(default_factory=FeedWatch)
    totals: dict[str, Totals] = {}
    ignored_feedback: dict[str, int] = msgspec.field(
        default_factory=lambda: {"late": 0, "unknown": 0, "repeated": 0}
    )
    accounted: dict[str, int] = {}
    """Impressions, by what became of them."""
    recent_requests: float = 0.0
    recent_reused: float = 0.0
    """Those of them whose id another request had too."""


class Health(msgspec.Struct):
    """For each arm of one experiment: its requests, failed requests and slow requests by group of units."""

    salt_revision: int = 0
    arms: dict[str, list[list[float]]] = {}
    through: str = ""
    """The key of the last segment of format 1 that has been read."""


class Cursor(msgspec.Struct):
    """How much of one writer's journal has been read."""

    until: float
    segments: int = 0
    shown: int = 0
    silent: bool = False


class Checkpoint(Progress):
    cursors: dict[str, Cursor] = {}
    pending: dict[str, int | None] = {}
    """The keys of the segments that are still needed, with the impressions that wait in each, if known."""
    reread_from: float | None = None
    """Set in place of those two in format 1, or if the checkpoint was lost: no older segment is needed."""
    gaps: list[Gap] = []
    unread: dict[str, int] = {}
    """Impressions that never reached a batch, by the reason."""
    health: Health = msgspec.field(default_factory=Health)
    chance: float = 1.0
    """That of the last request that the journal kept."""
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
    return Checkpoint(labelled_until=files[-1].end, reread_from=files[-1].start) if files else Checkpoint()


def save_checkpoint(registry: Registry, checkpoint: Checkpoint) -> None:
    for key in _keys(registry):
        registry.store.put(key, msgspec.json.encode(checkpoint))
