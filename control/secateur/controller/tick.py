"""One model's controller: label what has matured, measure, move the rollout, and refresh."""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.feed.watch import Outage
from secateur.labelling.labeller import Labeller
from secateur.monitoring.comparison import Experiment, compare, smallest_hashes, tallies_by_period
from secateur.monitoring.excluded_rows import ExcludedRows
from secateur.monitoring.figures import (
    Comparison,
    PeriodQuality,
    Quality,
    Snapshot,
    load_snapshot,
    save_snapshot,
)
from secateur.monitoring.limits import budget_of, limits_of
from secateur.monitoring.live_quality import assess
from secateur.monitoring.periods import PeriodSummaries
from secateur.monitoring.refresh_effect import refresh_effect
from secateur.monitoring.summary import Summary, heavy_units
from secateur.rollouts import transitions
from secateur.rollouts.policy import Decision, carry_out, decide, refresh_harm
from secateur.upkeep.refresh.job import Refresher
from secateur_core.home.manifest import Manifest
from secateur_core.home.refreshes import Span
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import BUCKETS, Rollout
from secateur_core.quality.outcomes import metric_title
from secateur_core.settings import Settings
from secateur_core.settings.loop import DAY

HISTORY_PERIODS = 120
_FEW_REQUESTS = 1_000
"""A share is of at least this many, so that a few trials of an example raise no alarm."""


