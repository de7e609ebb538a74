"""Numbered refreshes: a rollout's versions with what they have learnt since, as files that never change."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from secateur_core.errors import InputError
from secateur_core.features.schema import Schema
from secateur_core.home.formats import decode
from secateur_core.home.manifest import MODEL, SCHEMA, KnownAnswers, Manifest, Record, StoredFile
from secateur_core.home.registry import Registry, describe_file

FORMAT = 1
RECORD = "refresh.json"

Span = tuple[float, float]
"""From the first time up to but not including the second."""


class RefreshedVersion(Record):
    files: dict[str, StoredFile]
    known_answers: KnownAnswers


class Learnt(Record):
    """What a refresh has learnt from."""

    rows: int
    """How many were new to the incumbent since the refresh before."""
    since: float
    until: float
    """The stretch of labelled time that it added."""
    ingested: tuple[str, ...] = ()
    """The keys of all ingested files so far."""
    newly_ingested: tuple[str, ...] = ()
    excluded: tuple[Span, ...] = ()
    """The periods before `until` that were excluded at the time."""


class Refresh(Learnt):
    format: int = FORMAT
    number: int
    created: float
    versions: dict[str, RefreshedVersion]


class RankerFiles(NamedTuple):
    """All that it takes to run a ranker, and to check that it runs as it did."""

    schema: Schema
    model: Path
    known_answers: KnownAnswers


class RefreshLog:
    def __init__(self, registry: Registry) -> None:
        self.registry, self._store = registry, registry.store
        self.prefix = f"{registry.prefix}/refreshes"

    def key(self, number: int, *names: str) -> str:
        return "/".join([self.prefix, f"{number:08d}", *names])

    def numbers(self) -> list[int]:
        return [int(folder) for folder in self._store.folders(self.prefix) if folder.isdigit()]

    def read(self, number: int) -> Refresh:
        if (document := self._store.get(self.key(number, RECORD))) is None:
            raise InputError(f"Model {self.registry.name!r} in {self._store.home} has no refresh {number}.")
        return decode(document, Refresh, FORMAT, f"Refresh {number} of {self.registry.name}")

    def ranker(self, manifest: Manifest, number: int = 0) -> RankerFiles:
        """A version as a refresh left it, or for the number 0 as it was registered."""
        registry, version = self.registry, manifest.version
        if not number:
            return RankerFiles(
                registry.schema(manifest), registry.file(manifest, MODEL), manifest.known_answers
            )
        versions = self.read(number).versions
        if version not in versions:
            raise InputError(f"Refresh {number} is of {', '.join(versions)}, and not of {version}.")
        if not self._store.sizes(self.key(number, version)):
            raise InputError(
                f"The weights of refresh {number} are no longer kept. {self.key(number, RECORD)} has "
                "their checksums."
            )
        schema, model = (
            registry.verified(
                self.key(number, version, name),
                versions[version].files[name],
                f"{name} of refresh {number} of {registry.name} {version}",
            )
            for name in (SCHEMA, MODEL)
        )
        return RankerFiles(Schema.from_json(schema.read_bytes()), model, versions[version].known_answers)

    def register(self, learnt: Learnt, folder: Path, answers: Mapping[str, KnownAnswers]) -> Refresh:
        """Store each version's subfolder as the next refresh. The record, written last, makes it exist."""
        number = self._store.claim(self.key, max(self.numbers(), default=0) + 1)
        versions = {}
        for version, known in answers.items():
            files = {name: describe_file(folder / version / name) for name in (SCHEMA, MODEL)}
            versions[version] = RefreshedVersion(files=files, known_answers=known)
            for name in files:
                self._store.put(self.key(number, version, name), folder / version / name)
        refresh = Refresh(**dict(learnt), number=number, created=self.registry.clock(), versions=versions)
        self._store.put(self.key(number, RECORD), refresh.model_dump_json().encode())
        return refresh
