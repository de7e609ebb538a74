"""A version's live quality, its compression gap and its staleness, from the summaries of periods."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from secateur.labelling.labelled import up_to_date
from secateur.monitoring.figures import LEAST_PERIODS, Drift, Interval, Quality
from secateur.monitoring.intervals import one_look, until_periods_tell
from secateur.monitoring.summary import LATENCY_EDGES_MS, Summary
from secateur.monitoring.tally import Tally
from secateur_core.quality.metrics import relative_loss

RECENT_PERIODS = 7

_MOST_PERIODS, _AMPLE_CLICKS = 14, 5_000
_LEAST_FEATURE_ROWS = 1_000
# The chance that a bound is wrong at one look: the smaller, the nearer to its limit a sound figure lies.
_STALENESS_ALPHA, _GAP_ALPHA, _CALIBRATION_ALPHA = 0.05, 0.01, 0.001
_USUAL_SWING = 0.25
"""The spread of a period's click rate, as a share of the mean."""


def _tally(versions: Collection[str], summaries: Iterable[Summary]) -> Tally:
    return Tally.total(summary.tally(version) for summary in summaries for version in versions)


def _take(numbers: Iterable[int], tally_of: Callable[[int], Tally], least: int, most: int) -> list[int]:
    """The periods that have rows, in their order: `least` if they hold ample clicks, or up to `most`.

    Thin traffic goes on for as much longer as any figure needs. If all are too few, none.
    """
    taken, total = [], Tally.total(())
    for number in numbers:
        if (tally := tally_of(number)).rows:
            taken.append(number)
            total += tally
            if len(taken) >= (least if total.clicked_rows >= _AMPLE_CLICKS else most) and total.is_enough:
                break
    return taken if total.is_enough else []


def _served(versions: Collection[str], numbers: Iterable[int], summaries: Mapping[int, Summary]) -> list[int]:
    # Two periods, so that a window spans at least one whole day, and not just the quiet hours.
    return _take(numbers, lambda number: _tally(versions, [summaries[number]]), 2, RECENT_PERIODS)


def baseline_periods(versions: Collection[str], summaries: Mapping[int, Summary]) -> list[int]:
    """The first mature live periods. A test split would not do: the model did not choose those rows."""
    return _served(versions, sorted(summaries), summaries)


def assess(
    version: str,
    parent: str,
    elders: Collection[str],
    summaries: Mapping[int, Summary],
    newest: int,
    *,
    alone: bool = False,
) -> Quality | None:
    """The figures over the periods up to `newest`, or over that one `alone`. None if nothing was shown.

    `elders` served before it and have its parent. It is as old as they are, so it takes over their baseline.
    """

    def latest(count: int) -> list[int]:
        return [
            number for number in range(newest, newest - (1 if alone else count), -1) if number in summaries
        ]

    def loss_against(other: str, least: int, needed: int, alpha: float) -> Interval | None:
        numbers = _take(
            latest(_MOST_PERIODS),
            lambda number: summaries[number].tally(version, other, version),
            least,
            _MOST_PERIODS,
        )
        if len(numbers) < (1 if alone else needed):
            return None
        theirs, ours = paired_tallies([summaries[number] for number in numbers], version, other)
        return one_look(relative_loss(theirs.auc(), ours.auc()), alpha)

    recent = [summaries[number] for number in latest(RECENT_PERIODS)]
    own = Tally.by_period([summary.tally(version) for summary in recent])
    if not own.rows:
        return None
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
            gap=loss_against(parent, RECENT_PERIODS, 1, _GAP_ALPHA),
            staleness=loss_against(up_to_date(version), LEAST_PERIODS, LEAST_PERIODS, _STALENESS_ALPHA),
            calibration=_calibration(own) if own.is_enough else None,
        ),
        latency_ms=_latency(version, recent),
        feature_drift={} if alone else _feature_drift({version, *elders}, summaries, newest),
        unseen_rate={
            name: float(counts[0] / counts.sum())
            for (name, holds_ids), counts in _features([version], recent).items()
            if holds_ids and not alone
        },
    )


def _calibration(own: Tally) -> Interval:
    return one_look(own.calibration(), _CALIBRATION_ALPHA, until_periods_tell(_USUAL_SWING**2, own.periods))


def paired_tallies(
    summaries: Sequence[Summary], arm: str, other: str, refreshes: Callable[[int], bool] = lambda _: True
) -> tuple[Tally, Tally]:
    """The other's scores and the arm's own, on the same rows of that arm."""
    theirs, ours = (
        Tally.by_period([summary.tally(arm, scorer, beside, refreshes) for summary in summaries])
        for scorer, beside in ((other, arm), (arm, other))
    )
    return theirs, ours


def _latency(version: str, summaries: Sequence[Summary]) -> tuple[float, float]:
    counts = np.sum(
        [summary.latencies[version] for summary in summaries if version in summary.latencies], axis=0
    )
    median, slowest = LATENCY_EDGES_MS[1 + np.searchsorted(counts.cumsum() / counts.sum(), [0.5, 0.99])]
    return float(median), float(slowest)


def _features(versions: Collection[str], summaries: Iterable[Summary]) -> dict[tuple[str, bool], np.ndarray]:
    totals: dict[tuple[str, bool], np.ndarray] = {}
    for summary in summaries:
        for (arm, name, holds_ids), counts in summary.features.items():
            if arm in versions:
                totals[name, holds_ids] = totals.get((name, holds_ids), 0) + counts
    return totals


def _feature_drift(
    versions: Collection[str], summaries: Mapping[int, Summary], newest: int
) -> dict[str, float]:
    """The population stability index of each feature, from the first periods to the latest."""
    first = baseline_periods(versions, summaries)
    since = sorted((number for number in summaries if first and first[-1] < number <= newest), reverse=True)
    then, now = (
        _features(versions, map(summaries.__getitem__, numbers))
        for numbers in (first, _served(versions, since, summaries))
    )
    drift = {}
    for key in then.keys() & now.keys():
        if min(then[key].sum(), now[key].sum()) >= _LEAST_FEATURE_ROWS:
            before, after = (counts / counts.sum() + 1e-4 for counts in (then[key], now[key]))
            drift[key[0]] = float(((after - before) * np.log(after / before)).sum())
    return dict(sorted(drift.items()))
