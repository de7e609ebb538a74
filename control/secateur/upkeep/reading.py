"""What the re-prune job knows of the live model's drift: from Prometheus, or from the controller itself."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from secateur.monitoring.figures import Drift, Interval, Snapshot, load_snapshot
from secateur.monitoring.limits import DRIFT_METRICS
from secateur_core.home.registry import Registry
from secateur_core.settings.loop import LoopSettings

TICK, LAG, FEED = "controller_last_tick_timestamp_seconds", "controller_lag_seconds", "feed_broken"


@dataclass(frozen=True)
class Reading:
    drift: Drift = field(default_factory=Drift)
    unknown: str | None = None
    """Why some or all of it is not known."""


class _Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Vector(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct):
    data: _Vector


def read_drift(registry: Registry, version: str, settings: LoopSettings) -> Reading:
    if settings.prometheus:
        return _from_prometheus(registry.name, version, settings, registry.clock())
    return from_snapshot(load_snapshot(registry), version, settings, registry.clock())


def from_snapshot(snapshot: Snapshot | None, version: str, settings: LoopSettings, now: float) -> Reading:
    if snapshot is None:
        return Reading(unknown="the controller has measured nothing yet")
    quality = snapshot.quality(version)
    drift = quality.drift if quality else Drift()
    return _checked(drift, version, now - snapshot.time, snapshot.lag, bool(snapshot.broken_feed), settings)


def _checked(
    drift: Drift, version: str, age: float, lag: float, broken: bool, settings: LoopSettings
) -> Reading:
    # Written so that NaN fails them.
    if not age <= settings.reading_max_age:
        return Reading(unknown=f"the controller's last figures are {age:,.0f} s old")
    if not lag <= settings.allowed_lag:
        return Reading(unknown=f"the controller is {lag:,.0f} s behind")
    if broken:
        return Reading(unknown="a feedback feed looks broken")
    missing = [name.replace("_", " ") for figure, name in DRIFT_METRICS.items() if not getattr(drift, figure)]
    return Reading(
        drift, f"there is no figure for the {' or '.join(missing)} of {version}" if missing else None
    )


def _from_prometheus(model: str, version: str, settings: LoopSettings, now: float) -> Reading:
    import httpx

    names = "|".join([*DRIFT_METRICS.values(), TICK, LAG, FEED])
    query = f'{{__name__=~"secateur_({names})",model="{model}"}}'
    try:
        url = f"{str(settings.prometheus).rstrip('/')}/api/v1/query"
        response = httpx.get(url, params={"query": query}, timeout=10, trust_env=False)
        # Neither message holds the URL, in which there may be a password.
        if not response.is_success:
            return Reading(unknown=f"Prometheus answered with status {response.status_code}")
        found = [
            (each.metric, float(each.value[1]))
            for each in msgspec.json.decode(response.content, type=_Answer).data.result
        ]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return Reading(unknown=f"Prometheus cannot be reached ({type(error).__name__})")
    except (msgspec.DecodeError, ValueError):
        return Reading(unknown="the answer from Prometheus cannot be read")

    # After a restart, the old controller's series linger for a while beside the new one's.
    targets: dict[tuple[str | None, ...], dict[tuple[str, str], float]] = defaultdict(dict)
    for labels, value in found:
        if labels.get("version", version) == version and math.isfinite(value):
            name = labels.get("__name__", "").removeprefix("secateur_")
            targets[labels.get("job"), labels.get("instance")][
                name, labels.get("bound", labels.get("feed", ""))
            ] = value
    values = max(targets.values(), key=lambda values: values.get((TICK, ""), 0), default={})
    if (TICK, "") not in values or (LAG, "") not in values:
        return Reading(unknown=f"Prometheus has no figures from the controller of {model}")
    bounds = Interval.__struct_fields__
    intervals = {
        figure: Interval(*(values[name, bound] for bound in bounds))
        for figure, name in DRIFT_METRICS.items()
        if all((name, bound) in values for bound in bounds)
    }
    broken = any(value for (name, _), value in values.items() if name == FEED)
    return _checked(Drift(**intervals), version, now - values[TICK, ""], values[LAG, ""], broken, settings)
