"""Numbers as a locale writes them: 9,5 and 1.234,5 and 1,234.5."""

import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.values import NO_NUMBER


def _pattern(decimal: str, group: str) -> str:
    gap = f"[{group} '\u00a0\u202f]"
    return rf"^\s*[-+]?([0-9]+|[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+)([{decimal}][0-9]+)?([eE][-+]?[0-9]+)?\s*$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def filled(series: pl.Series) -> pl.Series:
    """The text cells that do not spell a missing number."""
    return series.filter(~series.str.strip_chars().str.to_lowercase().is_in(list(NO_NUMBER)))


class NumberReader:
    """Rewrites localised numbers plainly. A file has one decimal mark, which any of its columns can prove."""

    def __init__(self, decimal: str | None) -> None:
        self.decimal = decimal

    def plain(self, frame: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        """`frame` with those of the named columns rewritten that hold nothing but such numbers."""
        marks = {name: _possible_marks(frame[name]) for name in names if not self._is_plain(frame[name])}
        proven = {found[0] for found in marks.values() if len(found) == 1}
        if self.decimal is None and len(proven) == 1:
            self.decimal = proven.pop()
        for name, found in marks.items():
            series = frame[name]
            if len(found) == 2 and self.decimal is None and series.str.contains(",", literal=True).any():
                example = series.filter(series.str.contains(",", literal=True))[0]
                raise InputError(
                    f"In column {name!r}, the comma in {example!r} could be a decimal mark or separate "
                    "thousands. Set data.decimal to ',' or '.' in secateur.yaml."
                )
            if found:
                mark = found[0] if len(found) == 1 else self.decimal or "."
                digits = series.str.replace_all(f"[^-+0-9eE{mark}]", "").str.replace(",", ".", literal=True)
                is_number = series.str.contains(_PATTERNS[mark]).fill_null(False)
                frame = frame.with_columns(digits.zip_with(is_number, series))
        return frame

    def _is_plain(self, series: pl.Series) -> bool:
        if series.dtype != pl.String:
            return True
        return (
            self.decimal == "." and series.cast(pl.Float64, strict=False).null_count() == series.null_count()
        )


def _possible_marks(series: pl.Series) -> list[str]:
    """The decimal marks under which every cell is a number; none for text, or for plain whole numbers."""
    # Most columns are settled by their first cells.
    head = filled(series.head(100))
    if not head.str.contains(r"^[-+0-9eE.,'\s]+$").all():
        return []
    marked = series.filter(series.str.contains(r"[0-9][.,'\s][0-9]"))
    if marked.is_empty():
        return []
    if not marked.str.contains(r"[0-9][,'\s][0-9]").any() and not marked.str.contains(_PATTERNS[","]).all():
        return ["."] if marked.str.contains(_PATTERNS["."]).all() else []
    cells = filled(series)
    return [mark for mark, pattern in _PATTERNS.items() if cells.str.contains(pattern).all()]
