"""The Python interface: compress the ranker of a click log, or any PyTorch module that exports to ONNX."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl
from torch import nn

from secateur_compress import jobs
from secateur_compress.parents.built_in.parent import train_built_in
from secateur_compress.parents.module.parent import new_module_parent
from secateur_compress.parents.module.problem import unwrapped
from secateur_compress.parents.module.task import Feature, Loader, Metric, Task
from secateur_compress.parents.onnx_file.parent import onnx_parent
from secateur_compress.parents.parent import Parent
from secateur_compress.parents.reading import LogFiles
from secateur_compress.parents.scored import Function, column_parent, function_parent
from secateur_compress.pipeline.subject import Outcome
from secateur_compress.recipes.prune import compare as comparing
from secateur_compress.report import write_report
from secateur_compress.saving import load, save
from secateur_core.errors import InputError
from secateur_core.features.conform import as_polars, is_frame
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import MODEL, REPORT, WEIGHTS, Description, Manifest, Recipe, Verdict
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.logs.files.table import Source
from secateur_core.settings import Settings, load_settings
from secateur_core.settings.compression import CompressSettings, TrainSettings
from secateur_core.settings.data import DataSettings
from secateur_core.settings.pruning import PruneSettings

__all__ = ["Feature", "Result", "Task", "compare", "compress", "load", "save"]

Log = str | PathLike[str] | pl.DataFrame | pl.LazyFrame

_MODULE_OPTIONS = {
    "compress": set(CompressSettings.model_fields),
    "prune": set(PruneSettings.model_fields),
    "train": {"seed", "device"},
}
_LOG_OPTIONS = _MODULE_OPTIONS | {
    "train": set(TrainSettings.model_fields),
    "data": DataSettings.model_fields.keys() - {"keep_versions", "keep_version_days"},
}


@dataclass(frozen=True)
class Result:
    model: nn.Module | None = field(repr=False)
    """The child, on the CPU. That of a module is called as the module is, and that of a log takes encoded
    ids. None only where the result is a team's own ONNX graph, unchanged."""
    recipe: Recipe
    speedup: float
    size_ratio: float
    gate: Verdict
    onnx_path: Path
    report_path: Path
    outcome: Outcome = field(repr=False)
    """Everything that the report shows."""
    _parent: Description = field(repr=False)

    @property
    def folder(self) -> Path:
        """The child's files. For a ranker, `secateur.Scorer` reads them."""
        return self.outcome.folder

    def save(self, path: str | Path) -> None:
        """Write the model as it is now, for `secateur.load`."""
        if self.model is None:
            raise InputError(
                f"The result is the parent's own graph, and has no weights. It is {self.onnx_path}."
            )
        save(self.model, path)

    def register(
        self, home: str | Path | None = None, name: str | None = None, task: str | None = None
    ) -> Manifest:
        """Store the parent and this child as versions. For `reprune`, name a task as `module:function`."""
        settings = load_settings(home=home and str(home), name=name)
        registry = Registry(Store(settings.home), settings.name)
        description = self._parent.model_copy(update={"task": task})
        parent = jobs.register_parent(registry, description, self.folder.with_name("parent"))
        child = jobs.register_child(registry, parent, self.outcome)
        if self.gate.passed:
            RolloutLog(registry).adopt_first(child.version)
        return child


