"""Cells with several values: lists of ids however they are spelled, and vectors."""

import msgspec
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import as_lists, conform_series
from secateur_core.features.schema import Column
from secateur_core.logs.names import words
from secateur_core.logs.numbers import filled
from secateur_core.settings.data import DataSettings

LONGEST_VECTOR = 4096

_SEPARATORS = "|^;, "
_LIST_WORDS = {
    "history",
    "hist",
    "seq",
    "sequence",
    "list",
    "ids",
    "tags",
    "genres",
    "keywords",
    "categories",
}
_PADDINGS = ("0", "-1", "<pad>", "[PAD]", "PAD", "pad", "<PAD>")
_BRACKETED = r"^\s*(\[.*\]|\{.*\}|\(.*\))\s*$"
_RECORD = r"""^\s*(\[\s*)?\{\s*["'][^"']*["']\s*:"""
_CELLS, _FEWEST_CELLS, _BYTES = 5_000, 100, 1 << 20


def holds_records(series: pl.Series) -> bool:
    if series.dtype == pl.String:
        return bool(_mean(series.drop_nulls().head(_CELLS).str.contains(_RECORD)) > 0.5)
    return series.dtype == pl.Struct or getattr(series.dtype, "inner", None) in (pl.Struct, pl.List, pl.Array)


def sequence_column(series: pl.Series, settings: DataSettings, *, known: bool = False) -> Column | None:
    """A list or a vector, if that is what the cells hold. A `known` list is never None, nor a vector."""
    column: Column | None = Column(series.name, "list", settings.list_separator, newest=settings.list_newest)
    assert column
    cells = series.drop_nulls()
    most = max(min(_CELLS, _BYTES * len(cells) // int(cells.estimated_size() + 1)), _FEWEST_CELLS)
    cells = cells.gather_every(1 + len(cells) // most)
    if series.dtype == pl.String:
        column = _spelled(series, filled(cells), column, known)
    elif not (series.dtype.is_nested() or known):
        return None
    if column is None:
        return None
    ids = conform_series(cells, column).replace("", None).drop_nulls().str.split(column.separator)
    padding = _padding(ids)
    if not (known or padding) and _are_vectors(ids):
        return vector_column(series)
    return msgspec.structs.replace(column, padding=padding)


def vector_column(series: pl.Series) -> Column:
    lengths = as_lists(series.drop_nulls().head(_CELLS)).list.len()
    width = lengths.filter(lengths > 1).mode().max() or 1
    assert isinstance(width, int)
    if width > LONGEST_VECTOR:
        raise InputError(
            f"The vectors in {series.name!r} have {width:,} values. The limit is {LONGEST_VECTOR:,}."
        )
    return Column(series.name, "vector", width=width)


def _mean(flags: pl.Series) -> float:
    return float(flags.mean() or 0)  # type: ignore[arg-type]


def _spelled(series: pl.Series, cells: pl.Series, usual: Column, known: bool) -> Column | None:
    bracketed = _mean(cells.str.contains("(?s)" + _BRACKETED)) > 0.9
    for separator in dict.fromkeys(usual.separator + _SEPARATORS):
        if _mean(series.str.contains(separator, literal=True).fill_null(False)) < 0.01:
            continue
        plain = msgspec.structs.replace(usual, separator=separator)
        loose = msgspec.structs.replace(plain, loose=True)
        ids = conform_series(cells.unique(), loose).str.split(separator)
        if known or bracketed or separator == usual.separator or _are_lists(ids, separator):
            return (
                loose if _mean(conform_series(cells, plain) != conform_series(cells, loose)) > 0.2 else plain
            )
    if bracketed:
        return msgspec.structs.replace(usual, separator=",", loose=True)
    return usual if known else None


def _are_lists(ids: pl.Series, separator: str) -> bool:
    """And not names, addresses or numbers, which have commas and spaces too. `ids` has distinct cells."""
    lengths, every = ids.list.len(), ids.explode(empty_as_null=False)
    numeric = every.cast(pl.Float64, strict=False).null_count() == 0
    if numeric and separator in ", " and _are_single_numbers(ids):
        return False
    if words(ids.name) & _LIST_WORDS or (numeric and _are_vectors(ids)):
        return True
    # Two values in every cell are a key of two parts, or a first name and a last.
    if _mean(lengths == 2) > 0.9:
        return False
    recurs = len(every) >= 3 * every.n_unique()
    coded = _mean(every.str.contains(r"^[\w.:-]*[0-9][\w.:-]*$")) > 0.9
    if separator == " ":
        return coded or (recurs and _mean(lengths > 3) > 0.3)
    return coded or recurs or separator == "^"


def _are_single_numbers(ids: pl.Series) -> bool:
    """Such as 9,5 and 1,234,567. What comes first in a number is unlike what follows, and in a list alike."""
    several = ids.filter(ids.list.len() > 1)
    later = several.list.slice(1).explode(empty_as_null=False)
    if _mean(several.list.len() == 2) == 1:
        return not (several.list.first().str.contains(r"\.[0-9]{1,2}$|\.[0-9]{4}").any())
    groups = later.str.contains(r"^[0-9]{3}(\.[0-9]+)?$").all()
    return groups and _mean(several.list.first().str.len_bytes() == 3) < 0.95


def _padding(ids: pl.Series) -> str:
    """A filler makes all lists equally long, and stands at one end of them alone."""
    if ids.list.len().n_unique() != 1 or ids.list.len()[0] < 3:
        return ""
    for filler in _PADDINGS:
        marks = ids.list.eval((pl.element() == filler).cast(pl.Int8))
        at_an_end = any((marks == marks.list.sort(descending=order)).all() for order in (False, True))
        if at_an_end and _mean(marks.list.sum() > 0) >= 0.05 and marks.list.sum().n_unique() > 2:
            return filler
    return ""


def _are_vectors(ids: pl.Series) -> bool:
    """Numbers that are no ids, as many in nearly every row."""
    lengths, every = ids.list.len(), ids.head(500).explode(empty_as_null=False)
    numbers = filled(every).cast(pl.Float64, strict=False).drop_nans()
    if numbers.is_empty() or numbers.has_nulls() or (width := lengths.mode()[0]) < 2:
        return False
    if _mean(numbers != numbers.floor()) > 0.05:
        return _mean(lengths == width) > 0.5 or bool(numbers.n_unique() > 100)
    is_even = _mean(lengths == width) == 1
    return is_even and (_mean(numbers < -1) > 0.1 or _mean(numbers == 0) > 0.3 or numbers.n_unique() <= 2)
