"""The home as keys and bytes, on a disk or in an S3-compatible store."""

import hashlib
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from secateur_core.errors import InputError, StoreError
from secateur_core.home.s3 import Bucket, connect
from secateur_core.processes import this_host

if TYPE_CHECKING:
    from obstore import ObjectMeta

CLAIM = "claim"

_CREATE_ATTEMPTS = 3
_LISTED_AT_ONCE = 1_000
_S3_LISTING_SECONDS = 30.0
_KEEP_SECONDS, _WRITE_SECONDS = 86_400, 600


class Store:
    """A write appears whole or not at all, and is durable once it returns. Opening creates nothing."""

    scratch: Path
    """A folder on this machine for what is not shared: open journal segments, locks, work in progress."""

    def __init__(self, home: str | Path) -> None:
        self._bucket = None
        if str(home).startswith("s3://"):
            self.home = str(home).rstrip("/")
            self._bucket = Bucket.from_environment(self.home)
            state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
            self.scratch = Path(state, "secateur", _digest(f"{self._bucket.endpoint} {self.home}"))
        elif "://" in str(home):
            raise InputError(f"A home is a folder or s3://bucket/prefix, and {home} is neither.")
        else:
            self.home = str(Path(home).expanduser().resolve())
            self.scratch = Path(self.home) / "local"
        self.listing_seconds = _S3_LISTING_SECONDS if self._bucket else 0.0
        """How long to leave between routine listings. S3 charges as much for one as for twelve reads."""

    def _backend(self, size: int = 0) -> LocalStore | S3Store:
        if self._bucket:
            return connect(self._bucket, size)
        if not Path(self.home).exists():
            raise FileNotFoundError(self.home)
        return LocalStore(self.home, automatic_cleanup=True)

    @contextmanager
    def _doing(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise StoreError(f"Cannot {action} {key} in {self.home}: {str(error).splitlines()[0]}") from error

    def get(self, key: str) -> bytes | None:
        with self._doing("read", key):
            try:
                return bytes(self._backend().get(key).bytes())
            except FileNotFoundError:
                return None

    def get_part(self, key: str, start: int, end: int | None = None) -> bytes | None:
        """The bytes from `start` up to `end`, or as many of them as there are."""
        with self._doing("read", key):
            try:
                if not self._bucket:
                    with Path(self.home, key).open("rb") as file:
                        file.seek(start)
                        return file.read(-1 if end is None else end - start)
                wanted: Any = {"offset": start} if end is None else (start, end)
                return bytes(self._backend().get(key, options={"range": wanted}).bytes())
            except FileNotFoundError:
                return None
            except BaseError as error:
                if "InvalidRange" in str(error):
                    return b""
                raise

    def put(self, key: str, data: bytes | Path) -> None:
        with self._doing("write", key):
            if not self._bucket:
                self._write(Path(self.home, key), data, replace=True)
            else:
                size = data.stat().st_size if isinstance(data, Path) else len(data)
                self._backend(size).put(key, data, max_concurrency=4)

    def move_in(self, key: str, path: Path) -> None:
        """`put` a file from below `scratch`, and remove it. On a disk this needs no copy and no space."""
        if self._bucket:
            self.put(key, path)
            path.unlink()
            return
        with self._doing("write", key):
            self._publish(path, Path(self.home, key), replace=True)

    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is absent. Of racing writers whose data differ, exactly one gets True."""
        with self._doing("write", key):
            if not self._bucket:
                return self._write(Path(self.home, key), data, replace=False)
            for attempts_left in reversed(range(_CREATE_ATTEMPTS)):
                try:
                    self._backend(len(data)).put(key, data, mode="create")
                    break
                except BaseError:
                    # An attempt whose answer was lost can have succeeded. The content says whose the key is.
                    if (found := self.get(key)) is not None:
                        return found == data
                    if not attempts_left:
                        raise
        return True

    def claim(self, folder: Callable[[int], str], number: int) -> int:
        """Take the first numbered folder from `number` on that nobody has, for good."""
        while not self.create(f"{folder(number)}/{CLAIM}", secrets.token_hex(8).encode()):
            number += 1
        return number

    def delete(self, key: str) -> None:
        with self._doing("delete", key), suppress(FileNotFoundError):
            self._backend().delete(key)

    def _list(self, prefix: str, after: str | None = None) -> list["ObjectMeta"]:
        with self._doing("list", prefix):
            try:
                found = self._backend().list(prefix, offset=after).collect()
            except FileNotFoundError:
                return []
        return sorted(found, key=lambda entry: entry["path"])

    def sizes(self, prefix: str, after: str | None = None) -> dict[str, int]:
        """The keys below a folder, in order, with their sizes. `after` skips those up to that key."""
        return {entry["path"]: entry["size"] for entry in self._list(prefix, after)}

    def scan(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The same in any order, and a few at a time."""
        with self._doing("list", prefix), suppress(FileNotFoundError):
            for entries in self._backend().list(prefix, chunk_size=_LISTED_AT_ONCE):
                yield from ((entry["path"], entry["size"]) for entry in entries)

    def tags(self, prefix: str) -> dict[str, str | None]:
        """The keys below a folder, each with a text that changes when the key is written."""
        return {entry["path"]: entry["e_tag"] for entry in self._list(prefix)}

    def written_at(self, prefix: str) -> dict[str, float]:
        """The keys below a folder, with the Unix time at which each was written."""
        return {entry["path"]: entry["last_modified"].timestamp() for entry in self._list(prefix)}

    def folders(self, prefix: str) -> list[str]:
        """The names of the folders directly below a folder."""
        with self._doing("list", prefix):
            try:
                found = self._backend().list_with_delimiter(prefix)["common_prefixes"]
            except FileNotFoundError:
                return []
        return sorted(folder.rsplit("/", 1)[-1] for folder in found)

    def path(self, key: str) -> Path:
        """A local file with the content of a key that never changes. Read it; do not write it."""
        with self._doing("read", key), suppress(FileNotFoundError):
            path = self._download(key) if self._bucket else Path(self.home, key)
            if path.is_file():
                return path
        raise StoreError(f"{key} is missing from {self.home}")

    def copy_out(self, key: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.path(key), target)

    def _download(self, key: str) -> Path:
        # The tag is part of the name, in case the bucket was emptied and the key written anew.
        about = self._backend().head(key)
        path = self.scratch / "cache" / (_digest(f"{key} {about['e_tag']}") + Path(key).suffix)
        if path.is_file() and path.stat().st_size == about["size"]:
            path.touch()
            return path
        self.sweep()
        with self._incoming() as partial:
            with partial.open("wb") as file:
                file.writelines(self._backend(about["size"]).get(key))
            self._publish(partial, path, replace=True)
        return path

    def sweep(self, older_than: float = _KEEP_SECONDS) -> None:
        """Remove downloads that have been unused for so long, and what killed writers left half written."""
        for pattern, age in (("cache/*", older_than), ("incoming/*", max(older_than, _WRITE_SECONDS))):
            for path in self.scratch.glob(pattern):
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < time.time() - age or _is_orphan(path):
                        path.unlink()

    def write_local(self, target: Path, data: bytes) -> None:
        """Write a file below `scratch` as a key is written: whole, durable and private."""
        self._write(target, data, replace=True)

    def _write(self, target: Path, data: bytes | Path, *, replace: bool) -> bool:
        # obstore's own local writes are not flushed, and a power cut could leave an empty revision.
        with self._incoming() as partial:
            if isinstance(data, Path):
                shutil.copyfile(data, partial)
            else:
                partial.write_bytes(data)
            return self._publish(partial, target, replace=replace)

    @contextmanager
    def _incoming(self) -> Iterator[Path]:
        partial = self.scratch / "incoming" / f"{secrets.token_hex(8)}.{_digest(this_host())}.{os.getpid()}"
        self.make_folder(partial.parent)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)

    @cached_property
    def _folder_mode(self) -> int:
        """The home's files are their owner's alone, unless its group has been let write to the home."""
        with suppress(FileNotFoundError):
            if not self._bucket and (mode := Path(self.home).stat().st_mode) & stat.S_IWGRP:
                return 0o770 | mode & stat.S_ISGID
        return 0o700

    @property
    def file_mode(self) -> int:
        return self._folder_mode & 0o666

    def make_folder(self, folder: Path) -> Path:
        """One in the home or below `scratch`, with any that lead to it."""
        root = self.scratch if self._bucket else Path(self.home)
        if not folder.is_dir():
            if folder == root:
                folder.parent.mkdir(parents=True, exist_ok=True)
            else:
                self.make_folder(folder.parent)
            with suppress(FileExistsError):
                folder.mkdir(self._folder_mode)
                folder.chmod(self._folder_mode)
        return folder

    def _publish(self, partial: Path, target: Path, *, replace: bool) -> bool:
        with suppress(PermissionError):  # A segment that another of the group's members left.
            partial.chmod(self.file_mode)
        _flush(partial)
        while True:
            # Deleting a folder's last key removes the folder, which can happen between these steps.
            try:
                self.make_folder(target.parent)
                (os.replace if replace else os.link)(partial, target)
                break
            except FileExistsError:
                return False
            except FileNotFoundError:
                if not partial.exists():
                    raise
        with suppress(FileNotFoundError):
            _flush(target.parent)
        return True


def _is_orphan(partial: Path) -> bool:
    *_, host, pid = ["", *partial.name.split(".")]
    return host == _digest(this_host()) and not psutil.pid_exists(int(pid))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
