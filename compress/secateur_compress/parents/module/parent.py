"""A user's model as a dense version: its files and its description."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from secateur_compress.parents.module import metrics
from secateur_compress.parents.module.problem import Problem, tensor_problem
from secateur_compress.parents.module.rankers import new_ranker
from secateur_compress.parents.module.task import Task
from secateur_compress.pipeline.latency import measure
from secateur_compress.recipes.prune.training import seeded
from secateur_core.home.manifest import Description, TrainedOn
from secateur_core.logs.splits import Splits
from secateur_core.quality.metrics import auc, log_loss

ARCHITECTURE = "module"


@dataclass(frozen=True)
class Parent:
    problem: Problem
    folder: Path
    description: Description


def new_parent(task: Task, folder: Path, seed: int) -> Parent:
    with seeded(seed):
        problem, splits = new_ranker(task, folder) if task.schema else (tensor_problem(task, folder), None)
    return described(problem, splits, folder, seed)


def described(problem: Problem, splits: Splits | None, folder: Path, seed: int) -> Parent:
    """Fill a folder that holds the parent's export with the rest of its files."""
    problem.write_beside(problem.wrapper, folder)
    rows = len(problem.train) * problem.batch
    if splits:
        rows = splits.train.select(pl.len()).collect().item()
        splits.write(folder)
    description = Description(
        kind="ranker" if splits else "tensor",
        architecture=ARCHITECTURE,
        roles=splits.roles if splits else None,
        trained_on=TrainedOn(rows=rows),
        seed=seed,
        test=quality(problem, folder),
        figures=measure(folder),
    )
    return Parent(problem, folder, description)


def quality(problem: Problem, folder: Path) -> dict[str, float]:
    """The figures of an exported file on the test rows."""
    rows, outputs = problem.test, problem.run(folder, problem.test)
    if problem.schema is None:
        value = metrics.estimate(problem.metric, problem.objective, outputs, rows).value
        return {metrics.metric_name(problem.metric): value}
    assert rows.weight is not None
    columns = rows.target.numpy(), outputs.numpy(), rows.weight.numpy()
    return {"auc": auc(*columns), "log_loss": log_loss(*columns)}
