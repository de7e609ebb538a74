"""How often the rollout rules promote and send back candidates whose true quality is known.

    python -m bench.loop.decisions --runs 500

Each run draws its own users, and feeds the controller's own tallies, comparison and decision function at
every look. Scores are the true logit plus an error, part of which stays with a user and part with a kind of
item. Each day moves all clicks, and each kind of item, so which model does better varies by the day.
"""

import argparse
import json
import secrets
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import zscore

from secateur.monitoring.comparison import Cell, Experiment, compare, smallest_hashes, tallies_by_period
from secateur.monitoring.intervals import ALPHA, multiplier, variance_over_units
from secateur.monitoring.tally import GROUPS, Tally
from secateur.rollouts import transitions
from secateur.rollouts.policy import carry_out, decide
from secateur_core.home.rollout import BUCKETS, split
from secateur_core.quality.metrics import auc, relative_loss
from secateur_core.quality.outcomes import Outcomes
from secateur_core.settings.loop import DAY, HOUR, LoopSettings

BUDGET = 0.001
USERS, IMPRESSIONS_A_DAY, LOOK = 50_000, 48_000, 3 * HOUR
INTERCEPT, KNOWN_USER, HIDDEN_USER, ITEM = -2.5, 0.5, 0.4, 0.85
ERROR, ERROR_SHARES = 0.06, (0.3, 0.3, 0.4)
"""The spread of the incumbent's error on the logit, and its variance's shares by user, kind and row."""
DAY_SHOCK, KIND_SHOCK, KINDS = 0.4, 0.2, 20
CLICK_DELAY = 1_200.0
OLD, NEW = "v1", "v2"
SETTINGS = LoopSettings()


@dataclass(frozen=True)
class Candidate:
    auc_loss: float = 0.0
    ctr_fall: float = 0.0
    """Its arm is shown worse items, which both models score correctly: the paired test cannot see this."""


CANDIDATES = {
    "equal": Candidate(),
    "beyond the margin": Candidate(auc_loss=1.05 * BUDGET),
    "CTR -20%": Candidate(ctr_fall=0.2),
    "CTR -5%": Candidate(ctr_fall=0.05),
}


@dataclass(frozen=True)
class Run:
    outcome: str
    reason: str
    days: float
    shadow_impressions: int | None
    """What the paired test needed to show non-inferiority."""
    impressions: int
    seen: Experiment


@cache
def error_for(auc_loss: float) -> float:
    """The spread of error at which a candidate truly loses this share of AUC, by quadrature."""
    known, error = np.meshgrid(np.linspace(-6, 6, 1201), np.linspace(-5, 5, 201))
    density = np.exp(-(known**2 + error**2) / 2).ravel()
    logit = INTERCEPT + np.hypot(KNOWN_USER, ITEM) * known.ravel()
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(15)
    chance = (
        expit(logit[:, None] + np.hypot(HIDDEN_USER, KIND_SHOCK) * nodes) @ node_weights / node_weights.sum()
    )
    labels, weights = (
        np.repeat([1, 0], len(logit)),
        np.concatenate([chance, 1 - chance]) * np.tile(density, 2),
    )

    def true_auc(spread: float) -> float:
        return auc(labels, np.tile(logit + spread * error.ravel(), 2), weights)

    goal = true_auc(ERROR) * (1 - auc_loss)
    return float(brentq(lambda spread: true_auc(spread) - goal, ERROR, 1, xtol=1e-5)) if auc_loss else ERROR


class Population:
    def __init__(self, candidate: Candidate, seed: int) -> None:
        self.candidate, self.random = candidate, np.random.default_rng(seed)
        activity = self.random.lognormal(0, 1, USERS)
        self.visitors = self.random.choice(USERS, 4 * USERS, p=activity / activity.sum())
        self.hashes = self.random.integers(2**64, size=USERS, dtype=np.uint64)
        self.buckets = self.random.integers(BUCKETS, size=USERS)
        self.known, self.hidden, *self.lasting = self.random.standard_normal((4, USERS))
        self.kind_errors = zscore(self.random.standard_normal((2, KINDS)), axis=1)
        self.day_shocks = DAY_SHOCK * self.random.standard_normal((100, 1))
        self.day_shocks = self.day_shocks + KIND_SHOCK * self.random.standard_normal((100, KINDS))

    def impressions(self, new_buckets: np.ndarray, day: int) -> dict[str, tuple[np.ndarray, ...]]:
        """One look's rows for each arm: unit hashes, labels, and the two models' scores."""
        random, rows = self.random, int(IMPRESSIONS_A_DAY * LOOK / DAY)
        users = self.visitors[random.integers(len(self.visitors), size=rows)]
        in_new = new_buckets[self.buckets[users]]
        item, *passing = random.standard_normal((3, rows), np.float32)
        logit = INTERCEPT + KNOWN_USER * self.known[users] + ITEM * item
        kinds = random.integers(KINDS, size=rows)
        worth = 1 - self.candidate.ctr_fall * in_new
        clicked = random.random(rows) < worth * expit(
            logit + HIDDEN_USER * self.hidden[users] + self.day_shocks[day, kinds]
        )
        clicked[clicked] = random.exponential(CLICK_DELAY, clicked.sum()) < SETTINGS.attribution_window
        spreads = ERROR, error_for(self.candidate.auc_loss)
        scores = [
            worth
            * expit(logit + spread * np.sqrt(ERROR_SHARES) @ np.array([lasting[users], of_kind[kinds], own]))
            for spread, lasting, of_kind, own in zip(
                spreads, self.lasting, self.kind_errors, passing, strict=True
            )
        ]
        columns = self.hashes[users], clicked.astype(np.int8), *scores
        arms = {OLD: ~in_new, NEW: in_new}
        return {arm: tuple(column[mask] for column in columns) for arm, mask in arms.items() if mask.any()}


