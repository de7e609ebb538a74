"""The public logs, as raw rows and as a library's loaders."""

from collections.abc import Callable
from pathlib import Path

import polars as pl
import torch

HISTORY = 50
Frames = list[pl.DataFrame]
"""Training, validation and test rows. A task's log also has fresh rows, which arrive after it went live."""


def frappe(data: Path) -> Frames:
    files = (data / "frappe" / f"{split}.csv.gz" for split in ("train", "valid", "test"))
    train, valid, test = (pl.read_csv(file).sample(fraction=1, shuffle=True, seed=0) for file in files)
    return [train, valid[:20_000], test, valid[20_000:]]


def movie_histories(data: Path) -> Frames:
    """Split by time. A row's history is the last films that its user rated before it."""
    log = pl.read_csv(data / "movietweetings" / "likes.csv.gz").sort("timestamp", maintain_order=True)
    seen: dict[int, list[int]] = {}
    histories = []
    for user, movie in log.select("user_id", "movie_id").iter_rows():
        histories.append(seen.setdefault(user, [])[-HISTORY:])
        seen[user].append(movie)
    log = log.select(
        "label", "user_id", "movie_id", "genre", history=pl.Series(histories, dtype=pl.List(pl.Int64))
    )
    train, *later = tenths(log)
    rest = pl.concat(later)
    return [train.sample(fraction=1, shuffle=True, seed=0), rest[:8_000], rest[8_000:16_000], rest[16_000:]]


def criteo(data: Path, seed: int) -> Frames:
    counts, ids = [f"count_{number}" for number in range(1, 14)], [f"id_{number}" for number in range(1, 27)]
    schema = dict.fromkeys(["label", *counts], pl.Int64) | dict.fromkeys(ids, pl.String)
    log = pl.read_csv(data / "criteo" / "train.txt.gz", separator="\t", has_header=False, schema=schema)
    return tenths(log.sample(fraction=1, shuffle=True, seed=seed))


def tenths(log: pl.DataFrame) -> Frames:
    tenth = len(log) // 10
    return [log[: -2 * tenth], log[-2 * tenth : -tenth], log[-tenth:]]


def vocabulary(values: pl.Series, first: int = 1, least: int = 1) -> dict:
    """The ids that occur at least `least` times, numbered from `first`."""
    counts = values.drop_nulls().value_counts(name="uses").filter(pl.col("uses") >= least)
    return {raw: index for index, raw in enumerate(counts[values.name].sort(), first)}


def batches(
    frame: pl.DataFrame, vocabularies: dict[str, dict], unknown: int, size: int, pack: Callable
) -> list:
    """`pack` turns a dict of tensors into what the model takes."""
    columns = {}
    for name, ids in vocabularies.items():
        if frame[name].dtype == pl.List:
            rows = ([ids.get(raw, unknown) for raw in row] for row in frame[name].to_list())
            columns[name] = torch.tensor([row + [0] * (HISTORY - len(row)) for row in rows])
        else:
            columns[name] = torch.tensor(frame[name].replace_strict(ids, default=unknown).to_numpy())
    labels = torch.tensor(frame["label"].to_numpy())
    parts = torch.arange(len(frame)).split(size)
    return [(pack({name: values[part] for name, values in columns.items()}), labels[part]) for part in parts]
