"""A user's module as a parent: new from a task, stored, or trained on."""

import math
from pathlib import Path

from secateur_compress.learning.precision import seeded
from secateur_compress.parents.module import metrics
from secateur_compress.parents.module.features import places_of, vocabularies_in
from secateur_compress.parents.module.problem import Problem, export, tensor_problem
from secateur_compress.parents.module.rankers import new_ranker, ranker_problem, stored_ranker
from secateur_compress.parents.module.retraining import retrained
from secateur_compress.parents.module.student import Interface
from secateur_compress.parents.module.task import Task
from secateur_compress.parents.module.wrappers import Ranker
from secateur_compress.parents.parent import Parent, trained_on
from secateur_compress.pipeline.latency import measure
from secateur_core.errors import InputError
from secateur_core.features.schema import Schema
from secateur_core.home.manifest import SCHEMA, WEIGHTS, Description, Manifest, Target, TrainedOn
from secateur_core.logs.splits import Splits
from secateur_core.settings import Settings
from secateur_core.settings.compression import metric_named

_FACTS = {"origin": "module", "architecture": "module"}


class ModuleParent(Parent):
    def __init__(self, folder: Path, splits: Splits | None, task: Task, problem: Problem) -> None:
        super().__init__(folder, splits)
        self._task, self._problem = task, problem

    def problem(self) -> Problem:
        return self._problem

    def parameters(self) -> int:
        return sum(weight.numel() for weight in self._problem.wrapper.parameters())

    def interface(self) -> Interface:
        ranker, schema = self._problem.wrapper, self.scorer.schema
        assert isinstance(ranker, Ranker) and ranker.indices is not None and self._task.schema
        return Interface(
            ranker.signature,
            ranker.answer(self._problem.valid[:2].inputs),
            places_of(self._task.schema, ranker.signature),
            vocabularies_in(schema, ranker.indices),
        )


def new_module_parent(task: Task, folder: Path, seed: int, name: str | None = None) -> ModuleParent:
    """`name` is the task's `module:function`, if it has one."""
    with seeded(seed):
        problem, splits = new_ranker(task, folder) if task.schema else (tensor_problem(task, folder), None)
    problem.write_beside(problem.wrapper, folder)
    parent = ModuleParent(folder, splits, task, problem)
    if splits:
        parent.describe(**_FACTS, task=name, seed=seed, target=Target(metric=metric_named(task.metric)))
    else:
        parent.description = Description(
            kind="tensor",
            origin="module",
            architecture="module",
            task=name,
            trained_on=TrainedOn(rows=len(problem.train) * problem.batch),
            seed=seed,
            test=_quality(problem, folder),
            figures=measure(folder),
        )
    return parent


def stored_module_parent(task: Task, manifest: Manifest, folder: Path, splits: Splits | None) -> ModuleParent:
    """`folder` holds the version's files."""
    if splits:
        schema = Schema.from_json((folder / SCHEMA).read_bytes())
        problem = ranker_problem(stored_ranker(task, schema, folder / WEIGHTS), schema, splits)
        return ModuleParent(folder, splits, task, problem)
    with seeded(manifest.seed):
        problem = tensor_problem(task, None, folder / WEIGHTS)
    found = _quality(problem, folder)
    if not all(math.isclose(found.get(name, 0), was, rel_tol=1e-3) for name, was in manifest.test.items()):
        raise InputError(
            f"{manifest.version} was registered with {manifest.test} on its test rows, and now has "
            f"{found}: the task's rows or metric have changed. Seed its split, and register it again."
        )
    return ModuleParent(folder, None, task, problem)


def trained_on_further(
    task: Task, old: Manifest, splits: Splits, settings: Settings, folder: Path
) -> ModuleParent:
    """The ranker whose files are in `folder` learns from new rows, and takes their place."""
    schema = Schema.from_json((folder / SCHEMA).read_bytes())
    ranker = stored_ranker(task, schema, folder / WEIGHTS)
    problem = retrained(ranker, schema, task.schema or (), splits, settings)
    export(problem.wrapper, problem.valid, folder)
    problem.write_beside(problem.wrapper, folder)
    parent = ModuleParent(folder, splits, task, problem)
    parent.describe(**_FACTS, task=old.task, seed=settings.train.seed, trained_on=trained_on(splits, old))
    return parent


def _quality(problem: Problem, folder: Path) -> dict[str, float]:
    """The figure of an exported file on the test rows."""
    outputs = problem.run(folder, problem.test)
    value = metrics.estimate(problem.metric, problem.objective, outputs, problem.test).value
    return {metrics.metric_name(problem.metric): value}
