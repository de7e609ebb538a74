"""The home as keys and bytes, on a disk or in an S3-compatible store."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, S3Store

from secateur_core.errors import InputError, StoreError
from secateur_core.home.s3 import Bucket, Manner, connect

if TYPE_CHECKING:
    from obstore import ObjectMeta

_BULK_BYTES = 1 << 20
_KEEP_SECONDS = 86_400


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

    def _backend(self, manner: Manner = "quick") -> LocalStore | S3Store:
        if self._bucket:
            return connect(self._bucket, manner)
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

    def put(self, key: str, data: bytes | Path) -> None:
        with self._doing("write", key):
            if not self._bucket:
                self._write(Path(self.home, key), data, replace=True)
            else:
                size = data.stat().st_size if isinstance(data, Path) else len(data)
                self._backend("bulk" if size > _BULK_BYTES else "quick").put(key, data, max_concurrency=4)

    def move_in(self, key: str, path: Path) -> None:
        """`put` a file from below `scratch`, and remove it. On a disk this needs no copy and no space."""
        if self._bucket:
            self.put(key, path)
            path.unlink()
            return
        with self._doing("write", key):
            _publish(path, Path(self.home, key), replace=True)

    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is absent. Of several racing writers, exactly one gets True."""
        with self._doing("write", key):
            if not self._bucket:
                return self._write(Path(self.home, key), data, replace=False)
            try:
                self._backend("once").put(key, data, mode="create")
            except AlreadyExistsError:
                return False
        return True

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
                file.writelines(self._backend("bulk").get(key))
            _publish(partial, path, replace=True)
        return path

    def sweep(self) -> None:
        """Remove downloads unused for a day, and what killed writers left half written."""
        for path in (*self.scratch.glob("cache/*"), *self.scratch.glob("incoming/*")):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _KEEP_SECONDS:
                    path.unlink()

    def _write(self, target: Path, data: bytes | Path, *, replace: bool) -> bool:
        # obstore's own local writes are not flushed, and a power cut could leave an empty revision.
        with self._incoming() as partial:
            if isinstance(data, Path):
                shutil.copyfile(data, partial)
            else:
                partial.write_bytes(data)
            return _publish(partial, target, replace=replace)

    @contextmanager
    def _incoming(self) -> Iterator[Path]:
        partial = self.scratch / "incoming" / secrets.token_hex(8)
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)


def _publish(partial: Path, target: Path, *, replace: bool) -> bool:
    _flush(partial)
    while True:
        # Deleting a folder's last key removes the folder, which can happen between these steps.
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            (os.replace if replace else os.link)(partial, target)
            break
        except FileExistsError:
            if target.exists():
                return False
            raise
        except FileNotFoundError:
            if not partial.exists():
                raise
    with suppress(FileNotFoundError):
        _flush(target.parent)
    return True


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
