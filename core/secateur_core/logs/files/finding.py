"""The files that a path, a folder, a glob or an s3:// address stands for."""

import glob
import io
import re
import zipfile
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from secateur_core.errors import InputError
from secateur_core.logs.files.file import TABLE_SUFFIXES, LogFile, reading

# Beside real tables, these are licences, notes and downloads. Spark's parts have no suffix at all.
_LESSER_SUFFIXES = {".txt", ".json", ".log", ".zip", ""}
_TRANSACTION_LOGS = ("_delta_log/", ".hoodie/", ".metadata.json")


def find_files(data: str | Path) -> tuple[list[LogFile], list[str]]:
    """The files in the order of their names, and the names of those that are passed over."""
    with reading(data):
        files, folder = _in_bucket(str(data)) if str(data).startswith("s3://") else _on_disk(Path(data))
        found, skipped = (files, []) if folder is None else _tables(files, folder)
        tables = []
        for file in found:
            members, others = _tables(_members(file), file.name) if file.suffix == ".zip" else ([file], [])
            tables += members
            skipped += others
    if not tables:
        missing = "matches no file" if glob.has_magic(str(data)) else "does not exist, or is not a plain file"
        raise InputError(f"{data} {missing}.")
    _refuse_twins(found)
    return [file for file in sorted(tables, key=_order) if file.size] or tables, skipped


def _order(file: LogFile) -> tuple[str, ...]:
    return PurePosixPath(file.name).parts


def _on_disk(given: Path) -> tuple[list[LogFile], str | None]:
    """The files, and the folder if it was one that was named."""
    path = given.expanduser()
    globbed = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
    matches = [path] if path.is_file() else path.rglob("*") if path.is_dir() else globbed
    files = [
        LogFile(str(file), file.stat().st_size, partial(_opened, file), file)
        for file in matches
        if file.is_file()
    ]
    return files, str(path) if path.is_dir() else None


def _opened(path: Path) -> BinaryIO:
    return path.open("rb")


def _in_bucket(url: str) -> tuple[list[LogFile], str | None]:
    import obstore

    from secateur_core.home.s3 import Bucket, connect

    name, _, pattern = url.removeprefix("s3://").partition("/")
    store, pattern = connect(Bucket.from_environment(f"s3://{name}")), pattern.strip("/")

    def opened(key: str) -> BinaryIO:
        return io.BufferedReader(_Object(obstore.open_reader(store, key, buffer_size=8 << 20)))

    def listed(objects: Any) -> list[LogFile]:
        return [LogFile(f"s3://{name}/{o['path']}", o["size"], partial(opened, o["path"])) for o in objects]

    if glob.has_magic(pattern):
        folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        matching = (each for each in store.list(folder).collect() if _fits(each["path"], pattern))
        return listed(matching), None
    if below := store.list(pattern).collect():
        return listed(below), f"s3://{name}/{pattern}"
    return listed([store.head(pattern)] if pattern else []), None


def _fits(key: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(key, pattern.replace("**/", "*"))
    return key.count("/") == pattern.count("/") and fnmatchcase(key, pattern)


class _Object(io.RawIOBase):
    """obstore's reader as one of Python's own files."""

    def __init__(self, reader: Any) -> None:
        self._reader, self.seek, self.tell = reader, reader.seek, reader.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._reader.read(len(buffer))
        buffer[: len(data)] = memoryview(data)
        return len(data)


def _members(archive: LogFile) -> list[LogFile]:
    def opened(member: zipfile.ZipInfo) -> Any:
        if member.flag_bits & 1:
            raise InputError(f"{archive} has a password. Unpack it first.")
        return zipfile.ZipFile(archive.stored_at or archive.open_packed()).open(member)

    with archive.open_packed() as packed, zipfile.ZipFile(packed) as contents:
        members = [member for member in contents.infolist() if not member.is_dir()]
    return [
        LogFile(f"{archive}/{each.filename}", each.file_size, partial(opened, each), archive.stored_at)
        for each in members
    ]


def _tables(files: list[LogFile], folder: str) -> tuple[list[LogFile], list[str]]:
    if any(mark in file.name for file in files for mark in _TRANSACTION_LOGS):
        raise InputError(
            f"{folder} is a Delta, Hudi or Iceberg table, whose files include rows that were deleted or "
            "replaced. Export it as plain Parquet."
        )
    shown = [
        file
        for file in files
        if not any(part[0] in "._" for part in PurePosixPath(file.name).relative_to(folder).parts)
    ]
    tables = [file for file in shown if _inner_suffix(file) in TABLE_SUFFIXES]
    tables = tables or [file for file in shown if file.suffix in _LESSER_SUFFIXES] or shown[: len(shown) == 1]
    if not tables:
        others = f", only such as {shown[0]}" if shown else ""
        raise InputError(f"{folder} holds no CSV, TSV, JSON Lines, Parquet or Arrow file{others}.")
    return tables, sorted({file.name for file in shown} - {file.name for file in tables})


def _inner_suffix(file: LogFile) -> str:
    return (
        PurePosixPath(file.name.lower().removesuffix(".zip")).suffix if file.suffix == ".zip" else file.suffix
    )


def _refuse_twins(files: list[LogFile]) -> None:
    """Each row would count twice, and be tested on after it was trained on."""
    seen: dict[str, LogFile] = {}
    for file in files:
        twin = seen.setdefault(re.sub(r"(?i)\.(gz|bz2|xz|zst|zip)$", "", file.name), file)
        if twin is not file:
            raise InputError(f"{twin} and {file} seem to be one file, packed and unpacked. Give only one.")
