"""Which code compresses a parent: the built-in rankers' own, or the methods that suit any module."""

from typing import TYPE_CHECKING

from secateur_core.home.manifest import Manifest
from secateur_core.home.registry import Registry
from secateur_core.settings import Settings
from secateur_core.settings.pruning import PruneSettings

if TYPE_CHECKING:
    from secateur_core.logs.splits import Splits


def compress(
    registry: Registry,
    parent: Manifest,
    settings: Settings,
    *,
    splits: "Splits | None" = None,
    start_rate: float | None = None,
    max_rate: float | None = None,
) -> Manifest:
    if parent.architecture == "module" or settings.prune != PruneSettings():
        from secateur_compress.parents.module.jobs import compress_parent
    else:
        from secateur_compress.parents.built_in.jobs import compress_parent
    return compress_parent(
        registry, parent, settings, splits=splits, start_rate=start_rate, max_rate=max_rate
    )
