"""Compressing a parent that exists already: which one, and on a new log."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from secateur.upkeep.training_rows import LOG_WEIGHT
from secateur_core.console import say
from secateur_core.home.manifest import Manifest
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.logs.splits import LABEL, TIME, Splits
from secateur_core.logs.splitting import load_splits
from secateur_core.settings import Settings

_KEY = "__key__"


def default_parent(registry: Registry) -> Manifest:
    """The newest dense version, passing over those that the job made and no live or coming version has."""
    manifests, rollout = registry.manifests(), RolloutLog(registry).latest()
    named = {rollout.incumbent, *rollout.rivals} if rollout else set()
    in_use = {manifest.dense_version for manifest in manifests if manifest.version in named}

    def is_wanted(parent: Manifest) -> bool:
        by_job = parent.roles and LOG_WEIGHT in registry.splits(parent).train.collect_schema()
        return parent.version in in_use or not by_job

    parents = (manifest for manifest in reversed(manifests) if manifest.parent is None)
    return next(filter(is_wanted, parents), None) or registry.newest_parent()


def load_fresh_splits(
    registry: Registry,
    parent: Manifest,
    settings: Settings,
    data: str,
    workdir: Path,
    valid: str | None,
    test: str | None,
) -> Splits:
    """Read the log as the parent read its own, and hold out no row that the parent trained on."""
    old = registry.splits(parent)
    roles = old.roles.model_dump() | settings.data.model_dump(exclude_none=True)
    reading = settings.data.model_copy(update={role: roles[role] for role in old.roles.model_dump()})
    new = load_splits(data, reading, workdir, valid=valid, test=test, seed=parent.seed, columns=old.columns)

    names = [column.name for column in old.columns] + [LABEL, TIME]
    key = pl.struct(pl.selectors.by_name(names)).hash().alias(_KEY)
    # A row that was held out before and trained on as well is one that recurs, and may be held out again.
    recurring = pl.concat([old.valid.select(key), old.test.select(key)])
    trained = old.train.select(key).join(recurring, on=_KEY, how="anti")

    def untrained(rows: pl.LazyFrame, name: str) -> pl.LazyFrame:
        kept = rows.with_columns(key).join(trained, on=_KEY, how="anti", maintain_order="left").collect()
        if removed := rows.select(pl.len()).collect().item() - len(kept):
            say(f"  left out {removed:,} {name} rows that {parent.version} trained on")
        return kept.drop(_KEY).lazy()

    return replace(new, valid=untrained(new.valid, "validation"), test=untrained(new.test, "test"))
