"""The home as keys and bytes, on a disk or in an S3-compatible store."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore

from secateur_core.errors import StoreError


class Store:
    """A write appears whole or not at all. Opening and reading create nothing."""

    def __init__(self, home: str | Path) -> None:
        self.home = str(Path(home).expanduser().resolve())
        self.scratch = Path(self.home) / "local"
        """A folder on this machine for what is not shared: open journal segments, locks, work in progress."""

    def _backend(self, *, writing: bool = False) -> LocalStore:
        if not writing and not Path(self.home).exists():
            raise FileNotFoundError(self.home)
        return LocalStore(self.home, mkdir=writing, automatic_cleanup=True)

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
            self._backend(writing=True).put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is absent. Of several racing writers, exactly one gets True."""
        with self._doing("write", key):
            try:
                self._backend(writing=True).put(key, data, mode="create")
            except AlreadyExistsError:
                return False
        return True

    def delete(self, key: str) -> None:
        with self._doing("delete", key):
            try:
                self._backend().delete(key)
            except FileNotFoundError:
                return

    def sizes(self, prefix: str, after: str | None = None) -> dict[str, int]:
        """The keys below a folder, in order, with their sizes. `after` skips those up to that key."""
        with self._doing("list", prefix):
            try:
                found = self._backend().list(prefix, offset=after).collect()
            except FileNotFoundError:
                return {}
        return dict(sorted((entry["path"], entry["size"]) for entry in found))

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
        path = Path(self.home) / key
        if not path.is_file():
            raise StoreError(f"{key} is missing from {self.home}")
        return path

    def copy_out(self, key: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.path(key), target)
