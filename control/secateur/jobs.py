"""Which code compresses a parent: the built-in rankers' own, or the methods that suit any module."""

from typing import TYPE_CHECKING

from secateur_core.errors import InputError
from secateur_core.manifest import WEIGHTS, Manifest
from secateur_core.registry import Registry
from secateur_core.settings import Settings
from secateur_core.settings.pruning import PruneSettings

if TYPE_CHECKING:
    import polars as pl

    from secateur_core.splits import Splits


def compress(
    registry: Registry,
    parent: Manifest,
    settings: Settings,
    *,
    splits: "Splits | None" = None,
    start_rate: float | None = None,
    max_rate: float | None = None,
) -> Manifest:
    if parent.parent:
        raise InputError(f"{parent.version} is compressed already. Its dense parent is {parent.parent}.")
    if parent.architecture == "module" or settings.prune != PruneSettings():
        from secateur_compress.modules.jobs import compress_parent
    else:
        from secateur_compress.ranking.jobs import compress_parent
    return compress_parent(
        registry, parent, settings, splits=splits, start_rate=start_rate, max_rate=max_rate
    )


def recalibrate(registry: Registry, manifest: Manifest, rows: "pl.DataFrame") -> Manifest:
    from secateur_compress.modules import jobs as module_jobs
    from secateur_compress.modules.storage import is_stored_module
    from secateur_compress.ranking import jobs as ranking_jobs

    jobs = module_jobs if is_stored_module(registry.file(manifest, WEIGHTS)) else ranking_jobs
    return jobs.recalibrate(registry, manifest, rows)
