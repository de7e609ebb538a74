"""Which trials go before the gate. They are chosen on validation rows alone.

The gate stops at its first failure, so the finalists form a ladder: it begins with a trial that is nearly
sure to pass, and no step is so long that bad luck on it would cost much.
"""

import math
from collections.abc import Iterable
from itertools import pairwise

from secateur_compress.gate.outlook import SURE
from secateur_compress.pipeline.allocation import Allocator, Rates
from secateur_compress.pipeline.search import Search
from secateur_compress.pipeline.subject import Trial

LIKELY, WORTH_A_TRY = 0.5, 0.02
"""Chances of passing the gate."""

_LONGEST_STEP, _LONGEST_SURE_STEP = 1.25, 1.8
"""The ratio of two neighbours' costs. A step that looks sure is bounded too, since test rows may differ."""
_MOST_FILLING_ROUNDS = 3


def at_rate(search: Search, allocator: Allocator, rate: float) -> Trial:
    """A rate of 0 is the parent's own graph where that can be served, and otherwise the mildest trial."""
    if not rate and search.has_lossless:
        search.attempt([(0.0, {})])
        return search.trials[0.0]
    plan = max(rate, allocator.min_rate, 1e-6), allocator.rates(rate)
    search.attempt([plan])
    search.attempt([plan], final=True)
    return search.trials[plan[0]]


def at_latency(search: Search, allocator: Allocator, latency_ms: float, count: int, most: float) -> Trial:
    def fast_enough(trial: Trial) -> bool:
        return trial.figures.latency_ms <= latency_ms

    _begin(search, allocator, most)
    if not any(map(fast_enough, search.trials.values())):
        search.bisect(allocator, fast_enough, count, None, most)
    rates = [rate for rate, trial in search.trials.items() if fast_enough(trial)]
    rate = min(rates, default=most)
    return search.trials[0.0] if rates and not rate else at_rate(search, allocator, rate)


def within_budget(
    search: Search, allocator: Allocator, count: int, start_rate: float | None, most: float
) -> list[Trial]:
    """From the safest to the boldest."""

    def too_bold(trial: Trial) -> bool:
        return trial.recovery.chance < LIKELY

    _begin(search, allocator, most)
    if most > allocator.min_rate:
        search.bisect(allocator, too_bold, count, start_rate, most)
    pruned = sorted(rate for rate in search.trials if rate)
    boundary = next(
        (index for index, rate in enumerate(pruned) if too_bold(search.trials[rate])), len(pruned)
    )
    nearest = pruned[max(boundary - 1, 0) : boundary + 1]
    search.attempt([(rate, search.trials[rate].rates) for rate in nearest], final=True)
    for _ in range(_MOST_FILLING_ROUNDS):
        if not search.attempt_new(allocator, _missing_rungs(search, allocator)[: search.width]):
            break
    return ladder(search.trials.values())


def ladder(trials: Iterable[Trial]) -> list[Trial]:
    """Leave out each trial that is less safe than a bolder one: it could only stop the gate short of that."""
    ordered = sorted(trials, key=lambda trial: trial.rate)
    rungs: list[Trial] = []
    for trial in reversed(ordered):
        if not trial.rate or _safety(trial) >= (_safety(rungs[-1]) if rungs else WORTH_A_TRY):
            rungs.append(trial)
    # Where nothing is likely to pass, the mildest trial's verdict still says what it would take.
    mildest = [] if any(rung.rate for rung in rungs) else [trial for trial in ordered if trial.rate][:1]
    return rungs[::-1] + mildest


def _safety(trial: Trial) -> float:
    return min(trial.recovery.chance, SURE)


def _begin(search: Search, allocator: Allocator, most: float) -> None:
    """With the parent's own graph, and with the mildest trial of a recipe that starts well below its cost."""
    plans: list[tuple[float, Rates]] = [(0.0, {})] * search.has_lossless
    if allocator.min_rate and (allocator.min_rate <= most or not plans):
        plans.append((allocator.min_rate, allocator.rates(0)))
    search.attempt(plans)


def _missing_rungs(search: Search, allocator: Allocator) -> list[float]:
    """A rate in each step that is too long. First come those where a failure is likeliest and costs most."""
    rungs = [(trial.rate, trial.recovery.chance) for trial in ladder(search.trials.values()) if trial.rate]
    stakes = {}
    for (low, below), (high, above) in pairwise([(allocator.min_rate, 1.0), *rungs]):
        step = (1 - low) / max(1 - high, 1e-6)
        if below >= LIKELY and step > (_LONGEST_STEP if above < SURE else _LONGEST_SURE_STEP):
            stakes[1 - (1 - low) / step**0.5] = math.log(step) * max(below - above, 1 - SURE)
    return sorted(stakes, key=stakes.__getitem__, reverse=True)
