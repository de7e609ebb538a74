"""What the controller has measured. `status` reads these, so nothing here imports an array library."""

import msgspec

from secateur.labelling.books import Books, Gap
from secateur_core.home.formats import load_cached
from secateur_core.home.registry import Registry

FORMAT = 1

LEAST_PERIODS = 3
"""Fewer cannot tell a lasting change from a bad day."""


class Interval(msgspec.Struct, frozen=True):
    """An estimate with its bounds."""

    estimate: float
    lower: float
    upper: float

    def negated(self) -> "Interval":
        return Interval(0 - self.estimate, 0 - self.upper, 0 - self.lower)

    def __str__(self) -> str:
        digits = 3 if self.upper - self.lower < 0.01 else 1
        estimate, lower, upper = (f"{value:.{digits}%}" for value in (self.estimate, self.lower, self.upper))
        return f"{estimate} ({lower} to {upper})"


class Paired(msgspec.Struct, frozen=True):
    """Relative losses of a rival against the incumbent, both scoring the same rows. Below 0 is a gain."""

    auc: Interval
    log_loss: Interval
    periods: int = 0
    """How many the rows span."""
    auc_at_one_look: Interval | None = None
    """Narrower, and so only for a decision that is taken once."""


class Comparison(msgspec.Struct, frozen=True):
    """A rival against the incumbent. A figure is None until there are enough units and clicks for it."""

    version: str
    impressions: int = 0
    clicks: int = 0
    stage_clicks: int = 0
    """Matured clicks in the rival's own arm since the arms last changed."""
    pooled: Paired | None = None
    balanced: Paired | None = None
    """With the rows that each arm chose weighing the same."""
    ctr_change: Interval | None = None
    error_rate: Interval | None = None
    extra_slow_rate: Interval | None = None
    """The share of its requests over the latency ceiling, less the incumbent's."""
    sample_ratio_mismatch: bool = False


class RefreshEffect(msgspec.Struct, frozen=True):
    """The losses of the incumbent as it was served, against its own weights without any refresh."""

    number: int
    latest: Paired | None = None
    """On the rows that the live refresh served."""
    recent: Paired | None = None
    """In the recent periods."""


class Drift(msgspec.Struct, frozen=True):
    """The three figures that the re-prune job acts on. None is unknown."""

    gap: Interval | None = None
    staleness: Interval | None = None
    calibration: Interval | None = None
    """Predicted over observed clicks, less 1."""


class Quality(msgspec.Struct, frozen=True):
    """A version on the impressions of its own arm."""

    version: str
    impressions: int
    clicks: int
    ctr: float
    auc: float | None
    log_loss: float
    normalised_entropy: float | None
    drift: Drift
    latency_ms: tuple[float, float] | None = None
    """The median and the 99th percentile, of the requests with an impression."""
    feature_drift: dict[str, float] = {}
    unseen_rate: dict[str, float] = {}


class PeriodQuality(msgspec.Struct, frozen=True):
    start: float
    quality: Quality


class Totals(msgspec.Struct):
    """A version's counts since the home began, and one recent average."""

    impressions: float = 0.0
    clicks: float = 0.0
    cpu_saved_seconds: float = 0.0
    top_k_agreement: float | None = None


class Snapshot(msgspec.Struct, frozen=True):
    """All that the controller knew about one model at its last tick."""

    time: float
    revision: int
    incumbent: str
    labelled_until: float
    lag: float
    """How far the labelling is behind, beyond the attribution window."""
    limits: dict[str, float]
    metric: str = "AUC"
    """What the figures that are named after AUC measure."""
    qualities: tuple[Quality, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    history: tuple[PeriodQuality, ...] = ()
    totals: dict[str, Totals] = {}
    ignored_feedback: dict[str, int] = {}
    books: Books = Books()
    gaps: tuple[Gap, ...] = ()
    """Those that were noticed within a day."""
    journal_chance: float = 1.0
    clock_skew: float = 0.0
    reused_id_share: float = 0.0
    broken_feed: str | None = None
    odd_column: str | None = None
    """The column whose values look wrong, if `broken_feed` is `values`."""
    refresh: RefreshEffect | None = None
    refresh_problem: str | None = None
    heavy_units: dict[str, float] = {}
    """The units with the largest shares of recent impressions, where those are large enough to be capped."""
    outlook: str = ""
    """What the ramp is waiting for."""
    awaiting_approval: bool = False
    problems: tuple[str, ...] = ()
    format: int = FORMAT

    def quality(self, version: str) -> Quality | None:
        return next((quality for quality in self.qualities if quality.version == version), None)


def _key(registry: Registry) -> str:
    return f"{registry.prefix}/loop/snapshot.json"


def save_snapshot(registry: Registry, snapshot: Snapshot) -> None:
    registry.store.put(_key(registry), msgspec.json.encode(snapshot))


def load_snapshot(registry: Registry) -> Snapshot | None:
    """None if there is none, or if it is damaged: the next tick writes it again."""
    return load_cached(registry, _key(registry), Snapshot, FORMAT)
