"""What each column of a log is for, decided from a sample and the settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column, ColumnKind
from secateur_core.home.manifest import Roles
from secateur_core.logs.kinds import infer_column, is_rising, time_column
from secateur_core.logs.names import listed
from secateur_core.logs.sample import own_random
from secateur_core.quality.metrics import auc
from secateur_core.settings.data import DataSettings

_GIVEAWAY_AUC = 0.999


@dataclass(frozen=True)
class Plan:
    columns: tuple[Column, ...]
    roles: Roles
    time: Column | None
    """How the time is read, whether or not it is a feature."""
    notices: tuple[str, ...] = ()
    decimal: str | None = None

    def describe(self) -> list[str]:
        roles = (f"{role} {name!r}" for role, name in self.roles.model_dump().items() if name)
        lines = [f"  {', '.join(roles)}"]
        for kind, title in {"id": "ids", "quantity": "quantities", "time": "times", "list": "lists"}.items():
            if names := [column.name for column in self.columns if column.kind == kind]:
                lines.append(f"  {title}: {listed(names, most=len(names))}")
        return [*lines, *(f"  {notice}" for notice in self.notices)]


def make_plan(
    sample: pl.DataFrame,
    labels: np.ndarray,
    features: Sequence[str],
    roles: Roles,
    kinds: Mapping[str, ColumnKind],
    settings: DataSettings,
    needed: Collection[str] = (),
) -> Plan:
    """`kinds` holds the user's own decisions, by the table's spelling of each name. No `needed` column is
    dropped."""
    columns, notices = [], []
    for name in features:
        series, kind = sample[name], kinds.get(name)
        if series.dtype == pl.Struct and not kind:
            notices.append(f"dropped {name!r}: it holds nested records")
            continue
        if kind == "time" or (name == roles.time and not kind):
            column = time_column(series, settings)
        elif kind or name == roles.unit:
            column = Column(name, kind or "id", settings.list_separator)
        else:
            column = infer_column(series, labels, settings)
        cells = conform_series(series, column)
        if not kind and name not in needed and (reason := _why_useless(cells, column)):
            notices.append(f"dropped {name!r}: {reason}")
            continue
        if not kind and _gives_label_away(cells, labels):
            raise InputError(
                f"Column {name!r} gives the label {roles.label!r} away: it alone tells clicks from other "
                "rows. If it is only known afterwards, leave it out with --drop. To keep it, name it in "
                "data.columns."
            )
        columns.append(column)
    if not columns:
        raise InputError(f"No column is left to learn from. {'; '.join(notices)}".strip())
    time = time_column(sample[roles.time], settings) if roles.time else _event_time(sample, columns)
    return Plan(tuple(columns), roles.model_copy(update={"time": time and time.name}), time, tuple(notices))


def _why_useless(cells: pl.Series, column: Column) -> str | None:
    distinct = cells.n_unique()
    if distinct == 1:
        return "it is constant"
    if distinct == len(cells) and column.kind == "id":
        return "it is different in every row"
    return None


def _gives_label_away(cells: pl.Series, labels: np.ndarray) -> bool:
    # A handful of clicks can fall on one side by chance.
    if min(labels.sum(), len(labels) - labels.sum()) < 20:
        return False
    if cells.dtype == pl.Float64:
        ordered = auc(labels, cells.fill_null(-np.inf).to_numpy())
        if max(ordered, 1 - ordered) > _GIVEAWAY_AUC:
            return True
        cells = cells.fill_null(-np.inf)
    # Click rates are learnt on one half and judged on the other, or any rare id would seem to tell.
    first = own_random("halves").random(len(labels)) < 0.5
    rows = pl.DataFrame({"value": cells, "label": labels})
    rates = rows.filter(first).group_by("value").agg(rate=pl.col("label").mean())
    judged = rows.filter(~first).join(rates, on="value", how="left")
    return auc(judged["label"].to_numpy(), judged["rate"].fill_null(labels.mean()).to_numpy()) > _GIVEAWAY_AUC


def _event_time(sample: pl.DataFrame, columns: Sequence[Column]) -> Column | None:
    """Of several time columns, the one that says when a row was shown: in order, and later than a sign-up."""
    candidates = {}
    for column in columns:
        if column.kind == "time":
            seconds = conform_series(sample[column.name], column).drop_nulls().to_numpy()
            if len(seconds) >= 0.99 * sample.height:
                candidates[column] = is_rising(seconds), np.median(seconds)
    return max(candidates, key=candidates.__getitem__, default=None)
