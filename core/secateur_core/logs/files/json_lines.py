"""JSON Lines: an object for each row. A value other than an array is read as text, as in CSV."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec
import polars as pl

from secateur_core.errors import InputError
from secateur_core.logs.files.file import LogFile
from secateur_core.logs.files.text import BLOCK_BYTES

_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


def _blocks(file: LogFile) -> Iterator[bytes]:
    with file.open() as stream:
        while block := stream.read(BLOCK_BYTES):
            yield (block + stream.readline()).removeprefix(b"\xef\xbb\xbf")


@lru_cache(maxsize=4096)
def json_names(file: LogFile) -> list[str]:
    """Every key of any row. This is also where a malformed line is found."""
    names: dict[str, object] = {}
    number = 0
    for block in _blocks(file):
        for number, line in enumerate(block.removesuffix(b"\n").split(b"\n"), number + 1):  # noqa: B020
            try:
                names.update(_decoder.decode(line) if line.strip() else {})
            except (msgspec.DecodeError, RecursionError) as error:
                raise InputError(
                    f"{file}, line {number}: {error}. JSON Lines has one object on each line, and null "
                    "where Python may write NaN."
                ) from None
    if not names:
        raise InputError(f"{file} is empty.")
    return list(names)


def json_batches(file: LogFile, names: Sequence[str]) -> Iterator[pl.DataFrame]:
    for block in _blocks(file):
        if block.strip():
            cells = pl.read_ndjson(block, schema=dict.fromkeys(names, pl.String))
            yield pl.DataFrame(list(map(_with_arrays, cells.iter_columns())))


def _with_arrays(cells: pl.Series) -> pl.Series:
    if cells.count() and cells.str.starts_with("[").all():
        with suppress(pl.exceptions.PolarsError):
            return cells.str.json_decode(infer_schema_length=None)
    return cells