def simulate(candidate: Candidate, seed: int) -> Run:
    population = Population(candidate, seed)
    rollout = transitions.start(split(None, {OLD: 100}, ""), NEW, "job", "", SETTINGS, 0.0)
    days: defaultdict[float, dict[Cell, Tally]] = defaultdict(dict)
    units: dict[str, np.ndarray] = {}
    immature: deque[tuple[float, int, dict[str, tuple[np.ndarray, ...]]]] = deque()
    new_buckets, now, shadow_impressions = np.zeros(BUCKETS, bool), 0.0, None
    while True:
        now += LOOK
        immature.append(
            (now, rollout.arms_revision, population.impressions(new_buckets, int((now - LOOK) // DAY)))
        )
        while immature[0][0] + SETTINGS.attribution_window <= now:
            end, revision, arms = immature.popleft()
            tallies = days[(end - LOOK) // DAY]
            for arm, (hashes, labels, old_scores, new_scores) in arms.items():
                groups, weights = (hashes % GROUPS).astype(np.intp), np.ones(len(labels))
                for scorer, other, scores in ((OLD, NEW, old_scores), (NEW, OLD, new_scores)):
                    tally = Tally.of(Outcomes(labels, weights), scores, groups)
                    for beside in (other, scorer) if scorer == arm else (other,):
                        cell = Cell(revision, arm, scorer, beside)
                        tallies[cell] = tallies[cell] + tally if cell in tallies else tally
                if revision == rollout.arms_revision and len(rollout.arms) > 1:
                    units[arm] = smallest_hashes(units.get(arm, hashes[:0]), hashes)
        experiment = Experiment(tallies_by_period(list(days.values())), units)
        seen = compare(NEW, rollout, experiment)
        decision = decide(rollout, seen, SETTINGS, BUDGET, now)
        if revised := carry_out(rollout, decision, seen, now):
            if not revised.ramp:
                return Run(
                    decision.action,
                    decision.reason,
                    now / DAY,
                    shadow_impressions,
                    seen.impressions,
                    experiment,
                )
            shadow_impressions = shadow_impressions or seen.impressions
            rollout, units = revised.model_copy(update={"arms_revision": rollout.arms_revision + 1}), {}
            new_buckets = np.array(rollout.bucket_versions()) == NEW


def unpaired_impressions(run: Run) -> float:
    """What the same sequence would need to bound the AUC loss with each model scoring only its own arm.

    This is extrapolated from the run's last stage, as if new users kept coming, and the estimate stayed at 0.
    """
    last = max(cell.arms_revision for cell in run.seen.tallies)
    old, new = (run.seen.tallies[Cell(last, arm, arm, arm)] for arm in (OLD, NEW))
    rows, clicks = old.rows + new.rows, old.clicked_rows + new.clicked_rows
    error = variance_over_units(relative_loss(old.auc(), new.auc())) ** 0.5
    times = brentq(lambda k: multiplier(k * clicks, ALPHA) * error / k**0.5 - BUDGET, 1, 1e7)
    return float(times * rows)


def summarise(runs: list[Run]) -> dict[str, object]:
    promoted = [run for run in runs if run.outcome == "promote"]
    summary: dict[str, object] = {"runs": len(runs), **Counter(run.outcome for run in runs)}
    if promoted:
        summary |= {
            "median_days": np.median([run.days for run in promoted]),
            "median_impressions_paired_test": np.median([run.shadow_impressions or 0 for run in promoted]),
            "median_impressions_whole_ramp": np.median([run.impressions for run in promoted]),
            "median_impressions_unpaired_test": round(np.median(list(map(unpaired_impressions, promoted)))),
        }
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=secrets.randbelow(10**9))
    options = parser.parse_args()
    for name, candidate in CANDIDATES.items():
        runs = [simulate(candidate, options.first_seed + number) for number in range(options.runs)]
        print(json.dumps({"candidate": name, "first_seed": options.first_seed} | summarise(runs)), flush=True)


if __name__ == "__main__":
    main()
