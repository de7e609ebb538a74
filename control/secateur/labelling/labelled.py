"""The labelled Parquet files: one for each stretch of request time, with a row for each impression."""

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from secateur_core.errors import DamagedFile, StoreError
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import GROUP

FORMAT = 1
_FORMAT_KEY = "secateur.format"

REQUEST, ROW, UNIT_HASH, REVISION, ASSIGNED, ANSWERED, LATENCY = (
    "__request__",
    "__row__",
    "__unit_hash__",
    "__revision__",
    "__assigned__",
    "__answered__",
    "__latency__",
)
"""Beside these, a file has the raw features, the columns of `splits` but the group, and scores by version."""


def with_role_columns(rows: pl.LazyFrame, wanted: pl.Schema) -> pl.LazyFrame:
    """The group of a row that was served is its request. What is not known is null."""
    names = rows.collect_schema()
    return rows.with_columns(
        (pl.col(REQUEST) if name == GROUP and REQUEST in names else pl.lit(None, dtype)).alias(name)
        for name, dtype in wanted.items()
        if name not in names
    )


def score_column(version: str) -> str:
    return f"__score_{version}__"


def unrefreshed(version: str) -> str:
    """Like `up_to_date`, it names scores that stand beside a version's in a file and in the statistics."""
    return f"{version}_unrefreshed"


def up_to_date(version: str) -> str:
    return f"{version}_up_to_date"


def hash_units(units: pl.Series) -> pl.Series:
    """A hash that, unlike that of polars, is the same in every release."""
    distinct = units.unique()
    digests = (hashlib.blake2b(unit.encode(), digest_size=8).digest() for unit in distinct.to_list())
    hashes = pl.Series(np.frombuffer(b"".join(digests), ">u8").astype(np.uint64))
    return units.replace_strict(distinct, hashes, return_dtype=pl.UInt64).cast(pl.UInt64)


@dataclass(frozen=True)
class LabelledFile:
    key: str
    start: float
    end: float
    rows: int


def _folder(registry: Registry) -> str:
    return f"{registry.prefix}/labelled"


def _stamp(time: float) -> str:
    return f"{round(max(time, 0) * 1e6):017d}"


def write_rows(registry: Registry, key: str, rows: pl.DataFrame) -> None:
    buffer = io.BytesIO()
    rows.write_parquet(buffer, compression_level=1, metadata={_FORMAT_KEY: str(FORMAT)})
    registry.store.put(key, buffer.getvalue())


def read_rows(registry: Registry, key: str, columns: Iterable[str] | None = None) -> pl.DataFrame | None:
    """None for a file that retention has deleted."""
    data = registry.store.get(key)
    if data is None:
        return None
    try:
        if int(pl.read_parquet_metadata(io.BytesIO(data)).get(_FORMAT_KEY, FORMAT)) > FORMAT:
            raise StoreError(f"{key} was written by a newer release. Upgrade Secateur.")
        return pl.read_parquet(io.BytesIO(data), columns=None if columns is None else list(columns))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DamagedFile(f"{key} is damaged. Restore or delete it. {str(error).splitlines()[0]}") from None


def write_labelled(registry: Registry, start: float, end: float, rows: pl.DataFrame) -> None:
    write_rows(registry, f"{_folder(registry)}/{_stamp(start)}-{_stamp(end)}-{rows.height}.parquet", rows)


def list_labelled(registry: Registry, since: float = 0.0, until: float = float("inf")) -> list[LabelledFile]:
    """The files that start at `since` or later and before `until`, oldest first.

    One that starts at the checkpoint or later is not committed, and may yet be replaced.
    """
    files = []
    for key in registry.store.sizes(_folder(registry), after=f"{_folder(registry)}/{_stamp(since)}"):
        if key.endswith(".parquet"):
            start, end, rows = map(int, key.rpartition("/")[2].removesuffix(".parquet").split("-"))
            files.append(LabelledFile(key, start / 1e6, end / 1e6, rows))
    return [file for file in files if file.start < until]
