"""The true click rate of a model's top pick, with the position column as a role, dropped, or as a feature.

python -m bench.certificate.positions [--seeds 3] [--pages 12000]
"""

import argparse
import secrets
from typing import Any

import numpy as np
import polars as pl

from bench.certificate.shop import LOGGERS, Shop, top_pick_rate
from secateur_compress.parents.built_in.parent import train_built_in
from secateur_core.features.conform import conform
from secateur_core.files import scratch_folder
from secateur_core.logs.splitting import load_splits
from secateur_core.settings import load_settings

WAYS: dict[str, dict[str, Any]] = {
    "role": {},
    "dropped": {"drop": ["position"]},
    "feature": {"columns": {"position": "id"}},
}


def rate_of(log: pl.DataFrame, pages: pl.DataFrame, seed: int, **data: Any) -> float:
    """A model that takes the position is told that every candidate is at the top."""
    settings = load_settings(data={"label": "click"} | data, train={"hidden": [64, 64], "seed": seed})
    with scratch_folder() as workdir, scratch_folder() as folder:
        parent = train_built_in(load_splits(log, settings.data, workdir, seed=seed), settings.train, folder)
        return top_pick_rate(
            pages, parent.scores(conform(pages.with_columns(position=1), parent.splits.columns))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pages", type=int, default=12_000)
    options = parser.parse_args()
    for seed in [secrets.randbelow(10**6) for _ in range(options.seeds)]:
        for logger in LOGGERS:
            shop, random = Shop(seed, logger), np.random.default_rng([seed, 1])
            log, pages = shop.log(random, options.pages), shop.candidates(random, 20_000)
            rates = {way: rate_of(log, pages, seed, **data) for way, data in WAYS.items()}
            changes = ", ".join(f"{way} {rate / rates['dropped'] - 1:+.1%}" for way, rate in rates.items())
            print(f"Seed {seed}, logged {logger}: {rates['dropped']:.4f} when dropped; {changes}", flush=True)


if __name__ == "__main__":
    main()
