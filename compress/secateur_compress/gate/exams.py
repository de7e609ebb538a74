"""Held-out rows, with all that the gate asks about them."""

from dataclasses import dataclass, replace

import polars as pl

from secateur_core.errors import InputError
from secateur_core.features.encoder import Encoder
from secateur_core.home.manifest import Roles, Target
from secateur_core.logs.splits import GROUP, LABEL, WEIGHT, Splits, codes_of
from secateur_core.quality.outcomes import Outcomes
from secateur_core.quality.slices import cold_slices, value_slices

_LEAST_CLUSTERS, _LEAST_EQUAL_CLUSTERS = 30, 5
"""A column with fewer values, or with a few that have most rows, names kinds of traffic that will recur."""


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
        slices = cold_slices(encoder.unseen_rows(frame)) | value_slices(frame, splits.columns, target.slices)
        ids = {column.name: frame[column.name] for column in splits.columns if column.kind == "id"}
        ids |= {splits.roles.group or GROUP: frame[GROUP]} if GROUP in frame.columns else {}
        suspects = {
            name: codes_of(values.replace("", None))
            for name, values in ids.items()
            if outcomes.units is None and _may_cluster(values)
        }
        return HeldOut(frame, replace(outcomes, suspects=suspects, slices=slices))


def _may_cluster(values: pl.Series) -> bool:
    counts = values.filter(values != "").unique_counts().to_numpy().astype(float)
    enough = len(counts) >= _LEAST_CLUSTERS and len(values) ** 2 >= _LEAST_EQUAL_CLUSTERS * (counts @ counts)
    return bool(enough and counts.max() > 1)
