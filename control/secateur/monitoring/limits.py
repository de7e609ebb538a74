"""The thresholds, stated once for the decisions, the metrics and the status page."""

from secateur.monitoring.figures import Drift
from secateur_core.home.manifest import Manifest
from secateur_core.settings import Settings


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
    }


def past_limits(drift: Drift, limits: dict[str, float]) -> set[str]:
    """The names of the figures whose whole interval is past the limit."""
    beyond = {
        "compression_gap": drift.gap.lower if drift.gap else 0,
        "staleness": drift.staleness.lower if drift.staleness else 0,
        "calibration": max(drift.calibration.lower, -drift.calibration.upper) if drift.calibration else 0,
    }
    return {name for name, least in beyond.items() if least > limits[name]}
