"""A version's live quality, its compression gap and its staleness, from the summaries of periods."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from secateur.monitoring.confidence_sequences import interval
from secateur.monitoring.figures import Drift, Interval, Quality
from secateur.monitoring.summary import LATENCY_EDGES_MS, Summary
from secateur.monitoring.tally import Tally
from secateur_core.quality.metrics import relative_loss

RECENT_PERIODS = 7
# Two periods, so that a window spans at least one whole day, and not just the quiet hours.
_LEAST_PERIODS, _AMPLE_CLICKS = 2, 5_000
_LEAST_FEATURE_ROWS = 1_000


def _tally(versions: Collection[str], summaries: Iterable[Summary]) -> Tally:
    return Tally.total(summary.tally(version) for summary in summaries for version in versions)


def _take(versions: Collection[str], numbers: Iterable[int], summaries: Mapping[int, Summary]) -> list[int]:
    """The versions' periods among `numbers`, in that order, until they hold ample clicks.

    Thin traffic settles for a week, or for as much longer as any figure needs. If all are too few, none.
    """
    taken, total = [], Tally.total(())
    for number in numbers:
        if not summaries[number].latencies.keys().isdisjoint(versions):
            taken.append(number)
            total += _tally(versions, [summaries[number]])
            least = _LEAST_PERIODS if total.clicked_rows >= _AMPLE_CLICKS else RECENT_PERIODS
            if len(taken) >= least and total.is_enough:
                break
    return taken if total.is_enough else []


def baseline_periods(versions: Collection[str], summaries: Mapping[int, Summary]) -> list[int]:
    """The first mature live periods. A test split would not do: the model did not choose those rows."""
    return _take(versions, sorted(summaries), summaries)


def assess(
    version: str,
    parent: str,
    elders: Collection[str],
    summaries: Mapping[int, Summary],
    newest: int,
    span: int,
) -> Quality | None:
    """The figures over the `span` periods up to `newest`. None if the version showed nothing in them.

    `elders` served before it and have its parent. It is as old as they are, so it takes over their baseline.
    """
    recent = [summaries[number] for number in range(newest - span + 1, newest + 1) if number in summaries]
    own, line = _tally([version], recent), {version, *elders}
    if not own.rows:
        return None
    first = baseline_periods(line, summaries)
    since = sorted((number for number in summaries if first and first[-1] < number <= newest), reverse=True)
    last = _take(line, since, summaries)
    then, now = ([summaries[number] for number in numbers] for numbers in (first, last))
    ctr, log_loss = own.ctr().value, own.log_loss().value
    entropy = -ctr * math.log(ctr) - (1 - ctr) * math.log1p(-ctr) if 0 < ctr < 1 else None
    return Quality(
        version=version,
        impressions=own.rows,
        clicks=own.clicked_rows,
        ctr=ctr,
        auc=own.auc().value if own.has_auc else None,
        log_loss=log_loss,
        normalised_entropy=log_loss / entropy if entropy else None,
        drift=Drift(
            gap=_auc_loss(
                Tally.total(summary.tally(version, parent, version) for summary in recent),
                Tally.total(summary.tally(version, version, parent) for summary in recent),
            ),
            staleness=_auc_loss(_tally(line, then), _tally(line, now))
            if len(now) >= _LEAST_PERIODS
            else None,
            calibration=interval(own.calibration(), own.clicked_rows) if own.is_enough else None,
        ),
        latency_ms=_latency(version, recent),
        feature_drift=_feature_drift(_features(line, then), _features(line, now)),
        unseen_rate={
            name: float(counts[0] / counts.sum())
            for (name, holds_ids), counts in _features([version], recent).items()
            if holds_ids
        },
    )


def _auc_loss(before: Tally, after: Tally) -> Interval | None:
    if not (before.is_enough and after.is_enough):
        return None
    return interval(relative_loss(before.auc(), after.auc()), min(before.clicked_rows, after.clicked_rows))


def _latency(version: str, summaries: Sequence[Summary]) -> tuple[float, float]:
    counts = np.sum(
        [summary.latencies[version] for summary in summaries if version in summary.latencies], axis=0
    )
    median, slowest = LATENCY_EDGES_MS[1 + np.searchsorted(counts.cumsum() / counts.sum(), [0.5, 0.99])]
    return float(median), float(slowest)


def _features(versions: Collection[str], summaries: Sequence[Summary]) -> dict[tuple[str, bool], np.ndarray]:
    totals: dict[tuple[str, bool], np.ndarray] = {}
    for summary in summaries:
        for (arm, name, holds_ids), counts in summary.features.items():
            if arm in versions:
                totals[name, holds_ids] = totals.get((name, holds_ids), 0) + counts
    return totals


def _feature_drift(
    then: Mapping[tuple[str, bool], np.ndarray], now: Mapping[tuple[str, bool], np.ndarray]
) -> dict[str, float]:
    """The population stability index of each feature."""
    drift = {}
    for key in then.keys() & now.keys():
        if min(then[key].sum(), now[key].sum()) >= _LEAST_FEATURE_ROWS:
            before, after = (counts / counts.sum() + 1e-4 for counts in (then[key], now[key]))
            drift[key[0]] = float(((after - before) * np.log(after / before)).sum())
    return dict(sorted(drift.items()))
