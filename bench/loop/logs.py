"""The backtest on real logs, beside an online logistic regression that is published daily.

python -m bench.loop.logs DATA_FOLDER [--log houston]
"""

import argparse
import json
import resource
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from statistics import mean

import numba
import numpy as np
import polars as pl

from secateur_core.logs.log import read_log
from secateur_core.logs.splits import LABEL, TIME
from secateur_core.quality.metrics import auc
from secateur_core.settings.data import DataSettings
from secateur_core.settings.loop import DAY, HOUR

BUDGET = 0.005
PRIOR_VARIANCES, FORGETTING = (0.03, 0.1, 0.3, 1.0), (0.0, 0.02, 0.1)
"""The regression is tried with each pair, and the best in hindsight counts."""


@dataclass(frozen=True)
class Case:
    file: str
    data: DataSettings
    start: str
    months: range
    fields: tuple[str, ...]


CASES = {
    "movietweetings": Case(
        "movietweetings/likes.csv.gz",
        DataSettings(label="label", time="timestamp"),
        "2013-05-01",
        range(7, 11),
        ("user_id", "movie_id", "movie_year", "genre"),
    ),
    "houston": Case(
        "houston/flights.csv.gz",
        DataSettings(label="late", time="scheduled", drop=("very_late",)),
        "2011-03-01",
        range(5, 13),
        ("carrier", "flight", "tailnum", "origin", "dest", "hour"),
    ),
}


@numba.njit
def _learn(weights, precisions, ids, labels):
    for row in range(len(labels)):
        spreads = 1 / precisions[ids[row]]
        chance = 1 / (1 + np.exp(-weights[ids[row]].sum()))
        curvature, total = chance * (1 - chance), spreads.sum()
        for slot, weight in enumerate(ids[row]):
            weights[weight] += spreads[slot] * (labels[row] - chance) / (1 + curvature * total)
            precisions[weight] += curvature / (1 + curvature * (total - spreads[slot]))


def daily_regression(
    ids: np.ndarray, labels: np.ndarray, days: np.ndarray, variance: float, forgetting: float
):
    """Each row's logit by the weights of the midnight before it. Each weight is a Gaussian."""
    weights, precisions, logits = (
        np.zeros(ids.max() + 1),
        np.full(ids.max() + 1, 1 / variance),
        np.empty(len(ids)),
    )
    for start, end in pairwise([0, *np.flatnonzero(np.diff(days)) + 1, len(days)]):
        logits[start:end] = weights[ids[start:end]].sum(1)
        precisions += forgetting * (1 / variance - precisions)
        _learn(weights, precisions, ids[start:end], labels[start:end])
    return logits


def best_regression(case: Case, file: Path) -> tuple[list[float], tuple[float, float]]:
    """Its AUC in each month, and its prior variance and forgetting."""
    with tempfile.TemporaryDirectory() as workdir:
        rows = read_log(file, case.data, Path(workdir)).rows.sort(TIME, maintain_order=True).collect()
    rows = rows.with_columns(hour=pl.col(TIME) % DAY // HOUR, constant=0)
    codes = rows.select(pl.col(*case.fields, "constant").rank("dense") - 1).to_numpy().astype(np.int64)
    ids = codes + np.append(0, np.cumsum(codes.max(0) + 1)[:-1])
    labels, times = rows[LABEL].to_numpy(), rows[TIME].to_numpy()
    months = pl.from_epoch(rows[TIME].cast(pl.Int64)).dt.month().to_numpy()
    found = []
    for setting in product(PRIOR_VARIANCES, FORGETTING):
        logits = daily_regression(ids, labels, times // DAY, *setting)
        found.append(
            ([auc(labels[months == month], logits[months == month]) for month in case.months], setting)
        )
    return max(found, key=lambda each: mean(each[0]))


def backtest(case: Case, file: Path, seed: int, report: Path) -> tuple[dict, float]:
    """Its result, and its CPU minutes."""
    words = (
        f"--label {case.data.label} --time {case.data.time} --start {case.start} --budget {BUDGET} --seed "
        f"{seed} --json"
    )
    options = [*words.split(), *(f"--drop={name}" for name in case.data.drop), f"--report={report}"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        [sys.executable, "-m", "secateur", "backtest", file, *options], check=True, stdout=subprocess.PIPE
    )
    return json.loads(done.stdout), (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="The folder that holds the logs.")
    parser.add_argument("--log", choices=CASES, action="append")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    options = parser.parse_args()
    for name in options.log or CASES:
        case = CASES[name]
        result, minutes = backtest(
            case, options.data / case.file, options.seed, Path(f"backtest-{name}.html")
        )
        regression, setting = best_regression(case, options.data / case.file)
        judged = [period for period in result["periods"] if int(period["start"][5:7]) in case.months]
        summary = {
            "log": name,
            "seed": options.seed,
            "served": mean(period["auc"] for period in judged),
            "regression": mean(regression),
            "regression_setting": setting,
            "frozen": mean(period["frozen_auc"] for period in judged),
            "worst_month_against_frozen": min(
                each["auc"] / each["frozen_auc"] - 1 for each in result["periods"]
            ),
            "months_over_budget": sum(period["gap"] > BUDGET for period in result["periods"]),
            "largest_gap": max(period["gap"] for period in result["periods"]),
            "slowest_month_speedup": min(period["speedup"] for period in judged),
            "excluded_share": result["excluded_rows"] / sum(period["rows"] for period in result["periods"]),
            "cpu_minutes": minutes,
            "conclusion": result["conclusion"],
            "periods": result["periods"],
        }
        print(json.dumps(summary), flush=True)


if __name__ == "__main__":
    main()
