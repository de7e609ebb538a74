"""Rankers from another library: compressed, served from raw rows, and pruned again."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import httpx
import numpy as np
import polars as pl

import secateur
from bench.models import rechub
from bench.models.rows import Bench, Row, pair, summary
from secateur_compress.parents.module.problem import as_feed, export, first_look
from secateur_compress.pipeline.export import SAMPLE_ROWS, write_sample
from secateur_core.quality.metrics import auc
from secateur_core.settings import load_settings
from secateur_service.process import free_port, running_service


def compressed(architecture: str, bench: Bench) -> Row:
    task = rechub.task(architecture, bench.data, bench.cache)
    result = secateur.compress(task, out=bench.cache / "results")
    result.register(bench.cache / f"home-{architecture}", task=f"bench.models.rechub:{architecture}")
    # The registered parent carries the look-up of the user's indices. This one is the library's model alone.
    (bare, rows), folder = first_look(task), bench.cache / f"bare-{architecture}"
    export(bare, rows, folder)
    write_sample(as_feed(bare, rows[:SAMPLE_ROWS]), folder)
    return summary(result) | {"against_bare_export": pair(result.outcome.folder, folder)}


def served_and_repruned(bench: Bench) -> Row:
    """The held-out rows come back as fresh ones, with a tenth of the users under new ids."""
    bench.row("deepfm", ROWS["deepfm"])
    home = bench.cache / "home-repruned"
    shutil.rmtree(home, ignore_errors=True)
    shutil.copytree(bench.cache / "home-deepfm", home)
    test = rechub.read(bench.data, "test")
    with running_service(load_settings(home=str(home), serve={"port": free_port(), "workers": 1})) as service:
        answers = [
            httpx.post(f"{service.url}/v1/predict", json={"rows": part.to_dicts()}, trust_env=False).json()
            for part in test.drop("label").iter_slices(500)
        ]
    served = auc(test["label"].to_numpy(), np.concatenate([answer["scores"] for answer in answers]))

    renamed = pl.when(pl.col("user") % 10 == 0).then(pl.col("user") + 100_000).otherwise("user").alias("user")
    pl.concat([rechub.read(bench.data, "valid"), test]).with_columns(renamed).write_csv(home / "fresh.csv")
    environment = os.environ | {
        "BENCH_DATA": str(bench.data),
        "BENCH_CACHE": str(bench.cache),
        "SECATEUR_HOME": str(home),
        "SECATEUR_TASK": "bench.models.rechub:deepfm",
    }
    for words in (["ingest", str(home / "fresh.csv")], ["reprune"]):
        command = [sys.executable, "-m", "secateur", *words, "--json"]
        run = json.loads(subprocess.check_output(command, env=environment))
    return {"served": answers[0]["version"], "auc_over_http": f"{served:.4f}", "reprune": run["result"]}


ROWS: dict[str, Callable[[Bench], Row]] = {
    "deepfm": partial(compressed, "deepfm"),
    "widedeep": partial(compressed, "widedeep"),
    "deepfm-repruned": served_and_repruned,
}
