"""A file, a folder, a glob or a DataFrame as one table, read in batches."""

import glob
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from secateur_core.errors import InputError
from secateur_core.logs.names import find_name
from secateur_core.logs.text import find_layout, open_bytes, text_batches

BATCH_ROWS = 250_000
_BATCH_CELLS = 10_000_000
_TABLES = {".csv", ".tsv", ".parquet", ".pq"}

Source = str | Path | pl.DataFrame


class Table:
    """Its files may differ in format and in the order, case and spacing of their column names."""

    def __init__(self, data: Source, expected: Collection[str]) -> None:
        self._expected = expected
        self._frame = data if isinstance(data, pl.DataFrame) else None
        if isinstance(data, pl.DataFrame):
            self.data, self.names = "The DataFrame", data.columns
            self.files = [Path(self.data)]
            return
        self.data = str(data)
        self.files = find_files(data)
        first = self.files[0]
        with _reading(first):
            if _is_parquet(first):
                self.names = _scan_parquet(first).collect_schema().names()
            else:
                self.names = list(find_layout(first, expected).names)

    def find(self, name: str) -> str:
        return find_name(name, self.names, self.data)

    def is_typed(self, path: Path) -> bool:
        """Whether one of the files stores its columns' types. Every cell of a text file is text."""
        return self._frame is not None or _is_parquet(path)

    def batches(self, wanted: Collection[str]) -> Iterator[tuple[Path, pl.DataFrame]]:
        """The wanted columns, under the names that they were asked for by."""
        for name in wanted:
            # Polars reads these as patterns wherever a column is named.
            if name == "*" or (name.startswith("^") and name.endswith("$")):
                raise InputError(
                    f"A column cannot be called {name!r}. Rename it, or leave it out with --drop."
                )
        for path in self.files:
            with _reading(path):
                for frame in self._read(path, wanted):
                    if frame.height:
                        yield path, frame

    def _read(self, path: Path, wanted: Collection[str]) -> Iterator[pl.DataFrame]:
        if self.is_typed(path):
            rows = _scan_parquet(path) if self._frame is None else self._frame.lazy()
            chosen = rows.select(_picks(wanted, rows.collect_schema().names(), path))
            step = min(BATCH_ROWS, _BATCH_CELLS // len(wanted))
            for start in range(0, rows.select(pl.len()).collect().item(), step):
                yield chosen.slice(start, step).collect()
        else:
            layout = find_layout(path, self._expected)
            picks = _picks(wanted, layout.names, path)
            for frame in text_batches(path, layout):
                yield frame.select(picks)


def _picks(wanted: Collection[str], names: Sequence[str], path: Path) -> list[pl.Expr]:
    return [pl.nth(names.index(find_name(name, names, path))).alias(name) for name in wanted]


def find_files(data: str | Path) -> list[Path]:
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [
            file
            for file in path.rglob("*")
            if file.is_file() and not any(part[0] in "._" for part in file.relative_to(path).parts)
        ]
        # A .txt beside real tables is a licence or a note, and Spark's parts have no suffix at all.
        files = [file for file in files if _suffix(file) in _TABLES] or [
            file for file in files if _suffix(file) in (".txt", "")
        ]
        problem = "holds no CSV, TSV or Parquet file"
    else:
        files = [file for file in map(Path, glob.glob(str(path), recursive=True)) if file.is_file()]  # noqa: PTH207
        problem = "matches no file" if glob.has_magic(str(path)) else "does not exist, or is not a plain file"
    if not files:
        raise InputError(f"{data} {problem}.")
    return [file for file in sorted(files) if file.stat().st_size] or files


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_parquet(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(4) == b"PAR1" or _suffix(path) in (".parquet", ".pq")


def _scan_parquet(path: Path) -> pl.LazyFrame:
    if path.suffix.lower() == ".gz":
        with open_bytes(path) as file:
            return pl.scan_parquet(file.read())
    return pl.scan_parquet(path, glob=False)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as Parquet.") from None
    except (pl.exceptions.PolarsError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {str(error).splitlines()[0]}") from None
