"""A log as training, validation and test rows."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from secateur_core.console import say
from secateur_core.errors import InputError
from secateur_core.features.schema import Column
from secateur_core.logs.files.table import Source
from secateur_core.logs.log import labelled_batches, open_labelled, plan_for, require_enough, write_parts
from secateur_core.logs.raw import RawTypes
from secateur_core.logs.sample import own_random
from secateur_core.logs.splits import GROUP, LABEL, SPLIT_NAMES, TIME, Splits, whole_groups
from secateur_core.settings.data import DataSettings

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 500_000
_DRAW = "__draw__"


def load_splits(
    data: Source,
    settings: DataSettings,
    workdir: Path,
    *,
    valid: Source | None = None,
    test: Source | None = None,
    seed: int = 0,
    columns: Sequence[Column] | None = None,
    needed: Collection[str] = (),
    carried: RawTypes | None = None,
    slices: Collection[str] = (),
) -> Splits:
    """Read a log into `workdir`, and hold out a tenth of it for each split that has no file of its own.

    Rows keep the order of the files. Memory does not grow with their number. With `columns`, those are
    read and nothing is inferred. No `needed` column is dropped as useless, and the `carried` ones also come
    along as they are in the file, and `slices` as text.
    """
    table = open_labelled(data, settings)
    plan = plan_for(table, settings, columns, needed)
    given = {"valid": valid, "test": test}
    tables = {name: open_labelled(source, settings) for name, source in given.items() if source is not None}
    parts = {
        name: write_parts(labelled_batches(each, plan, settings, carried, slices), workdir, each.data)
        for name, each in tables.items()
    }
    held_out = [name for name in ("test", "valid") if name not in parts]
    by_time = plan.time is not None and settings.split == "auto"
    batches = labelled_batches(table, plan, settings, carried, slices)
    if held_out:
        parts |= _split(write_parts(_with_draws(batches, seed), workdir, table.data), held_out, by_time)
    else:
        parts["train"] = write_parts(batches, workdir, table.data)
    frames = {name: pl.scan_parquet(parts[name], glob=False) for name in SPLIT_NAMES}
    sizes = [f"{_count_rows(frames[name], name, by_time):,} {name}" for name in SPLIT_NAMES]
    how = "as given" if not held_out else f"by {plan.roles.time!r}" if by_time else "at random"
    say(f"  split {how}: {', '.join(sizes)}")
    return Splits(plan.columns, plan.roles, **frames)


def _with_draws(batches: Iterator[pl.DataFrame], seed: int) -> Iterator[pl.DataFrame]:
    random = own_random("split", seed)
    for batch in batches:
        draws = pl.lit(pl.Series(random.random(batch.height)))
        yield batch.with_columns(
            (whole_groups(draws, seed) if GROUP in batch.columns else draws).alias(_DRAW)
        )


def _split(parts: list[Path], held_out: list[str], by_time: bool) -> dict[str, list[Path]]:
    """Order the rows by time, and equal times by chance. The last rows go to the first of `held_out`."""
    time = pl.col(TIME).fill_null(-np.inf) if by_time else pl.lit(0.0)
    rows = pl.scan_parquet(parts, glob=False)
    count = rows.select(pl.len()).collect().item()
    require_enough(count, "The log")
    size = min(round(count * HELD_OUT_SHARE), MOST_HELD_OUT)
    keys = rows.select(time=time, draw=pl.col(_DRAW))
    last = keys.top_k(size * len(held_out), by=["time", "draw"]).collect(engine="streaming")
    cuts = last.sort("time", "draw", descending=True)[size - 1 :: size].rows()
    written: dict[str, list[Path]] = {name: [] for name in ["train", *held_out]}
    folder = parts[0].parent
    for part in parts:
        rest = pl.read_parquet(part, glob=False)
        pieces = {}
        for name, (cut_time, cut_draw) in zip(held_out, cuts, strict=True):
            after = (time > cut_time) | ((time == cut_time) & (pl.col(_DRAW) >= cut_draw))
            pieces[name], rest = rest.filter(after), rest.filter(~after)
        for name, piece in (pieces | {"train": rest}).items():
            if piece.height:
                written[name].append(folder / f"{name}-{part.name}")
                piece.drop(_DRAW).write_parquet(written[name][-1], compression="lz4")
        part.unlink()
    return written


def _count_rows(frame: pl.LazyFrame, name: str, by_time: bool) -> int:
    counts = frame.select(pl.len(), pl.col(LABEL).cast(pl.Int64).sum())
    rows, clicks = counts.collect(engine="streaming").row(0)
    if min(clicks, rows - clicks) < 2:
        advice = ", or set data.split to random if clicks are not spread over time" if by_time else ""
        raise InputError(
            f"The {name} split has {rows:,} rows, {clicks:,} of them clicked: too few of one class to judge "
            f"a model by. Give more rows{advice}."
        )
    return rows
