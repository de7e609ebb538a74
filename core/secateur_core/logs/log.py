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
from secateur_core.logs.files.table import Source, Table
from secateur_core.logs.inference.plan import Plan, Planner
from secateur_core.logs.inference.times import time_column
from secateur_core.logs.labels import LabelReader, read_positions, read_weights
from secateur_core.logs.names import folded, listed
from secateur_core.logs.numbers import NumberReader
from secateur_core.logs.raw import RawTypes, as_raw, raw_name
from secateur_core.logs.sample import take_sample
from secateur_core.logs.splits import (
    GROUP,
    LABEL,
    POSITION,
    TIME,
    UNIT,
    WEIGHT,
    role_columns,
    slice_column,
    weighted_up,
)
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
    for where, frame, _ in _told(Table(data, names)).batches(names):
        with _inside(where):
            batch = conform(numbers.plain(frame, _numeric(columns)), columns)
        yield batch


def open_labelled(data: Source, settings: DataSettings) -> Table:
    if not settings.label:
        raise InputError("Say which column holds the clicks, with --label or data.label.")
    table = _told(Table(data, [*_given_roles(settings).values(), *settings.drop, *settings.columns]))
    if len(table.names) > MOST_COLUMNS:
        raise InputError(f"{table.data} has {len(table.names):,} columns, and the limit is {MOST_COLUMNS:,}.")
    return table


def _told(table: Table) -> Table:
    if table.skipped:
        say(f"Not read, since they do not look like the log's tables: {listed(table.skipped, 10, 200)}")
    return table


def plan_for(
    table: Table, settings: DataSettings, columns: Sequence[Column] | None, needed: Collection[str] = ()
) -> Plan:
    plan = _infer_plan(table, settings, needed) if columns is None else _given_plan(table, settings, columns)
    if not (name := plan.roles.position):
        return plan
    with _inside(table.data):
        from_zero = any((read_positions(part.rows[name]) == 0).any() for part in table.batches([name]))
    return replace(plan, first_position=0 if from_zero else 1)


def _infer_plan(table: Table, settings: DataSettings, needed: Collection[str]) -> Plan:
    """Decide what the columns are, and say so."""
    roles = _find_roles(table, settings)
    kinds = {table.find(name): kind for name, kind in settings.columns.items()}
    left_out = {
        roles.label,
        roles.weight,
        LABEL,
        WEIGHT,
        UNIT,
        TIME,
        POSITION,
        GROUP,
        *map(table.find, settings.drop),
    }
    features = [name for name in table.names if name not in left_out]
    wanted = dict.fromkeys([*features, *filter(None, [roles.label, roles.time])])
    sample, rows = take_sample(part.rows for part in table.batches(wanted))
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
        plan = Planner(sample, labels, kinds, settings, needed).plan(features, roles)
    say("\n".join([f"{table.data}: {rows:,} rows", *plan.describe()]))
    return plan


def require_enough(rows: int, source: str) -> None:
    if rows < FEWEST_ROWS:
        raise InputError(f"{source} has too few rows: {rows:,}, where at least {FEWEST_ROWS} are needed.")


def _given_roles(settings: DataSettings) -> dict[str, str]:
    return Roles(**settings.model_dump(include=set(Roles.model_fields))).columns


def _find_roles(table: Table, settings: DataSettings) -> Roles:
    found = {role: table.find(name) for role, name in _given_roles(settings).items()}
    names = [name for role, name in found.items() if role != "group" or name != found.get("unit")]
    if len(set(names)) < len(names):
        raise InputError("The label, time, unit, weight and position have to be different columns.")
    return Roles(**found, negative_rate=None if settings.negative_rate == 1 else settings.negative_rate)


def _given_plan(table: Table, settings: DataSettings, columns: Sequence[Column]) -> Plan:
    known = set(map(folded, table.names))
    for role in ("position", "group"):
        if (name := getattr(settings, role)) and folded(name) not in known:
            say(f"{table.data} has no column {name!r}, so its rows have no {role}.")
            settings = settings.model_copy(update={role: None})
    roles = _find_roles(table, settings)
    time = next((c for c in columns if c.kind == "time" and table.find(c.name) == roles.time), None)
    if roles.time and not time:
        sample, rows = take_sample(part.rows for part in table.batches([roles.time]))
        time = time_column(sample[roles.time], settings) if rows else None
    return Plan(tuple(columns), roles, time)


def labelled_batches(
    table: Table,
    plan: Plan,
    settings: DataSettings,
    carried: RawTypes | None = None,
    slices: Collection[str] = (),
) -> Iterator[pl.DataFrame]:
    """`slices` are columns that come along as text, if they are no features."""
    carried, features = carried or {}, {folded(column.name) for column in plan.columns}
    sliced = [table.find(name) for name in slices if folded(name) not in features]
    roles, names = plan.roles, [column.name for column in plan.columns]
    wanted = dict.fromkeys([*names, *roles.columns.values(), *carried, *sliced])
    labels, numbers = LabelReader(), NumberReader(plan.decimal or settings.decimal)
    numeric = _numeric(plan.columns) + ([roles.weight] if roles.weight else [])
    for where, raw, _ in table.batches(wanted):
        with _inside(where):
            frame = numbers.plain(raw, numeric)
            conformed = conform(frame, plan.columns)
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
                about[UNIT] = _ids(raw[roles.unit])
            if roles.position:
                about[POSITION] = (read_positions(frame[roles.position]) - plan.first_position).clip(0)
            if roles.group and GROUP in role_columns(roles, plan.columns):
                about[GROUP] = _ids(raw[roles.group])
            about |= {slice_column(name): _ids(raw[name]) for name in sliced}
            if plan.time in plan.columns:
                about[TIME] = conformed[plan.time.name]
            elif plan.time:
                about[TIME] = conform_series(frame[plan.time.name], plan.time)
        rows = pl.DataFrame([conformed[name] for name in names]).with_columns(**about)
        yield rows.with_columns(weighted_up(roles.negative_rate)) if roles.negative_rate else rows


def _ids(series: pl.Series) -> pl.Series:
    return conform_series(series, Column(series.name, "id")).replace("", None)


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
