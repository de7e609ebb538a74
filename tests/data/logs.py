"""A small clean log, and ways to write it and read it back."""

import gzip
from datetime import UTC, datetime

import numpy as np
import polars as pl

from secateur_core.logs.splitting import load_splits
from secateur_core.settings.data import DataSettings

START = 1_767_225_600
HEADER = ["click", "time", "user", "item", "price", "visits", "tags"]


def clean_rows(count=600, click_rate=0.3):
    """Rows of text cells, as in a tidy CSV file. Times are whole hours."""
    random = np.random.default_rng(0)
    return [
        [
            str(int(random.random() < click_rate)),
            str(START + 3600 * index),
            f"u{random.integers(40)}",
            str(random.integers(100, 130)),
            f"{random.uniform(1, 3000):.2f}" if index % 17 else "",
            str(int(random.pareto(0.8))),
            "|".join(random.choice(list("abcde"), random.integers(3), replace=False)),
        ]
        for index in range(count)
    ]


def respell(rows, name, spell):
    """`rows`, with each filled cell of one column written another way."""
    at = HEADER.index(name)
    return [[*row[:at], row[at] and spell(row[at]), *row[at + 1 :]] for row in rows]


def written_as(pattern, zone=UTC):
    return lambda cell: datetime.fromtimestamp(int(cell), zone).strftime(pattern)


def as_text(rows, header=HEADER, separator=",", newline="\n"):
    return "".join(separator.join(row) + newline for row in ([header] if header else []) + rows)


def write(path, text):
    data = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def load(path, label="click", **settings):
    return load_splits(path, DataSettings(label=label, **settings), path.parent / "_work")


def kinds(splits):
    return {column.name: column.kind for column in splits.columns}


def content(splits):
    """All that an encoder sees, without the names."""
    frames = (splits.train, splits.valid, splits.test)
    return [column.kind for column in splits.columns], [frame.collect().rows() for frame in frames]


def all_rows(splits):
    return pl.concat([splits.train, splits.valid, splits.test]).collect()
