"""A batch's labelled rows, and what they add to the versions' totals and to the watch on the feed."""

import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.checkpoint import Progress
from secateur.labelling.feed.counts import FeedCounter, witness
from secateur.labelling.feed.odd_values import oddest_column
from secateur.labelling.impressions import label_rows, top_k_agreement
from secateur.labelling.join import Joined
from secateur.labelling.labelled import score_column
from secateur.monitoring.figures import Totals
from secateur_core.home.rollout import Rollout
from secateur_core.journal.reader import ValuesOf, scored_rows
from secateur_core.settings.loop import LoopSettings

_AGREEMENT_MEMORY = 0.9


class Outcomes:
    def __init__(self, catalogue: Catalogue, settings: LoopSettings, slot: float) -> None:
        self._catalogue, self._settings, self._counter = catalogue, settings, FeedCounter(slot)

    def label(self, joined: Joined, values_of: ValuesOf, state: Progress) -> pl.DataFrame:
        parts, catalogue = [], self._catalogue
        for requests in joined.requests.with_row_index("request").partition_by("revision"):
            rollout = catalogue.revision(requests["revision"][0])
            picks = joined.picks.filter(pl.col("request").is_in(requests["request"].cast(pl.Int64).implode()))
            known, features = scored_rows(
                joined.requests, picks, catalogue.schema(rollout.incumbent).columns, values_of
            )
            rows = label_rows(known, features, rollout, catalogue)
            self._watch_feed(requests, rows.with_columns(__of_request__=known["request"]), rollout, state)
            for (version,), answered in requests.group_by("version"):
                totals = state.totals.setdefault(version, Totals())
                self._add(totals, version, answered)
                agreement = top_k_agreement(answered.drop("request"), version, rollout, catalogue, values_of)
                if agreement is not None:
                    before = agreement if totals.top_k_agreement is None else totals.top_k_agreement
                    totals.top_k_agreement = _AGREEMENT_MEMORY * before + (1 - _AGREEMENT_MEMORY) * agreement
            parts += [rows] if rows.height else []
        return pl.concat(parts, how="diagonal_relaxed") if parts else pl.DataFrame()

    def _watch_feed(
        self, requests: pl.DataFrame, rows: pl.DataFrame, rollout: Rollout, state: Progress
    ) -> None:
        arm, settings = witness(rollout), self._settings
        odd = oddest_column(rows, self._catalogue.usual_values(rollout.incumbent))
        score = pl.col(score_column(arm))
        predicted = (
            rows.select(score, request=pl.col("__of_request__").cast(pl.UInt32), odd=odd)
            .group_by("request")
            .agg(predicted=score.sum(), predicted_unclicked=(-score).log1p().sum().exp(), odd=pl.mean("odd"))
        )
        requests = requests.filter(assigned=arm).join(
            predicted, on="request", how="left", maintain_order="left"
        )
        for span, slot in self._counter.count(
            requests.with_columns(pl.col(predicted.columns[1:]).fill_null(0))
        ):
            state.feed.observe(slot, span, settings.attribution_window, settings.period, odd.name)
            if state.feed.unjudged_since is None:
                self._counter.forget_units()

    def _add(self, totals: Totals, version: str, requests: pl.DataFrame) -> None:
        sums = requests.select((pl.col("impressions", "clicks", "rows") / pl.col("probability")).sum())
        impressions, clicks, rows = sums.row(0)
        figures = self._catalogue.manifest(version).figures
        totals.impressions += impressions
        totals.clicks += clicks
        saved_ms = figures.latency_ms * max(figures.speedup - 1, 0)
        totals.cpu_saved_seconds += rows / figures.latency_rows * saved_ms / 1000
