"""The backtest on MovieTweetings, beside a dense model trained on all rows before each month.

python -m bench.loop_movietweetings DATA_FOLDER
"""

import argparse
import json
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean

import numpy as np
import polars as pl

from secateur_compress.jobs import train_parent
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.logs.log import read_log
from secateur_core.logs.splits import LABEL, TIME, Splits
from secateur_core.quality.metrics import auc
from secateur_core.settings import load_settings

MONTHS = (7, 8, 9, 10)
EARLY_STOPPING_SHARE = 0.02


def retrained_aucs(file: Path, workdir: Path) -> list[float]:
    """Default training, live from the month's first second. Only a few random rows are kept for stopping."""
    settings = load_settings(data={"label": "label", "time": "timestamp"})
    log, registry = read_log(file, settings.data, workdir), Registry(Store(workdir / "dense"))
    rows, aucs = log.rows.collect(), []
    for month in MONTHS:
        start, end = (datetime(2013, each, 1, tzinfo=UTC).timestamp() for each in (month, month + 1))
        past = rows.filter(pl.col(TIME) < start)
        kept = np.random.default_rng(0).random(past.height) < EARLY_STOPPING_SHARE
        train, valid = past.filter(~kept).lazy(), past.filter(kept).lazy()
        dense = train_parent(registry, Splits(log.columns, log.roles, train, valid, valid), settings)
        live = rows.filter(pl.col(TIME).is_between(start, end, closed="left"))
        aucs.append(
            auc(live[LABEL].to_numpy(), Scorer.from_registry(registry, dense.version).score_frame(live))
        )
    return aucs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="The folder that holds movietweetings/likes.csv.gz.")
    parser.add_argument("--report", default="backtest.html")
    options = parser.parse_args()
    file = options.data / "movietweetings" / "likes.csv.gz"
    words = "--label label --time timestamp --start 2013-05-01 --budget 0.5% --json --report"
    command = [sys.executable, "-m", "secateur", "backtest", str(file), *words.split(), options.report]
    periods = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["periods"]
    for period in periods:
        print(json.dumps(period), flush=True)
    judged = [period for period in periods if int(period["start"][5:7]) in MONTHS]
    with tempfile.TemporaryDirectory() as workdir:
        retrained = retrained_aucs(file, Path(workdir))
    served = mean(period["auc"] for period in judged)
    summary = {
        "retrained": retrained,
        "mean_served": served,
        "mean_retrained": mean(retrained),
        "relative_loss": 1 - served / mean(retrained),
        "mean_speedup": mean(period["speedup"] for period in judged),
        "october_over_frozen": judged[-1]["auc"] - judged[-1]["frozen_auc"],
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