def compress(
    model: nn.Module | Task | Log,
    train: Loader | None = None,
    valid: Loader | Log | None = None,
    test: Loader | Log | None = None,
    metric: Metric = "accuracy",
    schema: Sequence[Feature] | None = None,
    *,
    parent: Function | str | PathLike[str] | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> Result:
    """Find the cheapest model that is provably within the budget of its parent, which is left as it is.

    The first argument is a module with its three loaders, a `Task`, or a click log as a path or a DataFrame.
    A log needs `label=`, and may have `valid` and `test` logs. Its `parent` is a function of raw rows, the
    path of an ONNX file, or the name of a column of scores; without one, a built-in ranker is trained.

    `options` are the `compress` and `prune` settings, `seed` and `device`, and for a log also the `data` and
    `train` settings: budget=0.01, recipe="prune", unit="user" and so on. Files go into a new folder below
    `out`, by default in the home. The same call after an interruption goes on where that stopped.
    """
    own: nn.Module | None = None
    with scratch_folder() as scratch, scratch_folder() as folder:
        if _is_log(model):
            if train is not None or schema is not None or callable(metric):
                raise InputError(
                    "A log takes no train loader, metric function or schema. Name its label with label=."
                )
            settings = _settings(options | {"metric": None if metric == "accuracy" else metric}, _LOG_OPTIONS)
            held_out = (None if each is None else _source(each) for each in (valid, test))
            dense = _parent_of(
                LogFiles(_source(model), next(held_out), next(held_out), settings, scratch), parent, folder
            )
        elif parent is not None:
            raise InputError("`parent` goes with a log. A module is its own parent.")
        else:
            task, settings = (
                _task(model, train, valid, test, metric, schema),
                _settings(options, _MODULE_OPTIONS),
            )
            dense, own = new_module_parent(task, folder, settings.train.seed), unwrapped(task.model)
        store = None if out else Store(settings.home)
        root = store.scratch / "results" if store else Path(out or "").resolve()
        with jobs.search(dense, settings, lambda: store.make_folder(root) if store else root) as outcome:
            kept = Path(tempfile.mkdtemp(prefix="result-", dir=root))
            shutil.copytree(dense.folder, kept / "parent")
            outcome = replace(outcome, folder=outcome.folder.rename(kept / "compressed"))
    title = dense.description.source or (
        dense.description.architecture if own is None else type(own).__name__
    )
    write_report(outcome, f"{title}, compressed", outcome.folder / REPORT)
    point, weights = outcome.point, outcome.folder / WEIGHTS
    assert point.gate is not None
    return Result(
        model=load(own, weights).cpu() if weights.exists() else None,
        recipe=outcome.recipe,
        speedup=point.figures.speedup,
        size_ratio=point.figures.size_ratio,
        gate=point.gate,
        onnx_path=outcome.folder / MODEL,
        report_path=outcome.folder / REPORT,
        outcome=outcome,
        _parent=dense.description,
    )


def compare(task: Task, **options: Any) -> comparing.Comparison:
    """Run every criterion of a method at one rate, on the validation rows."""
    settings = _settings(options, _MODULE_OPTIONS)
    with scratch_folder() as folder:
        parent = new_module_parent(task, folder, settings.train.seed)
        return comparing.compare(parent, jobs.with_target(settings, parent.description))


def _is_log(given: object) -> bool:
    return isinstance(given, str | PathLike) or is_frame(given)


def _source(log: Any) -> Source:
    if not _is_log(log):
        raise InputError(f"A log is a path or a DataFrame, and got a {type(log).__name__}.")
    return as_polars(log) if is_frame(log) else str(log)


def _parent_of(log: LogFiles, parent: Any, folder: Path) -> Parent:
    if parent is None:
        return train_built_in(log.splits(), log.settings.train, folder)
    if isinstance(parent, PathLike) or (isinstance(parent, str) and parent.lower().endswith(".onnx")):
        return onnx_parent(log, Path(parent).expanduser(), folder)
    if isinstance(parent, str):
        return column_parent(log, parent, folder)
    if not callable(parent) or isinstance(parent, nn.Module):
        raise InputError(
            f"`parent` is a {type(parent).__name__}. Give a function that takes a polars DataFrame and "
            "returns a probability for each row, the path of an ONNX file, or the name of a column."
        )
    return function_parent(log, parent, getattr(parent, "__name__", type(parent).__name__), folder)


def _task(
    model: Any, train: Any, valid: Any, test: Any, metric: Metric, schema: Sequence[Feature] | None
) -> Task:
    if isinstance(model, Task):
        if any(given is not None for given in (train, valid, test, schema)) or metric != "accuracy":
            raise InputError(
                "A Task brings its own loaders, metric and schema. Give a Task or those, not both."
            )
        return model
    if train is None or valid is None or test is None:
        raise InputError(
            "Give three loaders: train to recover on, valid to search on, and test for the gate."
        )
    return Task(model, train, valid, test, metric, schema)


def _settings(options: dict[str, Any], sections: Mapping[str, set[str]]) -> Settings:
    known = sorted(name for names in sections.values() for name in names)
    if unknown := sorted(options.keys() - known):
        raise InputError(f"There is no option {unknown[0]!r}. The options are: {', '.join(known)}.")
    if options.get("device") is not None:
        options["device"] = str(options["device"])
    for name in ("drop", "keep", "protect", "slice"):
        if isinstance(options.get(name), str):
            options[name] = [options[name]]
    return load_settings(
        **{
            section: {name: options[name] for name in options.keys() & names}
            for section, names in sections.items()
        }
    )
