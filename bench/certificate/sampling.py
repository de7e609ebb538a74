"""A child's mean score against the true click rate, when its first log kept a tenth of the non-clicks.

    python -m bench.certificate.sampling [--seeds 3]

It is measured again after a re-prune, which mixes that log with whole later rows.
"""

import argparse
import json
import secrets
import time

import numpy as np
import polars as pl

from bench.certificate.shop import Shop
from bench.processes import command
from secateur_core.files import scratch_folder

DAY = 86_400
SETTINGS = {
    "train": {"hidden": [64, 64]},
    "compress": {"budget": 0.005, "trials": 1, "effort": 0.2, "teachers": 0},
}


def errors(seed: int) -> dict[str, str]:
    shop, random = Shop(seed), np.random.default_rng([seed, 1])

    def log(pages: int, days_ago: int) -> pl.DataFrame:
        return shop.log(random, pages).with_columns(
            ts=int(time.time()) - days_ago * DAY + pl.col("request_id")
        )

    first, truth = log(30_000, 3), log(100_000, 0)
    with scratch_folder() as folder:
        first.filter(pl.col("click") | pl.Series(random.random(len(first)) < 0.1)).write_parquet(
            folder / "a.parquet"
        )
        log(15_000, 1).write_parquet(folder / "b.parquet")
        truth.write_parquet(folder / "truth.parquet")
        variables = {f"SECATEUR_{name.upper()}": json.dumps(values) for name, values in SETTINGS.items()}
        variables |= {"SECATEUR_HOME": str(folder / "home"), "SECATEUR_TRAIN__SEED": str(seed)}
        child = command(
            "compress",
            folder / "a.parquet",
            "--label",
            "click",
            "--negative-rate",
            "10%",
            variables=variables,
        )
        command("ingest", folder / "b.parquet", variables=variables)
        found = {}
        for version in filter(None, (child["version"], command("reprune", variables=variables)["version"])):
            command(
                "score",
                folder / "truth.parquet",
                "--version",
                version,
                "--out",
                folder / "out.csv",
                variables=variables,
            )
            found[version] = (
                f"{pl.read_csv(folder / 'out.csv')['score'].mean() / truth['click'].mean() - 1:+.1%}"
            )
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    for drawn in [secrets.randbelow(10**6) for _ in range(parser.parse_args().seeds)]:
        print(f"Seed {drawn}: {errors(drawn)}", flush=True)
