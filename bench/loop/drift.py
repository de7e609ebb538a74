"""How soon a small site without refreshes is flagged as stale, and how often a sound model raises an alarm.

    python -m bench.loop.drift --runs 200

Each run has a simulated world of its own, with cycles and daily shocks. The version knows that world's first
tastes, with an error for each user and item, and is calibrated on its training days.
The learner, the tallies and the figures are the controller's.
"""

import argparse
import json
import secrets
from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit

from secateur.labelling.labelled import up_to_date
from secateur.labelling.unit_weights import with_capped_units
from secateur.monitoring.comparison import Cell
from secateur.monitoring.limits import past_limits
from secateur.monitoring.live_quality import assess
from secateur.monitoring.summary import LATENCY_EDGES_MS, Summary
from secateur.monitoring.tally import GROUPS, Tally
from secateur.simulation.traffic import COLUMNS, as_rows
from secateur.simulator import Simulator, World
from secateur.upkeep.refresh.learner import TRAINED_ON, Learner
from secateur_compress.learning.schemas import fit_schema
from secateur_core.logs.splits import LABEL, TIME, WEIGHT
from secateur_core.quality.levels import shift_to_mean
from secateur_core.quality.metrics import expected_auc, logits_of
from secateur_core.quality.outcomes import Outcomes
from secateur_core.settings.loop import DAY, LoopSettings

ROWS_A_DAY, LOOKS_A_DAY, TRAINING_DAYS = 550, 4, 60
STALENESS, DRIFT_PERIOD = 0.04, 300 * DAY
ID_ERROR, CHILD_ERROR = 0.2, 0.06
PARENT, VERSION = "v1", "v2"
SETTINGS = LoopSettings()
LIMITS = {
    "compression_gap": 0.005,
    "staleness": SETTINGS.staleness_limit,
    "calibration": SETTINGS.calibration_limit,
}
WORLD = World(daily_cycle=0.3, weekly_cycle=0.15, day_shock=0.4)


class Site:
    def __init__(self, seed: int, drift_period: float | None) -> None:
        self.day = int(WORLD.start // DAY)
        self.world = Simulator(replace(WORLD, seed=seed, drift_period=drift_period), lambda: self.day * DAY)
        self._calm = Simulator(World(seed=seed))
        self._errors = np.random.default_rng(seed).standard_normal((4, WORLD.users))
        self._shift = 0.0
        rows = self._rows(TRAINING_DAYS * ROWS_A_DAY, TRAINING_DAYS)
        self._shift = shift_to_mean(logits_of(rows[VERSION].to_numpy()), rows[LABEL].to_numpy().mean())
        rows = self._rows(TRAINING_DAYS * ROWS_A_DAY, TRAINING_DAYS)
        schema = fit_schema(rows.lazy(), COLUMNS)
        self.learner = Learner.new(schema, schema)
        self.learner.learn(
            rows.with_columns(pl.lit(True).alias(TRAINED_ON)), rows[VERSION].to_numpy(), SETTINGS
        )
        self.summaries: dict[int, Summary] = {}

    def _rows(self, count: int, days: float) -> pl.DataFrame:
        log = self.world.react(self.world.requests(count, over=days * DAY))
        users, items = log["user"].str.slice(1).cast(pl.Int64).to_numpy(), log["item"].to_numpy()
        parent = logits_of(self._calm.probability(log)) + ID_ERROR * (
            self._errors[0, users] + self._errors[1, items]
        )
        child = parent + CHILD_ERROR * (self._errors[2, users] + self._errors[3, items])
        rows = with_capped_units(as_rows(log).frame.collect(), DAY)
        scores = {PARENT: expit(parent + self._shift), VERSION: expit(child + self._shift)}
        return rows.with_columns(**scores, truth=log["probability"], group=users % GROUPS)

    def live_a_day(self, watched: bool = True) -> set[str]:
        """The figures that were past their limits at some look."""
        self.day += 1
        rows = self._rows(
            round(ROWS_A_DAY * self.world.busyness((self.day - np.arange(24) / 24) * DAY).mean()), 1
        )
        own, past = rows[VERSION].to_numpy(), set()
        rows = rows.with_columns(pl.Series(up_to_date(VERSION), self.learner.up_to_date(rows, own)))
        for look in range(1, LOOKS_A_DAY * watched + 1):
            self.summaries[self.day] = _summary(rows.filter(pl.col(TIME) % DAY < DAY * look / LOOKS_A_DAY))
            if quality := assess(VERSION, PARENT, (), self.summaries, self.day):
                past |= past_limits(quality.drift, LIMITS)
        self.learner.learn(rows.with_columns(pl.lit(False).alias(TRAINED_ON)), own, SETTINGS)
        return past

    def true_staleness(self) -> float:
        """By the true chances of many rows of the last week, so that no label adds noise."""
        rows = self._rows(20_000, 7)
        truth, own = rows["truth"].to_numpy(), rows[VERSION].to_numpy()
        return 1 - expected_auc(truth, own) / expected_auc(truth, self.learner.up_to_date(rows, own))


def _summary(rows: pl.DataFrame) -> Summary:
    def tally(name: str) -> Tally:
        return Tally.of(
            Outcomes(rows[LABEL].to_numpy(), rows[WEIGHT].to_numpy()),
            rows[name].to_numpy(),
            rows["group"].to_numpy(),
        )

    own, tallies = tally(VERSION), {}
    for other in (VERSION, PARENT, up_to_date(VERSION)):
        tallies |= {Cell(0, VERSION, other, VERSION): tally(other), Cell(0, VERSION, VERSION, other): own}
    return Summary(tallies, latencies={VERSION: np.ones(len(LATENCY_EDGES_MS) - 1)})


def stale_fortnight(seed: int) -> tuple[int | None, float]:
    """Tastes drift until the version is nearly 4% stale. The watch begins then, with no earlier sums.

    Returns the day on which it was flagged, and its true staleness in the middle of the two weeks.
    """
    site, flagged, middle = Site(seed, DRIFT_PERIOD), None, 0.0
    while (short := 0.88 * STALENESS - site.true_staleness()) > 0:
        for _ in range(int(np.clip(short / 0.001, 2, 25))):
            site.live_a_day(watched=False)
    for day in range(1, 15):
        if "staleness" in site.live_a_day(watched=flagged is None):
            flagged = day
        if day == 7:
            middle = site.true_staleness()
    return flagged, middle


def sound_month(seed: int) -> set[str]:
    site = Site(seed, None)
    return set().union(*(site.live_a_day() for _ in range(30)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=secrets.randbelow(10**9))
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    days, truths = zip(*map(stale_fortnight, seeds), strict=True)
    flagged = [day for day in days if day]
    figures = {"flagged": len(flagged), "median_day": np.median(flagged), "true_staleness": np.mean(truths)}
    print(json.dumps({"runs": options.runs, "first_seed": options.first_seed} | figures), flush=True)
    months = list(map(sound_month, seeds))
    print(
        json.dumps(
            {"months_with_an_alarm": sum(map(bool, months))}
            | Counter(name for each in months for name in each)
        )
    )


if __name__ == "__main__":
    main()
