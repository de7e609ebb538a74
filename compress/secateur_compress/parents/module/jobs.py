"""Register, compress or refresh a user's model, or prune a built-in one by another method."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from secateur_compress.parents.built_in.jobs import load_parent, trained_on
from secateur_compress.parents.module import storage
from secateur_compress.parents.module.parent import ARCHITECTURE, described, new_parent, quality
from secateur_compress.parents.module.problem import Problem, export, tensor_problem
from secateur_compress.parents.module.rankers import built_in_ranker, ranker_problem, stored_ranker
from secateur_compress.parents.module.refresh import refreshed
from secateur_compress.parents.module.task import Task, load_task
from secateur_compress.pipeline import stages as pipeline
from secateur_compress.recipes.prune import graph
from secateur_compress.recipes.prune.compare import Comparison, compare
from secateur_compress.recipes.prune.subject import ModuleSubject
from secateur_compress.recipes.prune.training import seeded
from secateur_core.errors import InputError
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import MODEL, SAMPLE, SCHEMA, WEIGHTS, Description, Manifest
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import Splits
from secateur_core.settings import Settings


def register_task(registry: Registry, name: str, settings: Settings) -> Manifest:
    with scratch_folder() as folder:
        parent = new_parent(load_task(name), folder, settings.train.seed)
        return register_once(registry, parent.description.model_copy(update={"task": name}), folder)


def register_once(registry: Registry, parent: Description, folder: Path) -> Manifest:
    """A parent that is the newest one already is not stored again."""
    facts = {"task", "trained_on", "test"}
    for newest in [manifest for manifest in registry.manifests() if manifest.parent is None][-1:]:
        if newest.model_dump(include=facts) == parent.model_dump(include=facts) and all(
            registry.file(newest, name).read_bytes() == (folder / name).read_bytes()
            for name in newest.files.keys() & {WEIGHTS, SCHEMA}
        ):
            return newest
    return registry.register(parent, folder)


def compress_parent(
    registry: Registry,
    parent: Manifest,
    settings: Settings,
    *,
    splits: Splits | None = None,
    start_rate: float | None = None,
    max_rate: float | None = None,
) -> Manifest:
    with _opened(registry, parent, settings, splits) as (problem, folder):
        subject = ModuleSubject(problem, settings, folder)
        with pipeline.resumable(registry.store.scratch, subject, subject.compress) as workdir:
            outcome = subject.explained(
                pipeline.run(subject, subject.compress, workdir, start_rate, max_rate)
            )
            seen = trained_on(splits, parent) if splits else parent.trained_on
            return pipeline.register(registry, parent, outcome, trained_on=seen)


def compare_parent(registry: Registry, parent: Manifest, settings: Settings) -> Comparison:
    with _opened(registry, parent, settings, None) as (problem, folder):
        return compare(problem, settings, folder)


def refresh_parent(registry: Registry, parent: Manifest, splits: Splits, settings: Settings) -> Manifest:
    task, schema, seed = _task_of(parent, settings), registry.schema(parent), settings.train.seed
    ranker = stored_ranker(task, schema, registry.file(parent, WEIGHTS))
    problem = refreshed(ranker, schema, task.schema or (), splits, settings)
    with scratch_folder() as folder:
        export(problem.wrapper, problem.valid, folder)
        changes = {"task": parent.task, "trained_on": trained_on(splits, parent)}
        description = described(problem, splits, folder, seed).description
        return registry.register(description.model_copy(update=changes), folder)


def rescale(registry: Registry, manifest: Manifest, folder: Path, slope: float, shift: float) -> None:
    """As for a built-in ranker. The user's code is not run."""
    onnx.save(graph.rescaled(onnx.load(registry.file(manifest, MODEL)), slope, shift), folder / MODEL)
    storage.rescale(registry.file(manifest, WEIGHTS), folder / WEIGHTS, slope, shift)


def _task_of(parent: Manifest, settings: Settings) -> Task:
    """The settings have to agree, or whoever can write a manifest could choose the code that runs."""
    if parent.task is None:
        raise InputError(f"{parent.version} was registered without a task. Use `secateur register --task`.")
    if settings.task != parent.task:
        raise InputError(
            f"{parent.version} needs the code of {parent.task}. To allow its import, put "
            f"`task: {parent.task}` in secateur.yaml, or set SECATEUR_TASK."
        )
    return load_task(parent.task)


@contextmanager
def _opened(
    registry: Registry, parent: Manifest, settings: Settings, splits: Splits | None
) -> Iterator[tuple[Problem, Path]]:
    with scratch_folder() as folder:
        registry.copy_files(parent, (MODEL, SCHEMA, SAMPLE), folder)
        weights = registry.file(parent, WEIGHTS)
        if parent.kind == "tensor":
            with seeded(parent.seed):
                problem = tensor_problem(_task_of(parent, settings), None, weights)
            found = quality(problem, folder)
            if not all(
                math.isclose(found.get(name, 0), was, rel_tol=1e-3) for name, was in parent.test.items()
            ):
                raise InputError(
                    f"{parent.version} was registered with {parent.test} on its test rows, and now has "
                    f"{found}: the task's rows or metric have changed. Seed its split, and register it again."
                )
        else:
            schema = registry.schema(parent)
            if parent.architecture == ARCHITECTURE:
                ranker = stored_ranker(_task_of(parent, settings), schema, weights)
            else:
                ranker = built_in_ranker(load_parent(registry, parent), schema)
            problem = ranker_problem(ranker, schema, splits or registry.splits(parent))
        yield problem, folder
