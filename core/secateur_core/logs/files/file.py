"""One file of a log, wherever it lies and however it is packed."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal
from urllib.parse import unquote

import polars as pl
import pyzstd
from obstore.exceptions import BaseError

from secateur_core.errors import InputError

Format = Literal["parquet", "arrow", "json lines", "text"]

_UNPACKERS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyzstd.open,
}
_MARKS: dict[bytes, Format] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b'{"': "json lines",
    b'{ "': "json lines",
}
_SUFFIXES: dict[str, Format] = {".parquet": "parquet", ".pq": "parquet", ".jsonl": "json lines"}
_SUFFIXES |= {".ndjson": "json lines", ".json": "json lines", ".arrow": "arrow", ".feather": "arrow"}
TABLE_SUFFIXES = {".csv", ".tsv", *_SUFFIXES} - {".json"}
_UNREAD = {
    "a workbook": ".xlsx .xlsm .xlsb .xls .ods .numbers",
    "an ORC file": ".orc",
    "an Avro file": ".avro",
    "a TFRecord file": ".tfrecord .tfrecords",
    "a pickle": ".pkl .pickle",
    "a NumPy file": ".npy .npz",
    "an HDF5 file": ".h5 .hdf5",
    "a database": ".db .sqlite .sqlite3 .duckdb",
    "a LIBSVM file": ".libsvm .libfm .svm .ffm",
    "an archive of a kind that has to be unpacked first": ".tar .tgz .7z .rar .lz4 .snappy .br",
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_FAULTS = (
    *(pl.exceptions.PolarsError, OSError, EOFError, BaseError),
    *(zlib.error, lzma.LZMAError, pyzstd.ZstdError, zipfile.BadZipFile, NotImplementedError),
)


@dataclass(frozen=True)
class LogFile:
    name: str
    size: int
    open_packed: Callable[[], BinaryIO]
    stored_at: Path | None = None
    """The file on this machine that it is, or that it is packed in."""

    def __str__(self) -> str:
        return self.name

    @property
    def packing(self) -> str:
        suffix = PurePosixPath(self.name.lower()).suffix
        return suffix if suffix in _UNPACKERS else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name.lower().removesuffix(self.packing)).suffix

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self.open_packed() as packed:
            yield _UNPACKERS[self.packing](packed) if self.packing else packed

    @cached_property
    def format(self) -> Format:
        for what, suffixes in _UNREAD.items():
            if self.suffix in suffixes.split():
                raise InputError(f"{self} is {what}. Secateur reads CSV, TSV, JSON Lines, Parquet and Arrow.")
        with self.open() as file:
            head = file.read(16).removeprefix(b"\xef\xbb\xbf")
        marked = (found for mark, found in _MARKS.items() if head.startswith(mark))
        return next(marked, _SUFFIXES.get(self.suffix, "text"))

    def scan(self) -> pl.LazyFrame:
        """A Parquet or an Arrow file."""
        scan = pl.scan_parquet if self.format == "parquet" else pl.scan_ipc
        if self.name == str(self.stored_at) and not self.packing:
            return scan(self.name, glob=False, hive_partitioning=False)
        with self.open() as file:
            return scan(file.read())

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """The columns that its `key=value` folders stand for. A year, a month and a day make a `date`."""
        pairs = (folder.partition("=") for folder in PurePosixPath(self.name).parent.parts)
        found = {unquote(key): unquote(value) for key, sign, value in pairs if key and sign}
        parts = [found.get(key, "") for key in ("year", "month", "day")]
        if all(map(str.isdigit, parts)) and "date" not in found:
            found["date"] = "-".join(found.pop(key).zfill(2) for key in ("year", "month", "day"))
        return {key: None if value == _HIVE_NULL else value for key, value in found.items()}


@contextmanager
def reading(file: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as CSV UTF-8, or as Parquet.") from None
    except _FAULTS as error:
        raise InputError(f"Cannot read {file}: {next(iter(str(error).splitlines()), '')}") from None