class Controller:
    """After an error, make a new one. `before_commit` raises if this process is no longer in charge."""

    def __init__(
        self, registry: Registry, settings: Settings, before_commit: Callable[[], None] = lambda: None
    ) -> None:
        self.registry, self.settings = registry, settings
        self._before_commit = before_commit
        self._incumbent: Manifest | None = None
        self._open()

    def _open(self) -> None:
        self.catalogue = Catalogue(self.registry)
        self.labeller = Labeller(self.catalogue, self.settings.loop, self._before_commit, self._drop_derived)
        self._open_derived()
        earlier = load_snapshot(self.registry)
        self._history = list(earlier.history) if earlier else []

    def _open_derived(self) -> None:
        self.periods = PeriodSummaries(self.catalogue, self.settings.loop)
        self.refresher = Refresher(self.catalogue, self.settings.loop)
        self._excluded_rows = ExcludedRows(self.registry)

    def _drop_derived(self, since: float) -> None:
        """All that was made from the labelled rows of this time and later."""
        self.periods.drop_from(since)
        self.catalogue.learners.drop_past(since)
        self._history = [point for point in self._history if point.start < since]
        self._open_derived()

    def _current_rollout(self) -> Rollout | None:
        """What has been read is read again if the model, or a revision, has been replaced under its name."""
        if (rollout := self.catalogue.log.latest()) is None:
            return None
        if self._incumbent and self.registry.has_replaced(self._incumbent):
            self._open()
        if self.catalogue.revision(rollout.revision) != rollout:
            self.catalogue.revision.cache_clear()
        self._incumbent = self.catalogue.manifest(rollout.incumbent)
        return rollout if self._incumbent.kind == "ranker" else None

    def tick(self, seconds: float = math.inf) -> Snapshot | None:
        """None while the model has no rollout, or is no ranker. `seconds` bounds the work on a backlog."""
        if (rollout := self._current_rollout()) is None:
            return None
        self.labeller.advance(seconds)
        state = self.labeller.state
        excluded = state.excluded(self.registry)
        changed = self.periods.catch_up(state.labelled_until, excluded, {*rollout.shares, *rollout.previous})
        self._redraw(rollout, changed)
        outage, recent = state.feed.broken_at(state.labelled_until), self.periods.recent(state.labelled_until)
        comparisons = self._compare(rollout)
        revised, decision = self._decide(rollout, comparisons, recent, outage.feed if outage else None)
        # If an operator got in first, the next tick starts from their revision.
        if revised and (committed := self.catalogue.log.commit(revised, rollout)):
            rollout, comparisons, decision = committed, self._compare(committed), None
        if (
            refreshed := self.refresher.keep_up(rollout, state)
        ) and refreshed.revision == rollout.revision + 1:
            rollout = refreshed
        snapshot = self._snapshot(rollout, comparisons, decision, outage, recent, excluded)
        save_snapshot(self.registry, snapshot)
        return snapshot

    def _decide(
        self,
        rollout: Rollout,
        comparisons: dict[str, Comparison],
        recent: list[Summary],
        broken_feed: str | None,
    ) -> tuple[Rollout | None, Decision | None]:
        loop, now = self.settings.loop, self.registry.clock()
        incumbent = self.catalogue.manifest(rollout.incumbent)
        budget, metric = budget_of(self.settings, incumbent), metric_title(incumbent.target.metric)
        if (effect := refresh_effect(rollout, recent)) and (
            harm := refresh_harm(effect, loop, budget, metric)
        ):
            evidence = {"evidence": msgspec.to_builtins(effect)}
            return transitions.fall_back(rollout, harm).model_copy(update=evidence), None
        if not rollout.ramp:
            return self._adjust_holdback(rollout), None
        seen = comparisons[rollout.ramp.candidate]
        decision = decide(rollout, seen, loop, budget, now, broken_feed, metric)
        return carry_out(rollout, decision, seen, now), decision

    def _compare(self, rollout: Rollout) -> dict[str, Comparison]:
        if not rollout.rivals:
            return {}
        summaries, health = self.periods.summaries.values(), self.labeller.state.health
        versions = {rollout.incumbent, *rollout.rivals}
        during = (
            {
                cell: tally
                for cell, tally in each.tallies.items()
                if cell.arms_revision >= rollout.salt_revision and versions.issuperset(cell.pair)
            }
            for each in summaries
        )
        keys = {arm: (rollout.arms_revision, arm) for arm in rollout.shares}
        kept = {
            arm: [each.units[key] for each in summaries if key in each.units] for arm, key in keys.items()
        }
        counted = health.arms if health.salt_revision == rollout.salt_revision else {}
        seen = Experiment(
            tallies_by_period([period for period in during if period]),
            {arm: smallest_hashes(*hashes) for arm, hashes in kept.items() if hashes},
            {arm: np.array(counts) for arm, counts in counted.items()},
        )
        return {rival: compare(rival, rollout, seen) for rival in rollout.rivals}

    def _adjust_holdback(self, rollout: Rollout) -> Rollout | None:
        if rollout.challengers or rollout.paused_at is not None:
            return None
        incumbent = self.catalogue.manifest(rollout.incumbent)
        parent = None if incumbent.has_stand_in else incumbent.parent
        wanted = self.settings.loop.holdback if parent else 0.0
        held = rollout.shares[rollout.holdback] if rollout.holdback else 0.0
        if abs(wanted - held) < 1 / BUCKETS:
            return None
        return transitions.hold_back(rollout, parent if wanted else None, wanted)

    def _assess(
        self, rollout: Rollout, versions: set[str], newest: int, alone: bool = False
    ) -> list[Quality]:
        parent, elders = self.catalogue.dense_version, self.catalogue.elders
        found = (
            assess(
                version,
                parent(version),
                elders(version, rollout),
                self.periods.summaries,
                newest,
                alone=alone,
            )
            for version in sorted(versions, key=lambda version: int(version[1:]))
        )
        return [quality for quality in found if quality]

    def _redraw(self, rollout: Rollout, changed: set[int]) -> None:
        number, summaries = self.periods.number, self.periods.summaries
        oldest = number(self.labeller.state.labelled_until) - HISTORY_PERIODS
        points = [
            point
            for point in self._history
            if oldest < number(point.start) and number(point.start) not in changed
        ]
        for period in changed & summaries.keys():
            qualities = self._assess(rollout, set(summaries[period].latencies), period, alone=True)
            points += [PeriodQuality(period * self.periods.seconds, each) for each in qualities]
        self._history = sorted(points, key=lambda point: point.start)

    def _snapshot(
        self,
        rollout: Rollout,
        comparisons: dict[str, Comparison],
        decision: Decision | None,
        outage: Outage | None,
        recent: list[Summary],
        excluded: list[Span],
    ) -> Snapshot:
        state, now = self.labeller.state, self.registry.clock()
        used = {*rollout.shares, *rollout.rivals, *map(self.catalogue.dense_version, rollout.shares)}
        problems = [text for version, text in self.catalogue.problems.items() if version in used]
        problems += self.periods.problems.values()
        return Snapshot(
            time=now,
            revision=rollout.revision,
            incumbent=rollout.incumbent,
            metric=metric_title(self.catalogue.manifest(rollout.incumbent).target.metric),
            labelled_until=state.labelled_until,
            lag=max(now - self.settings.loop.attribution_window - state.labelled_until, 0.0),
            limits=limits_of(self.settings, self.catalogue.manifest(rollout.incumbent)),
            qualities=tuple(
                self._assess(rollout, set(rollout.shares), self.periods.number(state.labelled_until))
            ),
            comparisons=tuple(comparisons.values()),
            history=tuple(self._history),
            totals={version: msgspec.structs.replace(totals) for version, totals in state.totals.items()},
            ignored_feedback=dict(state.ignored_feedback),
            books=self.labeller.books(self._excluded_rows.count(excluded, state.labelled_until)),
            gaps=tuple(msgspec.structs.replace(gap) for gap in state.gaps if gap.noticed > now - DAY),
            journal_chance=state.chance,
            clock_skew=self.labeller.arrivals.clocks.skew,
            reused_id_share=state.recent_reused / max(state.recent_requests, _FEW_REQUESTS),
            broken_feed=outage.feed if outage else None,
            odd_column=outage.column if outage else None,
            refresh=refresh_effect(rollout, recent),
            refresh_problem=self.refresher.problem,
            heavy_units=heavy_units(recent),
            outlook=decision.reason if decision else "",
            awaiting_approval=decision is not None and decision.action == "ask",
            problems=tuple(problems),
        )
