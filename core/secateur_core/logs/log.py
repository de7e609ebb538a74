"""A log's rows as the encoder reads them, with their label, weight, unit and time."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from secateur_core.console import say
from secateur_core.errors import InputError
from secateur_core.features.conform import conform, conform_series
from secateur_core.features.schema import Column
from secateur_core.home.manifest import Roles
from secateur_core.logs.kinds import time_column
from secateur_core.logs.labels import LabelReader, read_weights
from secateur_core.logs.numbers import NumberReader
from secateur_core.logs.plan import Plan, make_plan
from secateur_core.logs.raw import RawTypes, as_raw, raw_name
from secateur_core.logs.sample import take_sample
from secateur_core.logs.splits import LABEL, TIME, UNIT, WEIGHT
from secateur_core.logs.table import Source, Table
from secateur_core.settings.data import DataSettings

FEWEST_ROWS = 200
MOST_COLUMNS = 2000


@dataclass(frozen=True)
class Log:
    """`rows` are in the order of the files, and hold what each frame of `Splits` holds."""

    columns: tuple[Column, ...]
    roles: Roles
    rows: pl.LazyFrame


def read_log(
    data: str | Path, settings: DataSettings, workdir: Path, *, columns: Sequence[Column] | None = None
) -> Log:
    """A whole labelled log, kept in `workdir`. With `columns`, those are read and nothing is inferred."""
    table = open_labelled(data, settings)
    plan = plan_for(table, settings, columns)
    parts = write_parts(labelled_batches(table, plan, settings), workdir, table.data)
    return Log(plan.columns, plan.roles, pl.scan_parquet(parts, glob=False))


def read_batches(
    data: str | Path, columns: Sequence[Column], settings: DataSettings | None = None
) -> Iterator[pl.DataFrame]:
    """Rows without labels, in their order and ready for `Scorer.score_frame`."""
    names = [column.name for column in columns]
    numbers = NumberReader(settings.decimal if settings else None)
    for path, frame in Table(data, names).batches(names):
        with _inside(path):
            batch = conform(numbers.plain(frame, _numeric(columns)), columns)
        yield batch


def open_labelled(data: Source, settings: DataSettings) -> Table:
    if not settings.label:
        raise InputError("Say which column holds the clicks, with --label or data.label.")
    named = [settings.label, settings.time, settings.unit, settings.weight, *settings.drop, *settings.columns]
    table = Table(data, [name for name in named if name])
    if len(table.names) > MOST_COLUMNS:
        raise InputError(f"{table.data} has {len(table.names):,} columns, and the limit is {MOST_COLUMNS:,}.")
    return table


def plan_for(
    table: Table, settings: DataSettings, columns: Sequence[Column] | None, needed: Collection[str] = ()
) -> Plan:
    return _infer_plan(table, settings, needed) if columns is None else _given_plan(table, settings, columns)


def _infer_plan(table: Table, settings: DataSettings, needed: Collection[str]) -> Plan:
    """Decide what the columns are, and say so."""
    roles = _find_roles(table, settings)
    kinds = {table.find(name): kind for name, kind in settings.columns.items()}
    left_out = {roles.label, roles.weight, LABEL, WEIGHT, UNIT, TIME, *map(table.find, settings.drop)}
    features = [name for name in table.names if name not in left_out]
    wanted = dict.fromkeys([*features, *filter(None, [roles.label, roles.time])])
    sample, rows = take_sample(frame for _, frame in table.batches(wanted))
    if not rows:
        raise InputError(f"{table.data} has no rows.")
    with _inside(table.data):
        labels = LabelReader().read(sample[roles.label]).to_numpy()
    require_enough(rows, table.data)
    if labels.min() == labels.max():
        raise InputError(
            f"The label {roles.label!r} has one class only: {'every' if labels[0] else 'no'} row of "
            f"{table.data} is a click. Both classes are needed."
        )
    with _inside(table.data):
        maybe_numbers = [name for name in features if kinds.get(name) not in ("id", "list")]
        numbers = NumberReader(settings.decimal)
        plan = make_plan(
            numbers.plain(sample, maybe_numbers), labels, features, roles, kinds, settings, needed
        )
    say("\n".join([f"{table.data}: {rows:,} rows", *plan.describe()]))
    return replace(plan, decimal=numbers.decimal)


def require_enough(rows: int, source: str) -> None:
    if rows < FEWEST_ROWS:
        raise InputError(f"{source} has too few rows: {rows:,}, where at least {FEWEST_ROWS} are needed.")


def _find_roles(table: Table, settings: DataSettings) -> Roles:
    given = settings.model_dump(include=set(Roles.model_fields), exclude_none=True)
    found = {role: table.find(name) for role, name in given.items()}
    if len(set(found.values())) < len(found):
        raise InputError("The label, time, unit and weight have to be different columns.")
    return Roles(**found)


def _given_plan(table: Table, settings: DataSettings, columns: Sequence[Column]) -> Plan:
    roles = _find_roles(table, settings)
    time = next((c for c in columns if c.kind == "time" and table.find(c.name) == roles.time), None)
    if roles.time and not time:
        sample, rows = take_sample(frame for _, frame in table.batches([roles.time]))
        time = time_column(sample[roles.time], settings) if rows else None
    return Plan(tuple(columns), roles, time)


def labelled_batches(
    table: Table, plan: Plan, settings: DataSettings, carried: RawTypes | None = None
) -> Iterator[pl.DataFrame]:
    carried = carried or {}
    roles, names = plan.roles, [column.name for column in plan.columns]
    wanted = dict.fromkeys([*names, *filter(None, roles.model_dump().values()), *carried])
    labels, numbers = LabelReader(), NumberReader(plan.decimal or settings.decimal)
    numeric = _numeric(plan.columns) + ([roles.weight] if roles.weight else [])
    for path, raw in table.batches(wanted):
        with _inside(path):
            frame = numbers.plain(raw, numeric)
            features = conform(frame, plan.columns)
            about: dict[str, pl.Series | pl.Expr] = {
                LABEL: labels.read(frame[roles.label]),
                WEIGHT: pl.lit(1, pl.Float32),
                UNIT: pl.lit(None, pl.String),
                TIME: pl.lit(None, pl.Float64),
            }
            written = numbers.plain(
                frame, [name for name, dtype in carried.items() if dtype.is_numeric() and name not in numeric]
            )
            about |= {
                raw_name(name): as_raw(written[name] if dtype.is_numeric() else raw[name], dtype)
                for name, dtype in carried.items()
            }
            if roles.weight:
                about[WEIGHT] = read_weights(frame[roles.weight])
            if roles.unit:
                about[UNIT] = conform_series(frame[roles.unit], Column(roles.unit, "id")).replace("", None)
            if plan.time in plan.columns:
                about[TIME] = features[plan.time.name]
            elif plan.time:
                about[TIME] = conform_series(frame[plan.time.name], plan.time)
        yield pl.DataFrame([features[name] for name in names]).with_columns(**about)


def write_parts(batches: Iterator[pl.DataFrame], workdir: Path, source: str) -> list[Path]:
    workdir.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="rows-", dir=workdir))
    parts = []
    for index, batch in enumerate(batches):
        parts.append(folder / f"{index:06d}.parquet")
        batch.write_parquet(parts[-1], compression="lz4")
    if not parts:
        raise InputError(f"{source} has no rows.")
    return parts


def _numeric(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns if column.kind in ("quantity", "time")]


@contextmanager
def _inside(where: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
