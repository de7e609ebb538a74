"""Held-out rows, with all that the gate asks about them."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.encoder import Encoder
from secateur_core.home.manifest import Roles, Target
from secateur_core.logs.names import folded, names_units
from secateur_core.logs.splits import GROUP, LABEL, WEIGHT, Splits, codes_of
from secateur_core.quality.outcomes import Outcomes
from secateur_core.quality.slices import cold_slices, value_slices

_LEAST_CLUSTERS = 30
"""A column with fewer values names kinds of traffic that will recur."""
_PLACEHOLDER_SHARE = 0.25
"""An id with this share of the rows stands for all that have none."""


@dataclass(frozen=True)
class HeldOut:
    """A validation or test split, as raw rows."""

    frame: pl.DataFrame
    outcomes: Outcomes

    @staticmethod
    def collect(rows: pl.LazyFrame, name: str, roles: Roles | None = None) -> "HeldOut":
        frame = rows.collect()
        if frame.filter(pl.col(WEIGHT) > 0)[LABEL].n_unique() < 2:
            raise InputError(f"The {name} rows need both clicks and non-clicks. Give a longer log.")
        return HeldOut(frame, Outcomes.of(frame, roles))

    def for_the_gate(self, splits: Splits, target: Target, encoder: Encoder) -> "HeldOut":
        """`encoder` is the parent's, and says which ids are unseen."""
        frame, outcomes = self.frame, replace(self.outcomes, metric=target.metric)
        outcomes.require_groups()
        clusters = self.clusters(splits)
        people = {folded(name) for name in (splits.roles.unit, *filter(names_units, clusters)) if name}
        if people.intersection(map(folded, target.slices)):
            raise InputError("Users cannot be slices: the report would name people, and judge none of them.")
        unseen = encoder.unseen_rows(frame)
        slices = cold_slices(unseen) | value_slices(frame, splits.columns, target.slices)
        suspects = {} if outcomes.units is not None else clusters
        if any(map(names_units, suspects)):
            # Beside its users, the ids that a model knows and will meet again are its world, and no sample.
            known = {name for name, rows in unseen.items() if rows.mean() < 0.5 and not names_units(name)}
            suspects = {name: codes for name, codes in suspects.items() if name not in known}
        return HeldOut(frame, replace(outcomes, suspects=suspects, slices=slices))

    def clusters(self, splits: Splits) -> dict[str, np.ndarray]:
        """The codes of each column by which the rows may cluster."""
        frame = self.frame
        ids = {column.name: frame[column.name] for column in splits.columns if column.kind == "id"}
        ids |= {splits.roles.group or GROUP: frame[GROUP]} if GROUP in frame.columns else {}
        known = {name: _without_placeholders(values) for name, values in ids.items()}
        return {name: codes_of(values) for name, values in known.items() if _may_cluster(values)}


def _without_placeholders(values: pl.Series) -> pl.Series:
    value = pl.first()
    return (
        values.to_frame()
        .select(pl.when(value != "", pl.len().over(value) < _PLACEHOLDER_SHARE * len(values)).then(value))
        .to_series()
    )


def _may_cluster(values: pl.Series) -> bool:
    return _LEAST_CLUSTERS <= values.drop_nulls().n_unique() < values.count()
