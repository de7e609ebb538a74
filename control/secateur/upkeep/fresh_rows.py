"""Compressing a parent that exists already: which one, and on a new log, read as its first was."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from secateur.upkeep.training_rows import LOG_WEIGHT
from secateur_core.console import say
from secateur_core.errors import InputError
from secateur_core.home.manifest import Manifest
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.logs.splits import LABEL, TIME, WEIGHT, Splits, weighted_up
from secateur_core.logs.splitting import load_splits
from secateur_core.settings import Settings
from secateur_core.settings.data import DataSettings

_KEY = "__key__"
_UNCLEAR, _CLEAR_RATE = 0.2, 0.5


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


def as_sampled(
    rows: pl.LazyFrame, first: Splits, settings: DataSettings, source: str
) -> Callable[[pl.LazyFrame], pl.LazyFrame]:
    """What weights a later log. If the first one kept a share of its non-clicks, this one may have too."""
    if settings.negative_rate or not (rate := first.roles.negative_rate):
        return lambda frame: frame
    clicks, others = ((pl.col(LABEL) == label) * pl.col(WEIGHT).cast(float) for label in (1, 0))
    ours, usual = (
        each.select((clicks.sum() / others.sum()).log()).collect().item() for each in (rows, first.test)
    )
    likeness = (ours - usual) / -math.log(rate)
    if not (math.isfinite(likeness) and abs(likeness - 0.5) > _UNCLEAR and rate <= _CLEAR_RATE):
        raise InputError(
            f"The model's first log kept {rate:.3g} of its non-clicks, and the click rate of {source} does "
            "not show whether it did the same. Say so with --negative-rate, which is 100% if it kept all."
        )
    rate = rate if likeness > 0.5 else 1.0
    say(
        f"By its click rate, {source} kept {rate * 100:.3g}% of its non-clicks. --negative-rate settles that."
    )
    return lambda frame: frame.with_columns(weighted_up(rate))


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
    new = load_splits(
        data,
        settings.data.like(old.roles),
        workdir,
        valid=valid,
        test=test,
        seed=parent.seed,
        columns=old.columns,
        slices=settings.compress.slice,
    )
    new = new.changed(as_sampled(new.train, old, settings.data, data))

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
