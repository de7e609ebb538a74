"""The jobs that add versions to a registry, for any parent and either recipe. None touches a rollout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from secateur_compress.parents.built_in.parent import train_built_in
from secateur_compress.parents.kinds import open_parent
from secateur_compress.parents.module.parent import new_module_parent
from secateur_compress.parents.module.task import load_task
from secateur_compress.parents.parent import Parent, trained_on
from secateur_compress.pipeline import stages
from secateur_compress.pipeline.subject import Outcome
from secateur_compress.recipes.choice import prepare
from secateur_compress.recipes.prune.compare import Comparison, compare
from secateur_compress.report import write_report
from secateur_core.errors import InputError
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import MODEL, REPORT, SCHEMA, WEIGHTS, Description, Manifest
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import Splits
from secateur_core.settings import Settings


def train_parent(registry: Registry, splits: Splits, settings: Settings) -> Manifest:
    with scratch_folder() as folder:
        return registry.register(train_built_in(splits, settings.train, folder).description, folder)


def register_task(registry: Registry, name: str, settings: Settings) -> Manifest:
    with scratch_folder() as folder:
        parent = new_module_parent(load_task(name), folder, settings.train.seed, name)
        return register_parent(registry, parent.description, folder)


def register_parent(registry: Registry, parent: Description, folder: Path) -> Manifest:
    """A parent that is the newest one already is not stored again."""
    facts = {"origin", "source", "task", "trained_on", "test"}
    for newest in [manifest for manifest in registry.manifests() if manifest.parent is None][-1:]:
        if newest.model_dump(include=facts) == parent.model_dump(include=facts) and all(
            registry.file(newest, name).read_bytes() == (folder / name).read_bytes()
            for name in newest.files.keys() & {WEIGHTS if WEIGHTS in newest.files else MODEL, SCHEMA}
        ):
            return newest
    return registry.register(parent, folder)


@contextmanager
def search(
    parent: Parent,
    settings: Settings,
    make_root: Callable[[], Path],
    start_rate: float | None = None,
    max_rate: float | None = None,
) -> Iterator[Outcome]:
    """Compress a parent. The outcome's files lie below the root until the block ends."""
    settings = with_target(settings, parent.description)
    subject, notes = prepare(parent, settings)
    max_rate = 0.0 if parent.chance_fault else max_rate
    with stages.resumable(make_root(), subject) as workdir:
        outcome = subject.explained(stages.run(subject, workdir, start_rate, max_rate))
        caveats = parent.caveats(pruned=outcome.point.certified and outcome.point.rate > 0)
        outcome = replace(outcome, notes=(*notes, *outcome.notes, *caveats))
        yield outcome.refused(parent.chance_fault) if parent.chance_fault else outcome


def _scratch_of(registry: Registry) -> Callable[[], Path]:
    return lambda: registry.store.make_folder(registry.store.scratch)


def with_target(settings: Settings, parent: Description) -> Settings:
    """A task names its own metric."""
    asked = settings.compress
    if parent.kind != "ranker" and (asked.metric or asked.slice):
        raise InputError("compress.metric and compress.slice are for rankers. Give the task its metric.")
    return settings.model_copy(
        update={"compress": asked.model_copy(update={"metric": asked.metric or parent.target.metric})}
    )


def compress(
    registry: Registry,
    parent: Manifest,
    settings: Settings,
    *,
    splits: Splits | None = None,
    start_rate: float | None = None,
    max_rate: float | None = None,
) -> Manifest:
    """Search and gate on `splits`, or on the rows stored with the parent."""
    with scratch_folder() as folder:
        opened = open_parent(registry, parent, settings, folder, splits)
        with search(opened, settings, _scratch_of(registry), start_rate, max_rate) as outcome:
            seen = trained_on(splits, parent) if splits else parent.trained_on
            return register_child(registry, parent.model_copy(update={"trained_on": seen}), outcome)


def compress_outside_parent(registry: Registry, parent: Parent, settings: Settings) -> Manifest:
    """The parent is registered last, so that one which fails when it is asked leaves nothing behind."""
    with search(parent, settings, _scratch_of(registry)) as outcome:
        return register_child(registry, register_parent(registry, parent.description, parent.folder), outcome)


def compare_criteria(registry: Registry, parent: Manifest, settings: Settings) -> Comparison:
    with scratch_folder() as folder:
        return compare(open_parent(registry, parent, settings, folder), with_target(settings, parent))


def register_child(registry: Registry, parent: Manifest, outcome: Outcome) -> Manifest:
    """Write the report, and register the chosen point."""
    write_report(outcome, f"{registry.name}: {parent.version} compressed", outcome.folder / REPORT)
    point = outcome.point
    assert point.gate is not None
    changes = {
        "parent": parent.version,
        "recipe": outcome.recipe,
        "target": outcome.target,
        "test": point.gate.candidate,
        "figures": point.figures,
        "rate": point.rate,
        "gate": point.gate,
        "frontier": outcome.frontier,
        "notes": outcome.notes,
    }
    return registry.register(parent.model_copy(update=changes), outcome.folder)
