"""Parts of the held-out rows that are judged by themselves, since a mean can hide them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.schema import Column
from secateur_core.home.manifest import SliceLoss
from secateur_core.logs.names import find_name
from secateur_core.logs.splits import slice_column
from secateur_core.quality.bounds import LEAST_EVENTS, PairedLoss
from secateur_core.quality.outcomes import Outcomes

SLICE_BUDGETS, FALSE_ALARMS = 2, 0.05
"""A slice fails if it is shown to lose this many budgets. All slices share that chance of an error."""
MOST_VALUES = 200
_FEW_NUMBERS, _BANDS = 20, 5

Slices = dict[str, np.ndarray]


def cold_slices(unseen: Mapping[str, np.ndarray]) -> Slices:
    """From each column's mask of the rows with an id that the parent does not know."""
    masks = {f"unseen {name}": mask for name, mask in unseen.items() if mask.any()}
    if len(masks) > 1:
        masks["several unseen ids"] = np.sum(list(masks.values()), 0) > 1
    return {name: np.flatnonzero(mask) for name, mask in masks.items() if mask.any()}


def sliceable(names: Sequence[str], columns: Sequence[Column]) -> dict[str, Column]:
    """Of a frame with these names: what it can be sliced by, and the column that has each one's values."""
    prefix, _, suffix = slice_column("\0").partition("\0")
    apart = {
        name[len(prefix) : -len(suffix)]: Column(name, "id") for name in names if name.startswith(prefix)
    }
    return {column.name: column for column in columns if column.kind != "vector"} | apart


def value_slices(rows: pl.DataFrame, columns: Sequence[Column], wanted: Sequence[str]) -> Slices:
    known = sliceable(rows.columns, columns)
    try:
        names = [find_name(name, list(known), "The parent's log") for name in wanted]
    except InputError as error:
        raise InputError(f"Cannot slice the rows. {error}") from None
    return {
        title: part for name in names for title, part in _by_value(name, rows[known[name].name], known[name])
    }


def _by_value(name: str, cells: pl.Series, column: Column) -> Iterator[tuple[str, np.ndarray]]:
    """A quantity is cut into bands, a list is in the slice of each of its ids, and rare values share one."""
    if cells.dtype.is_float() and cells.n_unique() > _FEW_NUMBERS:
        numbers = cells.to_numpy()
        edges = np.unique(np.nanquantile(numbers, np.linspace(0, 1, _BANDS + 1)[:-1], method="lower"))
        bands = pl.Series([f"from {edge:.10g}" for edge in edges]).gather(
            edges.searchsorted(numbers, "right") - 1
        )
        cells = bands.zip_with(cells.is_not_null(), pl.Series([""]))
    values = cells.cast(pl.String).fill_null("").alias("value").to_frame().with_row_index()
    if column.kind == "list":
        values = values.with_columns(pl.col("value").str.split(column.separator).list.unique())
        values = values.explode("value", empty_as_null=True)
    parts = values.group_by("value").agg("index", pl.len()).sort("len", "value", descending=[True, False])
    for value, rows in zip(parts["value"].head(MOST_VALUES), parts["index"], strict=False):
        yield f"{name}: {value or '(empty)'}", rows.to_numpy()
    if parts.height > MOST_VALUES:
        yield f"{name}: (all rarer values)", parts["index"][MOST_VALUES:].explode().unique().to_numpy()


def judge_slices(
    outcomes: Outcomes, parent: np.ndarray, candidate: np.ndarray, budget: float
) -> tuple[SliceLoss, ...]:
    """A slice without both classes has no loss."""
    losses = {
        name: PairedLoss.of(outcomes.part(rows), parent[rows], candidate[rows])
        for name, rows in outcomes.slices.items()
    }
    tested = sum(each.events >= LEAST_EVENTS for each in losses.values())
    found = []
    for name, each in losses.items():
        lower = each.lower_bound(1 - FALSE_ALARMS / tested) if each.events >= LEAST_EVENTS else None
        found.append(
            SliceLoss(
                name=name,
                rows=len(each.outcomes),
                clicks=int(each.outcomes.labels.sum()),
                loss=each.loss.value if each.events else None,
                lower_bound=lower,
                failed=lower is not None and lower > SLICE_BUDGETS * budget,
            )
        )
    return tuple(found)
