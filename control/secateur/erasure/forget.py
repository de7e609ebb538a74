"""Erasing units from all that is stored about a model. A run that is killed can be repeated."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import polars as pl
from filelock import FileLock, Timeout

from secateur.erasure.exclusive import exclusively, wait_for_writers
from secateur.erasure.journal import erase_from_journal, rows_of
from secateur.erasure.rows import StoredRows
from secateur.erasure.units import Units, repeating_the_unit
from secateur.erasure.versions import erase_from_refresh, erase_from_version
from secateur.labelling.labelled import list_labelled, read_rows
from secateur_core.errors import DamagedFile, InputError
from secateur_core.features.schema import Column
from secateur_core.home.manifest import MANIFEST
from secateur_core.home.refreshes import RECORD, RefreshLog
from secateur_core.home.registry import Registry
from secateur_core.home.store import CLAIM, Store
from secateur_core.journal import segments
from secateur_core.journal.export import served_columns
from secateur_core.settings.loop import LoopSettings

_SAMPLED_FILES = 5


@dataclass
class Forgotten:
    requests: int = 0
    rows: int = 0
    """Labelled, ingested, and stored with a version."""
    columns: list[str] = field(default_factory=list)
    """The features that were taken to name the unit."""
    elsewhere: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why a trace may be left."""

    @contextmanager
    def despite_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedFile as error:
            self.problems.append(str(error))


def forget(
    registry: Registry, stand_ins: dict[str, str], named: Sequence[str], settings: LoopSettings
) -> Forgotten:
    """`named` are further features whose values are units."""
    done, began = Forgotten(), registry.clock()
    with exclusively(registry, settings):
        if behind := wait_for_writers(registry, settings, lambda mark: mark.until >= began):
            done.problems.append(
                f"{len(behind)} of the service's workers have not handed in their newest records."
            )
        units = Units(stand_ins, _unit_columns(registry, named))
        # These come first. What tells which columns hold units may go with the rows.
        _erase_from_models(registry, units, done)
        rows = StoredRows(registry, units)
        done.requests, damaged = erase_from_journal(registry, units, rows.request_ids)
        done.rows += rows.erase()
        done.problems += [f"{key} is damaged. Delete it." for key in (*damaged, *rows.damaged)]
        _clear_scratch(registry.store, done)
    done.columns, done.elsewhere = [column.name for column in units.columns], sorted(units.elsewhere)
    return done


def _unit_columns(registry: Registry, named: Sequence[str]) -> list[Column]:
    """Those that are named, that were a log's unit, or that repeat the unit in the newest requests."""
    columns = [column for column in served_columns(registry) if column.kind in ("id", "list")]
    names = {*named, *(manifest.roles.unit for manifest in registry.manifests() if manifest.roles)}
    samples = []
    for segment in list(segments.list_segments(registry))[-_SAMPLED_FILES:]:
        with suppress(segments.Unreadable):
            samples.append(rows_of(segments.fetch(registry, segment)[0], columns).drop("__request__"))
    for file in list_labelled(registry)[-_SAMPLED_FILES:]:
        with suppress(DamagedFile):
            samples += [rows] if (rows := read_rows(registry, file.key)) is not None else []
    if samples:
        names |= repeating_the_unit(pl.concat(samples, how="diagonal_relaxed"), columns)
    return [column for column in columns if column.name in names]


def require_columns(registries: Sequence[Registry], named: Sequence[str]) -> None:
    known = {
        each.name
        for registry in registries
        for each in served_columns(registry)
        if each.kind in ("id", "list")
    }
    if unknown := [name for name in named if name not in known]:
        raise InputError(
            f"No model has the id column {unknown[0]!r}. They have: {', '.join(sorted(known)) or 'none'}."
        )


def _erase_from_models(registry: Registry, units: Units, done: Forgotten) -> None:
    (manifests, problems), log = registry.survey(), RefreshLog(registry)
    done.problems += problems
    for manifest in manifests:
        with done.despite_damage():
            done.rows += erase_from_version(registry, manifest, units)
    for number in log.numbers():
        with done.despite_damage():
            for version in log.read(number).versions if registry.store.get(log.key(number, RECORD)) else ():
                erase_from_refresh(log, number, version, units)
    for folder, record in ((f"{registry.prefix}/versions", MANIFEST), (log.prefix, RECORD)):
        _delete_unfinished(registry.store, folder, record)


def _delete_unfinished(store: Store, folder: str, record: str) -> None:
    """What a killed registration left."""
    keys = store.sizes(folder)
    for key in keys:
        own = f"{folder}/{key.removeprefix(folder).split('/')[1]}"
        if f"{own}/{record}" not in keys and key != f"{own}/{CLAIM}":
            store.delete(key)


def _clear_scratch(store: Store, done: Forgotten) -> None:
    store.sweep(older_than=0)
    for folder in store.scratch.glob("searches/*/"):
        try:
            with FileLock(folder.with_suffix(".lock"), timeout=0):
                shutil.rmtree(folder, ignore_errors=True)
        except Timeout:
            done.problems.append("A compression is running, and may still know the units.")
