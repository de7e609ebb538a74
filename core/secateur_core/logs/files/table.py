"""A file, a folder, a glob or a DataFrame as one table, read in batches."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from secateur_core.errors import InputError
from secateur_core.logs.files.file import LogFile, reading
from secateur_core.logs.files.finding import find_files
from secateur_core.logs.files.json_lines import json_batches, json_names
from secateur_core.logs.files.text import find_layout, text_batches
from secateur_core.logs.names import find_name, folded

BATCH_ROWS = 250_000
_BATCH_CELLS = 10_000_000

Source = str | Path | pl.DataFrame


class Part(NamedTuple):
    where: str
    rows: pl.DataFrame
    is_typed: bool
    """Whether its file stores the columns' types. Every cell of any other is text."""


class Table:
    """Its files may differ in format and in the order, case and spacing of their column names."""

    def __init__(self, data: Source, expected: Collection[str]) -> None:
        self._expected, self._sources = expected, list[LogFile | pl.DataFrame]()
        if isinstance(data, pl.DataFrame):
            self.data, self.names, self.skipped = "The DataFrame", data.columns, list[str]()
            self._sources.append(data)
            return
        files, self.skipped = find_files(data)
        self.data, self._sources = str(data), [*files]
        # JSON leaves out what is missing, so any of its files may be the first with a column.
        with reading(data):
            telling = [file for file in files if file is files[0] or files[0].format == "json lines"]
        names = {folded(name): name for file in reversed(telling[1:]) for name in self._names(file)}
        first = self._names(files[0])
        self.names = [*first, *(name for key, name in names.items() if key not in map(folded, first))]

    def _names(self, file: LogFile) -> list[str]:
        with reading(file):
            if file.format == "text":
                own = list(find_layout(file, self._expected).names)
            else:
                own = (
                    json_names(file) if file.format == "json lines" else file.scan().collect_schema().names()
                )
        return [*own, *_partitions(file, own)]

    def find(self, name: str) -> str:
        return find_name(name, self.names, self.data)

    def batches(self, wanted: Collection[str]) -> Iterator[Part]:
        """The wanted columns, under the names that they were asked for by."""
        for name in wanted:
            # Polars reads these as patterns wherever a column is named.
            if name == "*" or (name.startswith("^") and name.endswith("$")):
                raise InputError(
                    f"A column cannot be called {name!r}. Rename it, or leave it out with --drop."
                )
        for source in self._sources:
            where = self.data if isinstance(source, pl.DataFrame) else source.name
            with reading(where):
                is_typed = isinstance(source, pl.DataFrame) or source.format in ("parquet", "arrow")
                for rows in self._read(source, wanted):
                    if rows.height:
                        yield Part(where, rows, is_typed)

    def _read(self, source: LogFile | pl.DataFrame, wanted: Collection[str]) -> Iterator[pl.DataFrame]:
        if isinstance(source, pl.DataFrame):
            yield from _sliced(source.lazy().select(_picks(wanted, source.columns, self.data)))
        elif source.format == "text":
            layout = find_layout(source, self._expected)
            for rows in text_batches(source, layout):
                yield _picked(rows.lazy(), wanted, source).collect()
        elif source.format == "json lines":
            own = json_names(source)
            present = {*map(folded, own), *map(folded, source.partitions)}
            for rows in json_batches(source, [*own, *(n for n in self.names if folded(n) not in present)]):
                yield _picked(rows.lazy(), wanted, source).collect()
        else:
            yield from _sliced(_picked(source.scan(), wanted, source))


def _partitions(file: LogFile, own: Sequence[str]) -> dict[str, str | None]:
    taken = set(map(folded, own))
    return {name: value for name, value in file.partitions.items() if folded(name) not in taken}


def _picked(rows: pl.LazyFrame, wanted: Collection[str], file: LogFile) -> pl.LazyFrame:
    partitions = _partitions(file, rows.collect_schema().names())
    rows = rows.with_columns(pl.lit(value, pl.String).alias(name) for name, value in partitions.items())
    return rows.select(_picks(wanted, rows.collect_schema().names(), file))


def _picks(wanted: Collection[str], names: Sequence[str], where: object) -> list[pl.Expr]:
    return [pl.nth(names.index(find_name(name, names, where))).alias(name) for name in wanted]


def _sliced(rows: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    head = rows.head(1).collect()
    cells = sum(len(cell) if isinstance(cell, list) else 1 for row in head.rows() for cell in row)
    step = min(BATCH_ROWS, 1 + _BATCH_CELLS // max(cells, 1))
    for start in range(0, rows.select(pl.len()).collect().item(), step):
        yield rows.slice(start, step).collect()
