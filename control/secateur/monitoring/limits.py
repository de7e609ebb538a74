"""The thresholds, stated once for the decisions, the metrics and the status page."""

from secateur.labelling.books import REUSED_ID_LIMIT, SKEW_LIMIT
from secateur.monitoring.figures import Drift, Interval
from secateur_core.home.manifest import Manifest
from secateur_core.settings import Settings

DRIFT_METRICS = {"gap": "compression_gap", "staleness": "staleness", "calibration": "calibration"}
"""The fields of `Drift`, and the names of their metrics and limits."""


def budget_of(settings: Settings, incumbent: Manifest) -> float:
    """Unless the settings give a budget, the one that the incumbent was certified at stays in force."""
    if settings.compress.budget is None and incumbent.gate:
        return incumbent.gate.budget
    return settings.compress.budget_for("auc")


def limits_of(settings: Settings, incumbent: Manifest) -> dict[str, float]:
    loop = settings.loop
    return {
        "compression_gap": budget_of(settings, incumbent),
        "staleness": loop.staleness_limit,
        "calibration": loop.calibration_limit,
        "feature_drift": loop.feature_drift_limit,
        "error_rate": loop.error_limit,
        "latency_seconds": loop.latency_ceiling_ms / 1000,
        "controller_lag_seconds": loop.allowed_lag,
        "clock_skew_seconds": SKEW_LIMIT,
        "reused_id_share": REUSED_ID_LIMIT,
    }


def drift_figures(drift: Drift) -> dict[str, Interval | None]:
    """By the names of their limits and metrics."""
    return {name: getattr(drift, field) for field, name in DRIFT_METRICS.items()}


def past_limits(drift: Drift, limits: dict[str, float]) -> set[str]:
    """The names of the figures whose whole interval is past the limit."""
    return {name for name, (least, _) in _sizes(drift).items() if least > limits[name]}


def in_doubt(drift: Drift, limits: dict[str, float]) -> list[str]:
    """The names of the figures that are unknown, or whose interval lies on both sides of the limit."""
    sizes = _sizes(drift)
    return [
        name
        for name in DRIFT_METRICS.values()
        if name not in sizes or sizes[name][0] <= limits[name] < sizes[name][1]
    ]


def _sizes(drift: Drift) -> dict[str, tuple[float, float]]:
    """The least and the most that each known figure may be. Calibration counts either way."""
    return {
        name: (max(each.lower, -each.upper), max(each.upper, -each.lower))
        if name == "calibration"
        else (each.lower, each.upper)
        for name, each in drift_figures(drift).items()
        if each
    }
