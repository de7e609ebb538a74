"""The one place that tells the stored kinds of parent apart: to open one, and to train it again."""

from pathlib import Path

from secateur_compress.parents.built_in.parent import BuiltInParent, train_built_in
from secateur_compress.parents.built_in.training import Regimen
from secateur_compress.parents.module.parent import stored_module_parent, trained_on_further
from secateur_compress.parents.module.task import Task, load_task
from secateur_compress.parents.onnx_file.parent import OnnxParent
from secateur_compress.parents.parent import Parent
from secateur_compress.parents.scored import ScoredParent
from secateur_core.errors import InputError
from secateur_core.home.manifest import VERSION_FILES, Manifest
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import Splits
from secateur_core.settings import Settings

_NEEDING_NO_CODE = {
    "built-in": BuiltInParent,
    "onnx": OnnxParent,
    "function": ScoredParent,
    "column": ScoredParent,
}


def open_parent(
    registry: Registry, manifest: Manifest, settings: Settings, folder: Path, splits: Splits | None = None
) -> Parent:
    """A dense version, with `splits` or else the rows that were stored with it."""
    registry.copy_files(manifest, VERSION_FILES, folder)
    splits = splits or (registry.splits(manifest) if manifest.kind == "ranker" else None)
    parent: Parent
    if manifest.origin == "module":
        parent = stored_module_parent(_task_of(manifest, settings), manifest, folder, splits)
    else:
        parent = _NEEDING_NO_CODE[manifest.origin](folder, splits)
    parent.description = manifest
    return parent


def retrained_parent(
    registry: Registry, manifest: Manifest, settings: Settings, folder: Path, splits: Splits
) -> Parent:
    """A rival to a dense version that has learnt from new rows.

    A user's module goes on from its weights. Every other kind gets a new built-in ranker, since Secateur
    cannot train a file, a function or a column.
    """
    if manifest.origin != "module":
        # Judged on later rows, a ranker is at its best within a few epochs, and the rest is noise.
        regimen = Regimen(
            patience=2, least_gain=settings.compress.budget_for("auc") / 4, doubts_weekdays=True
        )
        return train_built_in(splits, settings.train, folder, regimen)
    registry.copy_files(manifest, VERSION_FILES, folder)
    return trained_on_further(_task_of(manifest, settings), manifest, splits, settings, folder)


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
