"""A simulated shop whose pages were ordered by some earlier ranker, and whose true click rates are known."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit

USERS, ITEMS, KINDS, CANDIDATES, SHOWN = 2_000, 300, 8, 20, 8

LOGGERS = {
    "random": (0, 0, 1),
    "by popularity": (0, 1, 0.4),
    "half right": (1, 0.7, 0.5),
    "nearly right": (1, 0, 0.5),
}
"""How much an earlier ranker went by the truth, by a prejudice for each item, and by chance."""


@dataclass(frozen=True)
class Shop:
    seed: int
    logger: str = "half right"

    def candidates(self, random: np.random.Generator, pages: int) -> pl.DataFrame:
        """With each row's `relevance`: its chance of a click at the top of a page."""
        world = np.random.default_rng(self.seed)
        appeal, prejudice = world.normal(0, 0.6, ITEMS), world.normal(0, 1, ITEMS)
        taste = world.normal(0, 0.5, (KINDS, KINDS))
        users = random.integers(USERS, size=pages).repeat(CANDIDATES)
        items = random.integers(ITEMS, size=len(users))
        logits = -1.5 + appeal[items] + taste[users % KINDS, items % KINDS]
        signals = logits, prejudice[items], random.normal(size=len(users))
        names = {"user": users, "segment": users % KINDS, "item": items, "category": items % KINDS}
        return pl.DataFrame(names).select(
            *(pl.format(name[0] + "{}", name).alias(name) for name in names),
            request_id=pl.Series(np.arange(pages).repeat(CANDIDATES)),
            relevance=pl.Series(expit(logits)),
            logged=pl.Series(np.dot(LOGGERS[self.logger], signals)),
        )

    def log(self, random: np.random.Generator, pages: int) -> pl.DataFrame:
        """A row is looked at with a chance that falls with its position."""
        position = pl.col("logged").rank("ordinal", descending=True).over("request_id").alias("position")
        rows = self.candidates(random, pages).with_columns(position).filter(pl.col("position") <= SHOWN)
        chances = rows["relevance"].to_numpy() / rows["position"].to_numpy() ** 0.8
        return rows.drop("relevance", "logged").with_columns(click=random.random(len(rows)) < chances)


def top_pick_rate(candidates: pl.DataFrame, scores: np.ndarray) -> float:
    picks = scores.reshape(-1, CANDIDATES).argmax(1)
    return float(
        candidates["relevance"].to_numpy().reshape(-1, CANDIDATES)[np.arange(len(picks)), picks].mean()
    )
