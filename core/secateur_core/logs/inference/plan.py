"""What each column of a log is for, decided from a sample and the settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column, ColumnKind
from secateur_core.home.manifest import Roles
from secateur_core.logs.inference.kinds import infer_column
from secateur_core.logs.inference.leaks import leak_in
from secateur_core.logs.inference.roles import (
    comes_back,
    dates_back,
    event_time,
    is_period_of,
    is_position,
    names_requests,
)
from secateur_core.logs.inference.sequences import holds_records, sequence_column, vector_column
from secateur_core.logs.inference.times import inferred_time, time_column
from secateur_core.logs.names import listed
from secateur_core.logs.numbers import NumberReader
from secateur_core.settings.data import DataSettings

_TITLES = {"id": "ids", "quantity": "quantities", "time": "times", "list": "lists", "vector": "vectors"}


@dataclass(frozen=True)
class Plan:
    columns: tuple[Column, ...]
    roles: Roles
    time: Column | None
    """How the time is read, whether or not it is a feature."""
    notices: tuple[str, ...] = ()
    decimal: str | None = None
    first_position: int = 0

    def describe(self) -> list[str]:
        lines = [", ".join(f"{role} {name!r}" for role, name in self.roles.columns.items())]
        groups = {title: [c.name for c in self.columns if c.kind == kind] for kind, title in _TITLES.items()}
        groups["ids that are read as quantities too"] = [c.name for c in self.columns if c.ordered]
        groups["times whose age counts"] = [c.name for c in self.columns if c.dates_back]
        lines += [f"{title}: {listed(names, most=len(names))}" for title, names in groups.items() if names]
        if rate := self.roles.negative_rate:
            lines.append(f"each non-click stands for {1 / rate:.3g}")
        return [f"  {line}" for line in (*lines, *self.notices)]


class Planner:
    def __init__(
        self,
        sample: pl.DataFrame,
        labels: np.ndarray,
        kinds: Mapping[str, ColumnKind],
        settings: DataSettings,
        needed: Collection[str],
    ) -> None:
        """`kinds` are the user's own decisions. Neither those columns nor the `needed` ones are dropped."""
        self._sample, self._labels, self._kinds, self._settings = sample, labels, kinds, settings
        self._kept = {*kinds, *needed}
        self._notices: list[str] = []
        self._conformed: dict[Column, pl.Series] = {}

    def plan(self, features: Sequence[str], roles: Roles) -> Plan:
        free = [name for name in features if name not in self._kept and name not in roles.columns.values()]
        position = roles.position or next((name for name in free if is_position(self._sample[name])), None)
        if position and position not in self._kept:
            self._notices.append(f"{position!r} is no feature: its bias is learnt, and requests leave it out")
            features = [name for name in features if name != position]
        nested = [name for name in features if name not in self._kinds and holds_records(self._sample[name])]
        self._notices += [f"dropped {name!r}: it holds nested records" for name in nested]
        numbers = NumberReader(self._settings.decimal)
        columns = self._columns([name for name in features if name not in nested], roles, numbers)
        columns = [column for column in columns if self._is_of_use(column, roles)]
        if roles.time:
            time: Column | None = time_column(
                numbers.plain(self._sample, [roles.time])[roles.time], self._settings
            )
        else:
            time = event_time(self._sample, columns)
        columns, request = self._without_requests(self._beside(time, columns), roles, time)
        if not columns:
            raise InputError(f"No column is left to learn from. {'; '.join(self._notices)}".strip())
        found = {"time": time and time.name, "position": position, "group": roles.group or request}
        return Plan(
            tuple(columns), roles.model_copy(update=found), time, tuple(self._notices), numbers.decimal
        )

    def _columns(self, names: Sequence[str], roles: Roles, numbers: NumberReader) -> list[Column]:
        """Lists come first, or their commas would be taken for those of numbers."""
        settings, kinds = self._settings, dict(self._kinds)
        implied: list[tuple[str | None, ColumnKind]] = [
            (roles.time, "time"),
            (roles.unit, "id"),
            (roles.group, "id"),
        ]
        kinds = {name: kind for name, kind in implied if name} | kinds
        found: dict[str, Column | None] = {}
        for name in names:
            series, kind = self._sample[name], kinds.get(name)
            if kind == "vector":
                found[name] = vector_column(series)
            elif kind in ("list", None) and (column := sequence_column(series, settings, known=bool(kind))):
                found[name] = (None if kind else inferred_time(series, settings)) or column
        singles = [name for name in names if name not in found]
        self._sample = numbers.plain(self._sample, [name for name in singles if kinds.get(name) != "id"])
        for name in singles:
            series, kind = self._sample[name], kinds.get(name)
            if kind == "time":
                found[name] = time_column(series, settings)
            else:
                found[name] = Column(name, kind) if kind else infer_column(series, self._labels, settings)
        return [column for name in names if (column := found[name])]

    def _cells(self, column: Column) -> pl.Series:
        if column not in self._conformed:
            self._conformed[column] = conform_series(self._sample[column.name], column)
        return self._conformed[column]

    def _is_of_use(self, column: Column, roles: Roles) -> bool:
        if column.name in self._kinds:
            return True
        cells = self._cells(column)
        # In a sample of a long log, a request's other rows are seldom drawn.
        is_request = column.kind == "id" and names_requests(cells, None) and cells.n_unique() > 1
        if column.name not in self._kept and not is_request and (reason := _why_useless(cells, column)):
            self._notices.append(f"dropped {column.name!r}: {reason}")
            return False
        if column.kind == "id" and (odd := _oddly_spelled(cells)):
            self._notices.append(
                f"{column.name!r} has ids such as {odd[:60]!a}, which a request has to spell alike"
            )
        if not is_request and (leak := leak_in(cells, self._labels)):
            raise InputError(
                f"Column {column.name!r} gives the label {roles.label!r} away: {leak}. If it is only known "
                "afterwards, leave it out with --drop. To keep it, name it in data.columns."
            )
        return True

    def _beside(self, time: Column | None, columns: Sequence[Column]) -> list[Column]:
        """With each further time dropped, or marked if it dates back."""
        kept, shown = [], self._cells(time) if time else None
        for column in columns:
            if column.kind != "time" or (time and column.name == time.name):
                kept.append(column)
            elif (
                shown is not None
                and column.name not in self._kept
                and is_period_of(self._cells(column), shown)
            ):
                self._notices.append(f"dropped {column.name!r}: it only repeats {shown.name!r}")
            else:
                kept.append(
                    msgspec.structs.replace(column, dates_back=dates_back(self._cells(column), shown))
                )
        return kept

    def _without_requests(
        self, columns: Sequence[Column], roles: Roles, time: Column | None
    ) -> tuple[list[Column], str | None]:
        """Also returns the name of the id with the fewest rows to a value, of those that have several."""
        times, sizes, kept = self._cells(time) if time else None, {}, []
        for column in columns:
            is_free = column.kind == "id" and column.name not in {*self._kept, roles.unit}
            cells = self._cells(column)
            if is_free and (
                names_requests(cells, times) or (column.name == roles.group and not comes_back(cells, times))
            ):
                self._notices.append(f"{column.name!r} is no feature: it names a request")
                if cells.n_unique() < len(cells):
                    sizes[column.name] = cells.n_unique()
            else:
                kept.append(column)
        return kept, max(sizes, key=sizes.__getitem__, default=None)


def _why_useless(cells: pl.Series, column: Column) -> str | None:
    distinct = cells.n_unique()
    if distinct == 1:
        return "it is constant"
    if distinct == len(cells) and column.kind == "id":
        return "it is different in every row"
    return None


def _oddly_spelled(ids: pl.Series) -> str | None:
    """With spaces around it, a no-break space, or accents as characters of their own."""
    plain = ids.str.strip_chars().str.replace_all("\u00a0", " ", literal=True).str.normalize("NFC")
    return next(iter(ids.filter(ids != plain).head(1)), None)
