"""The rows that a re-prune learns from and is judged on."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import polars as pl

from secateur.labelling.checkpoint import load_checkpoint
from secateur.labelling.exclusions import without
from secateur.labelling.labelled import list_labelled, read_rows, with_role_columns, write_rows
from secateur.labelling.unit_weights import with_capped_units
from secateur.upkeep.thinning import CHANCE, find_horizon, thin
from secateur_core.console import say
from secateur_core.errors import DamagedFile, InputError
from secateur_core.features.conform import conform
from secateur_core.features.schema import Column
from secateur_core.home.manifest import Manifest, Roles
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import GROUP, LABEL, TIME, UNIT, WEIGHT, Splits, role_columns, whole_groups
from secateur_core.settings.loop import DAY, LoopSettings

LOG_WEIGHT = "__log_weight__"
"""Set in the rows of the user's first log, which each new parent's splits hand on to the next."""

LEAST_POOL_ROWS = 5_000
# The newest rows teach most. These bound the hold-out: of the last half-life's rows, and of the unseen.
_MOST_OF_RECENT, _MOST_OF_UNSEEN = 0.15, 0.3
_TEST_SHARE = 2 / 3
# The gate's error falls with the root of the clicks: this many settle a budget of 0.5%.
_GATE_CLICKS, _GATE_BUDGET, _MOST_TEST_ROWS = 2_000, 0.005, 500_000
_FORGOTTEN_AFTER_HALF_LIVES = 8
_MOST_THINNING = 10
_LONGEST_SILENCE_DAYS = 30
_PART_ROWS = 250_000


def _ingested_folder(registry: Registry) -> str:
    return f"{registry.prefix}/ingested"


def list_ingested(registry: Registry) -> list[str]:
    return list(registry.store.sizes(_ingested_folder(registry)))


def refuse_future(registry: Registry, rows: pl.LazyFrame, source: str) -> None:
    """One such row would make all others look old."""
    if count := rows.select((pl.col(TIME) > registry.clock() + DAY).sum()).collect().item():
        raise InputError(f"{source} has {count:,} rows with a time in the future. Check its time column.")


def ingest(registry: Registry, rows: pl.LazyFrame) -> tuple[int, int]:
    """Keep labelled rows for training. Returns how many were added, and how many had been before."""
    stored, counts = registry.store.sizes(_ingested_folder(registry)), [0, 0]
    for start in range(0, rows.select(pl.len()).collect().item(), _PART_ROWS):
        part = rows.slice(start, _PART_ROWS).collect()
        # Named by their content, so that a command that is repeated adds nothing.
        name = hashlib.sha256(_as_text(part).encode()).hexdigest()[:32]
        key = f"{_ingested_folder(registry)}/{name}-{part.height}.parquet"
        counts[key in stored] += part.height
        if key not in stored:
            write_rows(registry, key, part.with_columns(pl.col(TIME).fill_null(registry.clock())))
    return counts[0], counts[1]


def _as_text(rows: pl.DataFrame) -> str:
    vectors = pl.selectors.array().as_expr().cast(pl.List(pl.String)).list.join("|")
    return rows.with_columns(vectors).write_csv()


def trained_until(manifest: Manifest) -> float:
    """Rows after this time are new to the version. Of a log without times, only its age is known."""
    until = manifest.trained_on.until
    return manifest.created if until is None else min(until, manifest.created)


@dataclass(frozen=True)
class Rows:
    columns: tuple[Column, ...]
    roles: Roles
    frame: pl.LazyFrame
    newest: float
    silences: tuple[tuple[float, float], ...] = ()
    """The end of each long stretch without rows, and the seconds of it that do not count as age."""

    @property
    def age(self) -> pl.Expr:
        """Without the silences, or the first live rows would wipe out a first log from years ago."""
        return sum(
            ((pl.col(TIME) < end) * -seconds for end, seconds in self.silences), self.newest - pl.col(TIME)
        )

    @property
    def span(self) -> float:
        return self.frame.select(self.age.max()).collect().item() or 0.0

    def count_after(self, time: float) -> int:
        return int(self.frame.select((pl.col(TIME) > time).sum()).collect().item())

    def split(self, budget: float, half_life: float, seed: int, unseen_after: float = 0.0) -> Splits:
        """Hold out the newest rows, all of them later than `unseen_after`, and train on those before."""
        rows = self.frame.select(TIME, LABEL, age=self.age, draw=self._draw(seed)).collect()
        recent = rows.top_k(max(int((rows["age"] < half_life).sum()), LEAST_POOL_ROWS), by=TIME)
        rate = recent.select(pl.mean(LABEL)).item() or 0.0
        clicks = _GATE_CLICKS * max(_GATE_BUDGET / budget, 1) ** 2
        wanted = min(clicks / max(min(rate, 1 - rate), 1e-6), _MOST_TEST_ROWS) / _TEST_SHARE
        unseen = int((rows[TIME] > unseen_after).sum())
        count = max(int(min(wanted, _MOST_OF_RECENT * recent.height, _MOST_OF_UNSEEN * unseen)), 1)
        # Rows of one moment are told apart by their draws, so equal rows fall on the same side.
        time, draw = (
            rows.top_k(count, by=[TIME, "draw"]).bottom_k(1, by=[TIME, "draw"]).select(TIME, "draw").row(0)
        )
        held_out = (pl.col(TIME) > time) | ((pl.col(TIME) == time) & (self._draw(seed) >= draw))
        test = self._draw(seed + 1) < _TEST_SHARE
        splits = Splits(
            self.columns, self.roles, *map(self.frame.filter, (~held_out, held_out & ~test, held_out & test))
        )
        return self.fading(splits, half_life)

    def fading(self, splits: Splits, half_life: float) -> Splits:
        """With the training rows the lighter, the older they are."""
        half_lives = (self.age - splits.train.select(self.age.min()).collect().item()) / half_life
        weight = (pl.col(WEIGHT) * 0.5**half_lives).cast(pl.Float32)
        return replace(
            splits, train=splits.train.filter(half_lives < _FORGOTTEN_AFTER_HALF_LIVES).with_columns(weight)
        )

    def _draw(self, seed: int) -> pl.Expr:
        draws = pl.struct(pl.exclude(LABEL, WEIGHT, LOG_WEIGHT, CHANCE)).hash(seed) / 2.0**64
        return whole_groups(draws, seed) if GROUP in self.frame.collect_schema() else draws


def gather(registry: Registry, parent: Manifest, settings: LoopSettings, workdir: Path) -> Rows:
    """The first log, what was ingested and what was served, less the excluded periods, in `workdir`."""
    stored, checkpoint = registry.splits(parent), load_checkpoint(registry)
    roles = role_columns(stored.roles, stored.columns)
    log = _first_log(stored, parent, roles)
    log_rows, log_until = log.select(pl.len(), pl.max(TIME).fill_null(0)).collect().row(0)
    # A feed that has just broken has already cost the last window some clicks, without showing it yet.
    sound_until = checkpoint.labelled_until - settings.attribution_window
    excluded = checkpoint.excluded(registry)
    ingested = list_ingested(registry)
    total = log_rows + sum(int(key.rpartition("-")[2].removesuffix(".parquet")) for key in ingested)
    served = []
    for file in reversed(list_labelled(registry, until=sound_until)):
        if file.end < log_until or total > _MOST_THINNING * settings.max_training_rows:
            break
        served.append(file)
        total += file.rows
    horizon = -np.inf
    if total > settings.max_training_rows:
        undated = chain(
            [log], (frame.lazy() for frame in read_conformed(registry, ingested, stored.columns, roles))
        )
        counts = [_counted(rows, settings.half_life) for rows in undated]
        dated = [(file.end, 1.0, file.rows) for file in served]
        counts.append(pl.DataFrame(dated, counts[0].schema, orient="row"))
        horizon = find_horizon(pl.concat(counts), settings.max_training_rows, settings.half_life)

    def frames() -> Iterator[pl.DataFrame]:
        yield from log.collect_batches(chunk_size=_PART_ROWS)
        yield from read_conformed(registry, ingested, stored.columns, roles)
        for frame in read_conformed(registry, [file.key for file in reversed(served)], stored.columns, roles):
            yield frame.filter(pl.col(TIME).is_between(log_until, sound_until, closed="none"))

    paths = []
    for number, part in enumerate(_in_parts(without(frame, excluded) for frame in frames())):
        paths.append(workdir / f"{number:06d}.parquet")
        thin(with_capped_units(part, settings.period), horizon, settings.half_life, number).write_parquet(
            paths[-1], compression="lz4"
        )
    frame = pl.scan_parquet(paths, glob=False) if paths else log.clear()
    newest = frame.select(pl.max(TIME)).collect().item() or 0.0
    days = frame.select((pl.col(TIME) // DAY).unique().sort()).collect()[TIME]
    silences = tuple(
        (after * DAY, (after - before - _LONGEST_SILENCE_DAYS) * DAY)
        for before, after in pairwise(days)
        if after - before > _LONGEST_SILENCE_DAYS
    )
    rows = Rows(stored.columns, stored.roles, frame, newest, silences)
    return replace(rows, frame=frame.filter(rows.age < settings.history))


def _counted(rows: pl.LazyFrame, half_life: float) -> pl.DataFrame:
    """In steps of time within which a row's chance hardly changes."""
    step = (pl.col(TIME) // (half_life / 16)).alias("step")
    return rows.group_by(step).agg(pl.mean(TIME, CHANCE), rows=pl.len()).drop("step").collect()


def _shaped(columns: Sequence[Column], roles: pl.Schema) -> list[pl.Expr]:
    # A selector by name, since `pl.col` reads a name such as "^a$" or "*" as a pattern.
    names = [*(column.name for column in columns), LABEL, WEIGHT, UNIT, TIME, *roles, LOG_WEIGHT, CHANCE]
    return [pl.selectors.by_name(name).as_expr() for name in names]


def _first_log(stored: Splits, parent: Manifest, roles: pl.Schema) -> pl.LazyFrame:
    rows = pl.concat([stored.train, stored.valid, stored.test], how="diagonal")
    if LOG_WEIGHT not in rows.collect_schema():
        time = pl.col(TIME).fill_null(parent.created).clip(upper_bound=parent.created)
        rows = rows.with_columns(time, pl.col(WEIGHT).alias(LOG_WEIGHT))
    if CHANCE not in rows.collect_schema():
        rows = rows.with_columns(pl.lit(1.0).alias(CHANCE))
    rows = rows.filter(pl.col(LOG_WEIGHT).is_not_null()).with_columns(pl.col(LOG_WEIGHT).alias(WEIGHT))
    return with_role_columns(rows, roles).select(_shaped(stored.columns, roles))


def read_conformed(
    registry: Registry, keys: Iterable[str], columns: Sequence[Column], roles: pl.Schema
) -> Iterator[pl.DataFrame]:
    for key in keys:
        try:
            frame = read_rows(registry, key)
        except DamagedFile as error:
            say(f"Left out: {error}")
            continue
        # Rows served by a model with other columns cannot teach this one.
        if frame is not None and all(_holds(frame, column) for column in columns):
            added = pl.lit(None, pl.Float32).alias(LOG_WEIGHT), pl.lit(1.0).alias(CHANCE)
            frame = conform(frame, columns).with_columns(added)
            yield with_role_columns(frame.lazy(), roles).select(_shaped(columns, roles)).collect()


def _holds(frame: pl.DataFrame, column: Column) -> bool:
    dtype = frame.schema.get(column.name)
    return dtype is not None and getattr(dtype, "size", 1) == column.width


def _in_parts(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    part, rows = [], 0
    for frame in frames:
        part.append(frame)
        rows += frame.height
        if rows >= _PART_ROWS:
            yield pl.concat(part, rechunk=True)
            part, rows = [], 0
    if rows:
        yield pl.concat(part, rechunk=True)
