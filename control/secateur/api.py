"""The Python interface: compress any PyTorch module that exports to ONNX."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from secateur_compress.parents.module.jobs import register_once
from secateur_compress.parents.module.parent import new_parent
from secateur_compress.parents.module.problem import unwrapped
from secateur_compress.parents.module.storage import load, save
from secateur_compress.parents.module.task import Feature, Loader, Metric, Task
from secateur_compress.pipeline import stages as pipeline
from secateur_compress.pipeline.subject import Outcome
from secateur_compress.recipes.prune import compare as comparing
from secateur_compress.recipes.prune.subject import ModuleSubject
from secateur_compress.report import write_report
from secateur_core.errors import InputError
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import MODEL, REPORT, WEIGHTS, Description, Manifest, Verdict
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.settings import Settings, load_settings
from secateur_core.settings.compression import CompressSettings
from secateur_core.settings.pruning import PruneSettings

__all__ = ["Feature", "Result", "Task", "compare", "compress", "load", "save"]

_OPTIONS = {
    "compress": CompressSettings.model_fields.keys() - {"keep"},
    "prune": PruneSettings.model_fields.keys(),
    "train": {"seed", "device"},
}


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)
    """Of the parent's class, in its pruned shape, on the CPU."""
    speedup: float
    size_ratio: float
    gate: Verdict
    onnx_path: Path
    report_path: Path
    outcome: Outcome = field(repr=False)
    """Everything that the report shows."""
    _parent: Description = field(repr=False)

    def save(self, path: str | Path) -> None:
        """Write the model as it is now, for `secateur.load`."""
        save(self.model, path)

    def register(
        self, home: str | Path | None = None, name: str | None = None, task: str | None = None
    ) -> Manifest:
        """Store the parent and this child as versions. For `reprune`, name the task as `module:function`."""
        settings = load_settings(home=home and str(home), name=name)
        registry = Registry(Store(settings.home), settings.name)
        description = self._parent.model_copy(update={"task": task})
        parent = register_once(registry, description, self.outcome.folder.with_name("parent"))
        child = pipeline.register(registry, parent, self.outcome)
        if self.gate.passed:
            RolloutLog(registry).adopt_first(child.version)
        return child


def compress(
    model: nn.Module | Task,
    train: Loader | None = None,
    valid: Loader | None = None,
    test: Loader | None = None,
    metric: Metric = "accuracy",
    schema: Sequence[Feature] | None = None,
    *,
    out: str | Path | None = None,
    **options: Any,
) -> Result:
    """Find the cheapest form of `model` that is provably within the budget. `model` is left as it is.

    `options` are the `compress` and `prune` settings, `seed` and `device`: budget=0.01, rate=0.5,
    criterion="l2", method="unstructured", pattern="2:4" and so on. Files go into a new folder below `out`,
    by default in the home. The same call after an interruption goes on where that stopped.
    """
    task, settings = _task(model, train, valid, test, metric, schema), _settings(options)
    root = Path(out).resolve() if out else Store(settings.home).scratch / "results"
    with scratch_folder() as scratch:
        parent = new_parent(task, scratch, settings.train.seed)
        subject = ModuleSubject(parent.problem, settings, parent.folder)
        with pipeline.resumable(root, subject, subject.compress) as workdir:
            outcome = subject.explained(pipeline.run(subject, subject.compress, workdir))
            kept = Path(tempfile.mkdtemp(prefix="result-", dir=root))
            shutil.copytree(parent.folder, kept / "parent")
            outcome = replace(outcome, folder=outcome.folder.rename(kept / "compressed"))
    write_report(outcome, f"{type(task.model).__name__}, compressed", outcome.folder / REPORT)
    point = outcome.point
    assert point.gate is not None
    return Result(
        model=load(unwrapped(task.model), outcome.folder / WEIGHTS).cpu(),
        speedup=point.figures.speedup,
        size_ratio=point.figures.size_ratio,
        gate=point.gate,
        onnx_path=outcome.folder / MODEL,
        report_path=outcome.folder / REPORT,
        outcome=outcome,
        _parent=parent.description,
    )


def compare(task: Task, **options: Any) -> comparing.Comparison:
    """Run every criterion of a method at one rate, on the validation rows."""
    settings = _settings(options)
    with scratch_folder() as scratch:
        parent = new_parent(task, scratch, settings.train.seed)
        return comparing.compare(parent.problem, settings, parent.folder)


def _task(
    model: nn.Module | Task,
    train: Loader | None,
    valid: Loader | None,
    test: Loader | None,
    metric: Metric,
    schema: Sequence[Feature] | None,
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


def _settings(options: dict[str, Any]) -> Settings:
    known = sorted(name for names in _OPTIONS.values() for name in names)
    if unknown := sorted(options.keys() - known):
        raise InputError(f"There is no option {unknown[0]!r}. The options are: {', '.join(known)}.")
    if options.get("device") is not None:
        options["device"] = str(options["device"])
    return load_settings(
        **{
            section: {name: options[name] for name in options.keys() & names}
            for section, names in _OPTIONS.items()
        }
    )
