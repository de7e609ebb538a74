"""Everything in a home, as this release reads it."""

import tempfile
from pathlib import Path

import polars as pl
from typer.testing import CliRunner

from secateur.cli.main import app
from secateur.labelling.checkpoint import load_checkpoint
from secateur.labelling.exclusions import list_exclusions
from secateur.labelling.labelled import list_labelled, read_rows
from secateur.upkeep.runs import recent_runs
from secateur.upkeep.training_rows import gather
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.logs.splits import LABEL
from secateur_core.settings import load_settings

START = 1_800_000_000.0
SETTINGS = {
    "train": {"hidden": [16], "dimension": 4, "max_epochs": 5},
    "compress": {"budget": 0.05, "trials": 1, "effort": 0.2},
    "loop": {"attribution_window": 100, "period": 1000, "run_schedule": False},
}


def contents(home):
    registry = Registry(Store(home), clock=lambda: START + 400)
    manifests, problems = registry.survey()
    labelled = pl.concat([read_rows(registry, file.key) for file in list_labelled(registry)], how="diagonal")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "journal.parquet")
        CliRunner().invoke(app, ["journal", "--home", str(home), "--out", str(out)], catch_exceptions=False)
        journal = pl.read_parquet(out)
        training = gather(
            registry, manifests[0], load_settings(**SETTINGS).loop, Path(scratch)
        ).frame.collect()
    return {
        "problems": problems,
        "versions": [[each.version, each.parent, each.test["auc"], len(each.frontier)] for each in manifests],
        "rollouts": [
            [each.revision, each.salt, each.shares, each.reason] for each in RolloutLog(registry).history()
        ],
        "journal": [len(journal), int(journal["clicked"].sum()), journal["item"].cast(str).to_list()[:5]],
        "labelled": [len(labelled), int(labelled[LABEL].sum())],
        "training rows": [len(training), int(training[LABEL].sum())],
        "exclusions": [[each.start, each.end] for each in list_exclusions(registry)],
        "runs": [[run.outcome, run.result] for run in recent_runs(registry)],
        "labelled until": load_checkpoint(registry).labelled_until,
    }
