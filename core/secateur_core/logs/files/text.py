"""Delimited text: its separator, where its table starts, and whether it has a header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

import polars as pl

from secateur_core.errors import InputError
from secateur_core.logs.files.file import LogFile
from secateur_core.logs.names import folded, listed, numbered

_SEPARATORS = "\t;,|"
_HEAD_BYTES = 1 << 20
_HEAD_ROWS = 200
BLOCK_BYTES = 16 << 20
_NUMBER = re.compile(r"\s*[-+]?[0-9]+([.,][0-9]+)?\s*").fullmatch

Rows = list[tuple[int, list[str]]]
"""Rows that are not blank, each with the number of lines before it."""


@dataclass(frozen=True)
class TextLayout:
    names: tuple[str, ...]
    separator: str
    skip_lines: int
    """The lines before the first row of data."""
    quote: str | None
    padded: bool
    """Whether a space follows each separator that no quote does."""


def find_layout(file: LogFile, expected: Collection[str]) -> TextLayout:
    """`expected` holds names that the caller will ask for, which tell a header from a title or from data."""
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
    text = (head if len(head) < _HEAD_BYTES else head[: head.rfind(b"\n") + 1]).decode("utf-8-sig")
    if not text.strip():
        raise InputError(f"{file} is empty." if len(head) < _HEAD_BYTES else f"{file} has a line over 1 MB.")
    if "\r" in text.strip() and "\n" not in text.strip():
        raise InputError(f"{file} ends its lines with CR alone. Save it with Unix or Windows line ends.")
    readings = {separator: _rows(text, separator) for separator in _SEPARATORS}
    wanted = set(map(folded, expected))
    separator = max(readings, key=lambda separator: _fit(readings[separator], wanted))
    rows = readings[separator]
    if not rows:
        raise InputError(f"{file} is empty.")
    start, has_header = _find_start(rows, wanted)
    lines_before, first = rows[start]
    names = tuple((has_header and cell.strip()) or numbered(index) for index, cell in enumerate(first))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{file} has more than one column called {listed(repeated)}. Rename one.")
    mark = re.escape(separator)
    body = text.split("\n")[lines_before + has_header :][:_HEAD_ROWS]
    unpadded = re.search(rf'{mark}[^ "\r\n{mark}]', re.sub(r'"[^"]*"', '""', "\n".join(body)))
    return TextLayout(
        names=names,
        separator=separator,
        skip_lines=lines_before + has_header * (1 + sum(cell.count("\n") for cell in first)),
        # Exports that never quote leave a mark such as the one in 5" as it is.
        quote='"' if '"' not in text or re.search(rf'(^|{mark})"', text, re.MULTILINE) else None,
        padded=not unpadded and any(f"{separator} " in re.sub(r'"[^"]*"', "", line) for line in body),
    )


def _rows(text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline="\n"), delimiter=separator)
    rows: Rows = []
    lines_before = 0
    try:
        for row in islice(reader, _HEAD_ROWS):
            if any(cell.strip() for cell in row):
                rows.append((lines_before, row))
            lines_before = reader.line_num
    except csv.Error:
        # The wrong separator can leave a quote open. With the right one, the full read reports the fault.
        pass
    return rows


def _usual_width(rows: Rows) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    width, count = max(Counter(len(row) for _, row in rows).items(), key=lambda item: item[::-1])
    return width, count / len(rows)


def _fit(rows: Rows, wanted: set[str]) -> tuple[int, bool, float]:
    """How well a separator does. Of equals the first wins, since decimal commas and lists fit as well."""
    if not rows:
        return 0, False, 0.0
    width, share = _usual_width(rows)
    named = max(len(wanted.intersection(map(folded, row))) for _, row in rows[:20])
    return named, width > 1, share


def _find_start(rows: Rows, wanted: set[str]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    width, _ = _usual_width(rows)
    full = [index for index, (_, row) in enumerate(rows) if len(row) >= width]
    named = {index: len(wanted.intersection(map(folded, rows[index][1]))) for index in full[:20]}
    if any(named.values()):
        return max(named, key=named.__getitem__), True
    # A spreadsheet pads a title with separators, so a title is a row with one filled cell.
    start = next((i for i in full if sum(bool(cell.strip()) for cell in rows[i][1]) > 1), full[0])
    by_number = bool(wanted) and all(re.fullmatch(r"column[0-9]+", name) for name in wanted)
    return start, not by_number and not any(map(_NUMBER, rows[start][1]))


def text_batches(file: LogFile, layout: TextLayout) -> Iterator[pl.DataFrame]:
    """Every cell as text, so that no id is changed by being read as a number. Blank rows are left out."""
    schema = dict.fromkeys(map(numbered, range(len(layout.names))), pl.String)
    # Each block gets a header of its own, or the width of its first row would be taken for the table's.
    header = layout.separator.join(schema).encode() + b"\n"
    filled = pl.any_horizontal(pl.all().str.contains(r"\S"))
    for line, block in _blocks(file, layout):
        try:
            frame = pl.read_csv(
                header + block,
                separator=layout.separator,
                quote_char=layout.quote,
                schema=schema,
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{file}, {_find_fault(block, line, layout, error)}") from None
        if layout.padded:
            frame = frame.select(pl.all().str.strip_prefix(" "))
        if not frame.to_series().str.contains(r"\S").fill_null(False).all():
            frame = frame.filter(filled)
        yield frame.rename(dict(zip(schema, layout.names, strict=True)))


def _blocks(file: LogFile, layout: TextLayout) -> Iterator[tuple[int, bytes]]:
    """Runs of whole rows, each with the number of its first line. Memory stays flat, packed or not."""
    with file.open() as stream:
        for _ in range(layout.skip_lines):
            stream.readline()
        line = layout.skip_lines + 1
        while block := stream.read(BLOCK_BYTES):
            parts = [block.removeprefix(b"\xef\xbb\xbf") if line == 1 else block, stream.readline()]
            open_quote = sum(part.count(b'"') for part in parts) % 2 if layout.quote else 0
            while open_quote and len(parts) < 10_000 and (more := stream.readline()):
                parts.append(more)
                open_quote ^= more.count(b'"') % 2
            block = b"".join(parts)
            yield line, block
            line += block.count(b"\n")


def _find_fault(block: bytes, first_line: int, layout: TextLayout, error: Exception) -> str:
    """Polars does not say where a row is malformed, so a block that it refused is read again, slowly."""
    lines = block.decode().split("\n")
    reader = csv.reader(lines, delimiter=layout.separator, quotechar=layout.quote, strict=True)
    line = first_line
    try:
        for row in reader:
            if len(row) > len(layout.names):
                return f"line {line}: {len(row)} cells, but the table has {len(layout.names)} columns."
            line = first_line + reader.line_num
    except csv.Error as fault:
        return f"line {line}: a quoted cell is malformed ({fault})."
    for line, text in enumerate(lines, first_line):
        if text.count('"') % 2:
            return f'line {line}: a lone quote mark. Quote the whole cell, and write the mark as "".'
    return f"from line {first_line}: {str(error).splitlines()[0]}"
