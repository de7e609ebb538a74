"""A simulated shop, and settings under which a model of it takes seconds."""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl

from secateur.simulator import Simulator, World
from secateur_core.settings import load_settings

QUICK = {
    "train": {"hidden": [32, 32], "max_epochs": 6},
    "compress": {"trials": 3, "effort": 0.2, "budget": 0.02},
}
ENVIRONMENT = {f"SECATEUR_{section.upper()}": json.dumps(values) for section, values in QUICK.items()}


def quick_settings(**sections):
    names = QUICK.keys() | sections.keys()
    return load_settings(**{name: QUICK.get(name, {}) | sections.get(name, {}) for name in names})


def shop_log(rows=20_000, **world):
    """With a list column and empty cells."""
    log = Simulator(World(users=300, items=80, click_rate=0.3, **world), lambda: 1_770_000_000.0).log(rows)
    random = np.random.default_rng(0)
    tags = [
        "|".join(random.choice(list("abcdef"), count, replace=False)) for count in random.integers(0, 4, 50)
    ]
    price = pl.when(pl.int_range(pl.len()) % 17 > 0).then(pl.col("price"))
    return log.with_columns(price, tags=pl.Series(tags).gather(random.integers(0, 50, rows)))


def start(*arguments, **options):
    command = [sys.executable, "-m", "secateur", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes, **options)


def finish(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output), errors
