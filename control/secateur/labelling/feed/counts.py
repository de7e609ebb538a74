"""Turns matured requests into the counts that the feed watch judges."""

import polars as pl

from secateur.labelling.feed.watch import Counts
from secateur.labelling.impressions import unit_of
from secateur_core.home.refreshes import Span
from secateur_core.home.rollout import Rollout

_WHOLE_REQUESTS = 3
"""A unit's later requests count for less and less, and all of them for three times this at most."""


def witness(rollout: Rollout) -> str:
    """The arm whose feedback speaks for the feed. A candidate's falling clicks are its own affair."""
    shares = rollout.shares
    return (
        rollout.incumbent if shares.get(rollout.incumbent, 0) >= 0.1 else max(shares, key=shares.__getitem__)
    )


class FeedCounter:
    """Remembers the units since the last verdict, or a bot alone at night would look like a dead feed."""

    def __init__(self, slot: float) -> None:
        self._slot = slot
        self._earlier = pl.DataFrame(schema={"unit": pl.String, "earlier": pl.UInt32})

    def forget_units(self) -> None:
        self._earlier = self._earlier.clear()

    def count(self, requests: pl.DataFrame) -> list[tuple[Span, Counts]]:
        """For each slot of time: its first and last request, and its counts."""
        numbered = (
            requests.with_columns(unit=unit_of(requests))
            .join(self._earlier, on="unit", how="left", maintain_order="left")
            .with_columns(number=pl.col("earlier").fill_null(0) + pl.col("unit").cum_count().over("unit"))
        )
        counted_now = numbered.select("unit", earlier="number")
        self._earlier = pl.concat([self._earlier, counted_now]).group_by("unit").max()
        weight = (_WHOLE_REQUESTS / pl.col("number")).clip(upper_bound=1) ** 1.5
        counted = {
            "requests": pl.lit(1),
            "shown": pl.col("shown") > 0,
            "clicked": pl.col("clicks") > 0,
            "clicks": pl.col("clicks"),
            "predicted": pl.col("predicted"),
            "impressions": pl.col("impressions"),
            "unclicked": (pl.col("shown") > 0) & (pl.col("clicks") == 0),
            "predicted_unclicked": pl.col("predicted_unclicked"),
            "odd": pl.col("odd"),
        }
        slots = (
            numbered.with_columns(weight=weight)
            .group_by(slot=pl.col("time") // self._slot)
            .agg(
                pl.col("time").min().alias("first"),
                pl.col("time").max().alias("last"),
                *((pl.col("weight") * value).sum().alias(name) for name, value in counted.items()),
            )
        )
        return [
            ((first, last), Counts(*counts)) for _, first, last, *counts in slots.sort("slot").iter_rows()
        ]
