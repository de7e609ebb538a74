"""The rows that a refresh learns from."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl
from scipy.special import expit

from secateur.labelling.exclusions import without
from secateur.labelling.labelled import list_labelled, with_role_columns
from secateur.labelling.unit_weights import with_capped_units
from secateur.upkeep.refresh.learner import TRAINED_ON
from secateur.upkeep.training_rows import read_conformed, trained_until
from secateur_core.features.schema import Column
from secateur_core.home.manifest import Manifest
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry
from secateur_core.logs.splits import LABEL, POSITION, TIME, UNIT, WEIGHT
from secateur_core.quality.levels import position_offsets, shift_to_mean
from secateur_core.quality.metrics import logits_of

MOST_STORED_ROWS, MOST_NEW_ROWS = 1_000_000, 3_000_000
_POSITIONS = pl.Schema({POSITION: pl.Int16()})


def _lesson(columns: Sequence[Column]) -> pl.Expr:
    return pl.selectors.by_name(
        *(column.name for column in columns), LABEL, WEIGHT, UNIT, TIME, POSITION
    ).as_expr()


def where_shown(scores: np.ndarray, rows: pl.DataFrame, bias: Sequence[float]) -> np.ndarray:
    """Scores with their rows' position bias, which a learner then does not credit to the rows' ids."""
    if not (bias and POSITION in rows.columns):
        return scores
    logits = logits_of(scores) + position_offsets(rows[POSITION].fill_null(-1).to_numpy(), bias)
    weights = rows[WEIGHT].to_numpy()
    return expit(logits + shift_to_mean(logits, float(np.average(scores, weights=weights)), weights))


def stored_rows(registry: Registry, version: Manifest) -> pl.DataFrame:
    """The newest of the rows stored with its parent: first those that it trained on, then the rest."""
    parent = registry.manifest(version.dense_version)
    if parent.roles is None:
        return pl.DataFrame(schema={TIME: pl.Float64})
    splits, time = (
        registry.splits(parent),
        pl.col(TIME).fill_null(parent.created).clip(upper_bound=parent.created),
    )
    # A child of an older parent has trained on that parent's held-out rows too.
    held_out_seen = (
        pl.col(TIME) <= trained_until(version)
        if trained_until(version) > trained_until(parent)
        else pl.lit(False)
    )
    rows = pl.concat(
        with_role_columns(frame, _POSITIONS)
        .select(_lesson(splits.columns))
        .with_columns(time)
        .with_columns(seen.alias(TRAINED_ON))
        for frame, seen in (
            (splits.train, pl.lit(True)),
            (splits.valid, held_out_seen),
            (splits.test, held_out_seen),
        )
    )
    order = [~pl.col(TRAINED_ON), pl.col(TIME)]
    return rows.top_k(MOST_STORED_ROWS, by=order).sort(order).collect(engine="streaming")


def new_rows(
    registry: Registry,
    columns: Sequence[Column],
    labelled: Span,
    ingested: Iterable[str],
    *,
    after: float,
    excluded: Sequence[Span],
    undone: Sequence[Span],
    period: float,
) -> pl.DataFrame:
    """The impressions of a span and the rows of some ingested files, in the order of time; a sample if many.

    Only rows later than `after` count. `undone` spans, unlike `excluded` ones, leave ingested rows alone.
    """
    since, until = max(labelled[0], after), labelled[1]
    files = [file.key for file in list_labelled(registry, since - period, until) if file.end > since]
    served = (
        without(rows, undone).filter(pl.col(TIME).is_between(since, until, closed="left"))
        for rows in read_conformed(registry, files, columns, _POSITIONS)
    )
    parts, stride = list[pl.DataFrame](), 1
    for source in (served, read_conformed(registry, ingested, columns, _POSITIONS)):
        for rows in source:
            rows = without(rows, excluded).filter(pl.col(TIME) > after).select(_lesson(columns))
            parts.append(rows.gather_every(stride))
            if sum(map(len, parts)) > MOST_NEW_ROWS:
                parts, stride = [part.gather_every(2) for part in parts], 2 * stride
    if not any(map(len, parts)):
        return pl.DataFrame()
    rows = pl.concat(parts, rechunk=True).sort(TIME, maintain_order=True)
    return with_capped_units(rows, period).with_columns(pl.lit(False).alias(TRAINED_ON))
