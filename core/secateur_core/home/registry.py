"""The immutable versions of one named model."""

import hashlib
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from secateur_core.errors import DamagedFile, InputError, StoreError
from secateur_core.features.schema import Schema
from secateur_core.files import scratch_folder
from secateur_core.home.formats import decode
from secateur_core.home.manifest import (
    FORMAT,
    MANIFEST,
    MODEL,
    REPORT,
    SCHEMA,
    Description,
    Manifest,
    StoredFile,
)
from secateur_core.home.store import Store

if TYPE_CHECKING:
    from secateur_core.logs.splits import Splits

_VERSION = re.compile(r"v[1-9]\d*")


def model_names(store: Store) -> list[str]:
    return store.folders("models")


class Registry:
    def __init__(self, store: Store, name: str = "default", clock: Callable[[], float] = time.time) -> None:
        self.store = store
        self.name = name
        self.clock = clock
        self.prefix = f"models/{name}"
        """Everything stored about this model lies below this key."""

    @property
    def tombstone(self) -> str:
        """The key that tells workers that the model is gone on purpose."""
        return f"deleted/{self.name}"

    def key(self, version: str, file: str) -> str:
        return f"{self.prefix}/versions/{version}/{file}"

    def _numbers(self) -> list[int]:
        folders = self.store.folders(f"{self.prefix}/versions")
        return sorted(int(folder[1:]) for folder in folders if _VERSION.fullmatch(folder))

    def has_replaced(self, known: Manifest) -> bool:
        """Whether the model that had this version has been removed, and another has taken its name."""
        with suppress(DamagedFile):
            if found := self.find(known.version):
                return (found.created, found.files[MODEL]) != (known.created, known.files[MODEL])
        # Numbers rise with time within one model.
        first = next(iter(self.manifests()), None)
        return bool(
            first and first.created > known.created and int(first.version[1:]) < int(known.version[1:])
        )

    def find(self, version: str) -> Manifest | None:
        document = self.store.get(self.key(version, MANIFEST))
        if document is None:
            return None
        return decode(document, Manifest, FORMAT, f"The manifest of {self.name} {version}")

    def survey(self) -> tuple[list[Manifest], list[str]]:
        """The readable versions, oldest first, and what is wrong with each of the others."""
        manifests, problems = [], []
        for number in self._numbers():
            try:
                # A folder without a manifest is a registration that is under way or was killed.
                if manifest := self.find(f"v{number}"):
                    manifests.append(manifest)
            except StoreError as error:
                problems.append(str(error))
        return manifests, problems

    def manifests(self) -> list[Manifest]:
        return self.survey()[0]

    def manifest(self, version: str) -> Manifest:
        manifest = self.find(version.lower()) if _VERSION.fullmatch(version.lower()) else None
        if manifest is None:
            known = ", ".join(manifest.version for manifest in self.manifests()) or "none"
            raise InputError(
                f"Model {self.name!r} in {self.store.home} has no version {version!r}. Its versions: {known}."
            )
        return manifest

    def parent(self, version: str) -> Manifest:
        """A version that has to be a dense one."""
        manifest = self.manifest(version)
        if manifest.parent:
            raise InputError(
                f"{manifest.version} is compressed already. Its dense parent is {manifest.parent}."
            )
        return manifest

    def servable(self, version: str) -> Manifest:
        """A version that is to answer for itself, which a stand-in would only pretend to do."""
        manifest = self.manifest(version)
        if manifest.has_stand_in and manifest.parent is None:
            raise InputError(
                f"{manifest.version} is the {manifest.origin} {manifest.source!r}, which Secateur cannot run "
                "by itself. Use one of its children, or bring the model in with --parent-onnx."
            )
        return manifest

    def newest_parent(self) -> Manifest:
        parents = [manifest for manifest in self.manifests() if manifest.parent is None]
        if not parents:
            raise InputError(
                f"Model {self.name!r} in {self.store.home} has no dense version. Give a log and --label."
            )
        return parents[-1]

    def file(self, manifest: Manifest, name: str) -> Path:
        """A version's file on this machine, after a check against its checksum."""
        if name not in manifest.files:
            raise InputError(f"{self.name} {manifest.version} has no {name}.")
        what = f"{name} of {self.name} {manifest.version}"
        return self.verified(self.key(manifest.version, name), manifest.files[name], what)

    def verified(self, key: str, expected: StoredFile, what: str) -> Path:
        path = self.store.path(key)
        if not expected.matches(describe_file(path)):
            raise DamagedFile(f"{what} is damaged: its checksum differs.")
        return path

    def copy_files(self, manifest: Manifest, names: Iterable[str], folder: Path) -> None:
        """Those of the named files that the version has."""
        for name in manifest.files.keys() & set(names):
            shutil.copyfile(self.file(manifest, name), folder / name)

    def schema(self, manifest: Manifest) -> Schema:
        return Schema.from_json(self.file(manifest, SCHEMA).read_bytes())

    def splits(self, manifest: Manifest) -> "Splits":
        """The labelled rows stored with a version's dense parent."""
        import polars as pl

        from secateur_core.logs.splits import SPLIT_NAMES, Splits

        parent = self.manifest(manifest.dense_version)
        if parent.roles is None:
            raise InputError(f"{self.name} {parent.version} was not trained from a log, and stores no rows.")
        frames = (pl.scan_parquet(self.file(parent, f"{name}.parquet"), glob=False) for name in SPLIT_NAMES)
        return Splits(self.schema(parent).columns, parent.roles, *frames)

    def register(self, description: Description, folder: Path) -> Manifest:
        """Store every file below `folder` as the next version. The manifest, written last, makes it exist."""
        from secateur_core.home.known_answers import record_answers

        answers = record_answers(folder)
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        number = self.store.claim(f"{self.prefix}/versions/v{{}}".format, max(self._numbers(), default=0) + 1)
        manifest = Manifest(
            **{name: getattr(description, name) for name in Description.model_fields},
            version=f"v{number}",
            created=self.clock(),
            files={name: describe_file(path) for name, path in sorted(paths.items())},
            known_answers=answers,
        )
        for name, path in paths.items():
            self.store.put(self.key(manifest.version, name), path)
        self.store.put(self.key(manifest.version, MANIFEST), manifest.model_dump_json(indent=1).encode())
        return manifest

    def register_point(self, manifest: Manifest, index: int) -> Manifest:
        """Make another point of a version's frontier a version of its own."""
        if not 0 <= index < len(manifest.frontier):
            raise InputError(f"{manifest.version} has {len(manifest.frontier)} points, and no point {index}.")
        point, prefix = manifest.frontier[index], f"points/{index}/"
        with scratch_folder() as scratch:
            for name in manifest.files:
                if name == REPORT or name.startswith("points/"):
                    self.file(manifest, name)
                    for target in {name, name.removeprefix(prefix)}:
                        self.store.copy_out(self.key(manifest.version, name), scratch / target)
            changes = {
                "rate": point.rate,
                "figures": point.figures,
                "gate": point.gate,
                "test": point.gate.candidate if point.gate else {},
                "notes": (f"Point {index} of the frontier of {manifest.version}.",),
            }
            return self.register(manifest.model_copy(update=changes), scratch)


def describe_file(path: Path) -> StoredFile:
    with path.open("rb") as file:
        return StoredFile(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=path.stat().st_size)
