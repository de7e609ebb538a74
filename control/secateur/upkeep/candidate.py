"""The work of a re-prune: refresh the parent, search again, gate against the incumbent, start a rollout.

Versions are immutable and the rollout is changed last, so a run that is killed can simply be repeated.
"""

from collections.abc import Callable
from typing import get_args

import polars as pl
from msgspec.structs import replace

from secateur.monitoring.limits import budget_of
from secateur.monitoring.live_quality import RECENT_PERIODS
from secateur.rollouts import transitions
from secateur.rollouts.compatibility import require_compatible
from secateur.upkeep.plan import Plan
from secateur.upkeep.runs import Run
from secateur.upkeep.training_rows import Rows, gather, trained_until
from secateur_compress import jobs
from secateur_core.console import say
from secateur_core.features.scorer import Scorer
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import Manifest
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.logs.splits import LABEL, TIME, WEIGHT, Splits
from secateur_core.quality.metrics import auc, log_loss
from secateur_core.settings import Settings
from secateur_core.settings.compression import LOG_LOSS_LIMIT, Architecture

_SHORT_MEMORY_PERIODS = 2
_MOST_CALIBRATION_ROWS = 500_000


class CandidateMaker:
    def __init__(
        self,
        log: RolloutLog,
        settings: Settings,
        incumbent: Manifest,
        plan: Plan,
        still_alone: Callable[[], None],
    ) -> None:
        self.log, self.registry, self.incumbent, self.plan = log, log.registry, incumbent, plan
        self.old_parent = self.registry.manifest(incumbent.dense_version)
        self.budget = budget_of(settings, incumbent)
        self.settings = _inheriting(settings, self.old_parent, self.budget)
        self._still_alone = still_alone
        self._told: list[str] = []

    def carry_out(self, run: Run, given_parent: Manifest | None) -> Run:
        if given_parent:
            require_compatible(self.registry, [self.incumbent.version, given_parent.version])
        if self.plan.sibling is not None:
            self._move_to_sibling(self.plan.sibling)
        with scratch_folder() as workdir:
            rows = gather(self.registry, self.old_parent, self.settings.loop, workdir)
            # No model is judged on a row that it or an ancestor trained on.
            unseen_after = max(
                map(trained_until, filter(None, (self.incumbent, self.old_parent, given_parent)))
            )
            fresh, least = rows.count_after(unseen_after), self.settings.loop.min_fresh_rows
            if fresh >= least:
                make = self._recalibrated if self.plan.recalibrate else self._searched
                candidate = make(rows, unseen_after, given_parent)
            elif given_parent:
                self._tell(
                    f"{given_parent.version} has seen nearly all rows, so the shadow is its first test."
                )
                candidate = self._compress(given_parent, None)
            else:
                self._tell(
                    f"Only {fresh:,} labelled rows are new to {self.incumbent.version}, of {least:,} needed."
                )
                return replace(run, outcome="skipped", result=" ".join(self._told))
        if candidate:
            self._start(candidate, run.reason)
            run = replace(run, parent=candidate.dense_version, version=candidate.version)
        return replace(run, outcome="done", result=" ".join(self._told))

    def _tell(self, news: str) -> None:
        say(news)
        self._told.append(news)

    def _recalibrated(self, rows: Rows, unseen_after: float, _: Manifest | None) -> Manifest:
        since = max(unseen_after, rows.newest - RECENT_PERIODS * self.settings.loop.period)
        recent = rows.frame.filter(pl.col(TIME) > since).top_k(_MOST_CALIBRATION_ROWS, by=TIME).collect()
        candidate = jobs.recalibrate(self.registry, self.incumbent, recent)
        self._tell(
            f"{candidate.version} is {self.incumbent.version}, recalibrated on {recent.height:,} rows."
        )
        return candidate

    def _searched(self, rows: Rows, unseen_after: float, given_parent: Manifest | None) -> Manifest | None:
        half_life, seed = self.settings.loop.half_life, self.settings.train.seed
        unseen_splits = rows.split(self.budget, half_life, seed, unseen_after)
        parent, splits = given_parent or self.old_parent, unseen_splits
        if self.plan.refresh and not given_parent:
            parent, splits = self._refreshed(rows, unseen_after)
        if parent != self.old_parent:
            loss, _ = self._losses(self.old_parent, parent, splits.test, unseen_after)
            better = f"{parent.version} {_gains_or_loses(loss)} of AUC against {self.old_parent.version}"
            # Even a small loss is refused, or losses would add up from month to month.
            if loss <= 0:
                self._tell(f"The new parent {better}.")
            else:
                self._tell(f"The new parent {better}, which therefore stays.")
                parent, splits = self.old_parent, unseen_splits
        candidate = self._compress(parent, splits)
        if candidate is None:
            return None
        loss, rise = self._losses(self.incumbent, candidate, splits.test, unseen_after)
        # The child of an old parent can be fresher all the same, since its other teachers saw the new rows.
        fresher = parent != self.old_parent or loss < -self.budget
        if not (fresher or self.plan.gap or candidate.rate > self.incumbent.rate):
            self._tell(f"It is neither fresher nor bolder than {self.incumbent.version}, which stays.")
            return None
        against = f"{candidate.version} {_gains_or_loses(loss)} of AUC against {self.incumbent.version}"
        if not (loss <= self.budget and rise <= LOG_LOSS_LIMIT):
            self._tell(f"{against}, and its log loss differs by {rise:+.2%}. It is not rolled out.")
            return None
        self._tell(f"{against}.")
        return candidate

    def _refreshed(self, rows: Rows, unseen_after: float) -> tuple[Manifest, Splits]:
        """After an abrupt change old rows mislead, so a stale model also gets a rival with a short memory."""
        loop, trained = self.settings.loop, []
        short = _SHORT_MEMORY_PERIODS * loop.period
        tries_short = (
            self.plan.stale
            and short < loop.half_life
            and rows.count_after(rows.newest - short) >= loop.min_fresh_rows
        )
        # A user's module goes on from its old weights. Every other refresh starts afresh.
        held_out_after = unseen_after if self.old_parent.origin == "module" else 0.0
        for half_life in (loop.half_life, short) if tries_short else (loop.half_life,):
            splits = rows.split(self.budget, half_life, self.settings.train.seed, held_out_after)
            trained.append((self._trained(splits), splits))
        if not tries_short:
            return trained[0]
        # The newest rows are few, so all count that neither of the two trained on.
        older, newest = (pl.concat([splits.valid, splits.test]) for _, splits in trained)
        unseen = newest.join(older, on=newest.collect_schema().names(), how="semi", nulls_equal=True)
        patient, hasty = trained
        return hasty if self._losses(patient[0], hasty[0], unseen, 0.0)[0] < 0 else patient

    def _trained(self, splits: Splits) -> Manifest:
        return jobs.refresh_parent(self.registry, self.old_parent, splits, self.settings)

    def _compress(self, parent: Manifest, splits: Splits | None) -> Manifest | None:
        start_rate = (
            self.incumbent.rate
            if self.plan.max_rate is None
            else min(self.incumbent.rate, self.plan.max_rate)
        )
        candidate = jobs.compress(
            self.registry,
            parent,
            self.settings,
            splits=splits,
            start_rate=start_rate or None,
            max_rate=self.plan.max_rate,
        )
        speedup = candidate.figures.speedup
        if not (candidate.gate and candidate.gate.passed):
            self._tell(f"{candidate.version} failed the gate.")
            return None
        self._tell(
            f"{candidate.version} passed the gate, {speedup:.1f}× faster than "
            f"{'the stand-in for ' * parent.has_stand_in}{parent.version}."
        )
        return candidate

    def _losses(self, old: Manifest, new: Manifest, rows: pl.LazyFrame, after: float) -> tuple[float, float]:
        """The relative fall in AUC and rise in log loss, on the rows after a time. NaN if too few."""
        frame = rows.filter(pl.col(TIME) > after).collect()
        if frame[LABEL].n_unique() < 2:
            return float("nan"), float("nan")
        labels, weights = frame[LABEL].to_numpy(), frame[WEIGHT].to_numpy()
        before, now = (
            Scorer.from_registry(self.registry, each.version).score_frame(frame) for each in (old, new)
        )
        return (
            1 - auc(labels, now, weights) / auc(labels, before, weights),
            log_loss(labels, now, weights) / log_loss(labels, before, weights) - 1,
        )

    def _obstacle(self, rollout: Rollout) -> str | None:
        if rollout.paused_at is not None:
            return "the rollout is paused"
        if rollout.challengers and not (rollout.ramp and rollout.ramp.by == "job"):
            return "an operator's experiment is running"
        if self.incumbent.version in rollout.sent_back:
            return f"{self.incumbent.version} was sent back while the job ran"
        return None

    def _change(self, version: str, step: Callable[[Rollout], Rollout]) -> bool:
        self._still_alone()
        while rollout := self.log.latest():
            if obstacle := self._obstacle(rollout):
                self._tell(
                    f"{version} waits, because {obstacle}. Begin with `secateur rollout start {version}`."
                )
                return False
            require_compatible(self.registry, [rollout.incumbent, version])
            if self.log.commit(step(rollout), rollout):
                break
        return True

    def _move_to_sibling(self, index: int) -> None:
        """It passed the same gate at a lower rate, so it takes over without a ramp."""
        point, rollout = self.incumbent.frontier[index], self.log.latest()
        assert rollout
        twins = (
            each
            for each in self.registry.manifests()
            if each.parent == self.incumbent.parent and each.gate == point.gate
        )
        sibling = next(twins, None) or self.registry.register_point(self.incumbent, index)
        if sibling.version in rollout.sent_back:
            self._tell(f"The safer sibling {sibling.version} was sent back before, and is not tried again.")
        elif self.settings.loop.approval:
            self._tell(f"The safer sibling awaits approval: `secateur rollout promote {sibling.version}`.")
        else:
            reason = f"{self.plan.reason} {sibling.version} is its certified safer sibling."
            if self._change(
                sibling.version, lambda current: transitions.promote(current, sibling.version, "job", reason)
            ):
                self._tell(f"The safer sibling {sibling.version} has taken over.")
                self.incumbent = sibling

    def _start(self, candidate: Manifest, why: str) -> None:
        reason, loop = " ".join([why, *self._told]), self.settings.loop
        if self._change(
            candidate.version,
            lambda current: transitions.start(
                current, candidate.version, "job", reason, loop, self.registry.clock()
            ),
        ):
            self._tell(f"The rollout of {candidate.version} has begun, in the shadow.")


def _gains_or_loses(loss: float) -> str:
    return f"gains {abs(loss):.2%}" if loss <= 0 else f"loses {loss:.2%}"


def _inheriting(settings: Settings, parent: Manifest, budget: float) -> Settings:
    """The parent's architecture and the incumbent's budget go on, unless the settings name others."""
    train = settings.train
    if "arch" not in train.model_fields_set and parent.architecture in get_args(Architecture):
        train = train.model_copy(update={"arch": parent.architecture})
    return settings.model_copy(
        update={"train": train, "compress": settings.compress.model_copy(update={"budget": budget})}
    )
