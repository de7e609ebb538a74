"""Erasing units from versions and refreshes: from their rows, their vocabularies and their known answers.

A file that is replaced has both its checksums on record meanwhile, so a version can always be loaded.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from secateur.erasure.rows import note_elsewhere
from secateur.erasure.units import Units
from secateur_core.features.schema import UNKNOWN_ID, Schema
from secateur_core.features.scorer import Scorer
from secateur_core.files import scratch_folder
from secateur_core.home.known_answers import answers_of
from secateur_core.home.manifest import MANIFEST, SCHEMA, KnownAnswers, Manifest, StoredFile
from secateur_core.home.refreshes import RECORD, RefreshLog
from secateur_core.home.registry import Registry, describe_file

Files = dict[str, StoredFile]


def erase_from_version(registry: Registry, manifest: Manifest, units: Units) -> int:
    """Returns the number of rows erased."""

    def save(files: Files, known: KnownAnswers) -> None:
        document = manifest.model_copy(update={"files": files, "known_answers": known}).model_dump_json(
            indent=1
        )
        registry.store.put(registry.key(manifest.version, MANIFEST), document.encode())

    known = _answers_without(
        manifest.known_answers, units, partial(Scorer.from_registry, registry, manifest.version)
    )
    edited = {
        name: registry.file(manifest, name) for name in manifest.files if name.endswith((SCHEMA, ".parquet"))
    }
    key_of = partial(registry.key, manifest.version)
    return _replace(
        registry,
        edited,
        units,
        manifest.files,
        key_of,
        partial(save, known=known),
        known is not manifest.known_answers,
    )


def erase_from_refresh(log: RefreshLog, number: int, version: str, units: Units) -> None:
    registry, refresh = log.registry, log.read(number)
    own, key_of = refresh.versions[version], partial(log.key, number, version)
    is_kept = len(registry.store.sizes(key_of())) == len(own.files) and registry.find(version) is not None

    def save(files: Files, known: KnownAnswers) -> None:
        versions = refresh.versions | {
            version: own.model_copy(update={"files": files, "known_answers": known})
        }
        registry.store.put(
            log.key(number, RECORD),
            refresh.model_copy(update={"versions": versions}).model_dump_json().encode(),
        )

    scorer = partial(Scorer.from_registry, registry, version, refresh=number) if is_kept else None
    known, edited = _answers_without(own.known_answers, units, scorer), {}
    if key_of(SCHEMA) in registry.store.sizes(key_of()):
        edited[SCHEMA] = registry.verified(key_of(SCHEMA), own.files[SCHEMA], key_of(SCHEMA))
    _replace(
        registry, edited, units, own.files, key_of, partial(save, known=known), known is not own.known_answers
    )


def _answers_without(known: KnownAnswers, units: Units, scorer: Callable[[], Scorer] | None) -> KnownAnswers:
    """Ones that hold before the vocabulary changes and after. The same object if they need no change."""
    rows = [
        {
            name: UNKNOWN_ID if units.in_column(name) and value in units.stand_ins else value
            for name, value in row.items()
        }
        for row in known.rows
    ]
    if tuple(rows) == known.rows:
        return known
    return answers_of(scorer(), rows) if scorer else KnownAnswers(outputs=())


def _replace(
    registry: Registry,
    paths: Mapping[str, Path],
    units: Units,
    files: Files,
    key_of: Callable[[str], str],
    save: Callable[[Files], None],
    is_changed: bool,
) -> int:
    """Edit the files at `paths`, and `save` the checksums. `is_changed` has them saved in any case."""
    erased, during, after = 0, dict(files), dict(files)
    with scratch_folder() as scratch:
        edited = {}
        for index, (name, path) in enumerate(paths.items()):
            target = scratch / str(index)
            count = (
                _edit_schema(path, target, units)
                if name.endswith(SCHEMA)
                else _edit_rows(path, target, units)
            )
            erased += 0 if name.endswith(SCHEMA) else count
            during[name] = after[name] = describe_file(path)
            if count:
                edited[name], after[name] = target, describe_file(target)
                during[name] = after[name].model_copy(update={"former": during[name].sha256})
        if is_changed or during != files:
            save(during)
        for name, path in edited.items():
            registry.store.put(key_of(name), path)
        if edited:
            save(after)
    return erased


def _edit_schema(path: Path, target: Path, units: Units) -> int:
    schema, fields, count = Schema.from_json(path.read_bytes()), [], 0
    for field in schema.fields:
        if found := units.stand_ins.keys() & field.vocabulary:
            if units.in_column(field.column):
                count += len(found)
                field = replace(
                    field, vocabulary=tuple(units.stand_ins.get(word, word) for word in field.vocabulary)
                )
            else:
                units.elsewhere.add(field.column)
        fields.append(field)
    if count:
        target.write_bytes(replace(schema, fields=tuple(fields)).to_json())
    return count


def _edit_rows(path: Path, target: Path, units: Units) -> int:
    rows = pl.scan_parquet(path, glob=False)
    theirs = units.rows(rows.collect_schema().names())
    note_elsewhere(rows.filter(~theirs), units)
    if count := rows.filter(theirs).select(pl.len()).collect().item():
        rows.filter(~theirs).sink_parquet(target)
    return int(count)
