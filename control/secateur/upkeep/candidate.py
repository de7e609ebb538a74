"""The work of a re-prune: train a new parent, search again, gate against the incumbent, start a rollout.

Versions are immutable and the rollout is changed last, so a run that is killed can simply be repeated.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec.structs import replace

from secateur.monitoring.limits import budget_of
from secateur.rollouts import transitions
from secateur.rollouts.compatibility import require_compatible
from secateur.upkeep.forward_test import ForwardTest
from secateur.upkeep.plan import Plan
from secateur.upkeep.runs import Run
from secateur.upkeep.training_rows import Rows, gather, trained_until
from secateur_compress import jobs
from secateur_compress.parents.kinds import retrained_parent
from secateur_compress.parents.parent import Parent
from secateur_core.console import say
from secateur_core.features.schema import Schema
from secateur_core.features.scorer import Scorer
from secateur_core.files import scratch_folder
from secateur_core.home.manifest import Manifest
from secateur_core.home.refreshes import RefreshLog
from secateur_core.home.rollout import Rollout, RolloutLog
from secateur_core.logs.names import folded
from secateur_core.logs.splits import Splits
from secateur_core.settings import Settings
from secateur_core.settings.compression import LOG_LOSS_LIMIT, Architecture
from secateur_core.settings.loop import DAY

_SHORT_MEMORY_PERIODS = 2
_TRIALS_FROM_A_KNOWN_RATE = 3
_ALL_SEASONS = 330 * DAY
"""A field that the live model reads may matter in another season, so it stays until the rows span this."""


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
        self.settings = _inheriting(settings, incumbent, self.registry.schema(incumbent), self.budget)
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
                candidate = self._searched(rows, unseen_after, given_parent)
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

    def _searched(self, rows: Rows, unseen_after: float, given_parent: Manifest | None) -> Manifest | None:
        loop, rollout = self.settings.loop, self.log.latest()
        refresh = rollout.refresh_of(self.incumbent.version) if rollout else 0
        splits = rows.split(self.budget, loop.half_life, self.settings.train.seed, unseen_after)
        parent = self.old_parent
        test = ForwardTest(splits, self.settings, self.incumbent.position_bias, refreshed=bool(refresh))
        if given_parent:
            if self._beats_old_parent(test, self._forward(test, given_parent), given_parent.version):
                parent = given_parent
        elif self.plan.retrain:
            parent, splits = self._retrained(rows, splits, test) or (parent, splits)
        # The child of a team's own parent can be fresher all the same, since its other teachers are.
        nothing_to_gain = parent == self.old_parent and parent.origin == "built-in" and self.incumbent.rate
        if nothing_to_gain and not self.plan.search:
            return None
        read = RefreshLog(self.registry).ranker(self.incumbent, refresh).schema.fields
        kept = {field.column for field in read} if rows.span < _ALL_SEASONS else set()
        if (candidate := self._compress(parent, splits, kept)) is None:
            return None
        change = test.change(self._forward(test, self.incumbent), self._forward(test, candidate))
        fresher = parent != self.old_parent or change.auc_loss.estimate < -self.budget
        if not (fresher or self.plan.gap or candidate.rate > self.incumbent.rate):
            self._tell(f"It is neither fresher nor bolder than {self.incumbent.version}, which stays.")
            return None
        against = f"On later rows, {candidate.version} {change} against {self.incumbent.version}"
        if not (change.auc_loss.estimate <= self.budget and change.log_loss_rise.lower <= LOG_LOSS_LIMIT):
            self._tell(
                f"{against}, and its log loss differs by {change.log_loss_rise}. It is not rolled out."
            )
            return None
        self._tell(f"{against}{', both refreshed' * bool(refresh)}.")
        return candidate

    def _retrained(self, rows: Rows, splits: Splits, test: ForwardTest) -> tuple[Manifest, Splits] | None:
        """A new parent, which is registered only if it beats the old one."""
        loop, choices = self.settings.loop, [splits]
        short = _SHORT_MEMORY_PERIODS * loop.period
        # After an abrupt change old rows mislead, so a stale model also gets a rival with a short memory.
        if (
            self.plan.stale
            and short < loop.half_life
            and rows.count_after(rows.newest - short) >= loop.min_fresh_rows
        ):
            choices.append(rows.fading(splits, short))
        with ExitStack() as folders:
            rivals = [self._trained(each, folders.enter_context(scratch_folder())) for each in choices]
            scores = [test.scores(rival.scorer, rival.scorer.schema) for rival in rivals]
            best = -1 if test.change(scores[0], scores[-1]).auc_loss.estimate < 0 else 0
            if not self._beats_old_parent(test, scores[best], "a new parent"):
                return None
            return self.registry.register(rivals[best].description, rivals[best].folder), choices[best]

    def _trained(self, splits: Splits, folder: Path) -> Parent:
        return retrained_parent(self.registry, self.old_parent, self.settings, folder, splits)

    def _beats_old_parent(self, test: ForwardTest, scores: np.ndarray, name: str) -> bool:
        """Even a small loss is refused, or losses would add up from month to month."""
        change = test.change(self._forward(test, self.old_parent), scores)
        # While refreshes keep the incumbent fresh, a routine run spends no search on a gain that may be luck.
        routine = test.refreshed and not (self.plan.search or self.plan.stale)
        better = change.auc_loss.estimate <= 0 and not (routine and change.auc_loss.upper > self.budget)
        self._tell(
            f"On later rows, {name} {change} against "
            f"{self.old_parent.version}{', which therefore stays' * (not better)}."
        )
        return better

    def _forward(self, test: ForwardTest, version: Manifest) -> np.ndarray:
        parent = self.registry.schema(self.registry.manifest(version.dense_version))
        return test.scores(
            Scorer.from_registry(self.registry, version.version), parent, trained_until(version)
        )

    def _compress(
        self, parent: Manifest, splits: Splits | None, kept: Collection[str] = ()
    ) -> Manifest | None:
        rate, most, compress = self.incumbent.rate, self.plan.max_rate, self.settings.compress
        changes: dict[str, object] = {"keep": tuple(sorted({*compress.keep, *kept}))}
        if rate and "trials" not in compress.model_fields_set:
            changes["trials"] = _TRIALS_FROM_A_KNOWN_RATE
        candidate = jobs.compress(
            self.registry,
            parent,
            self.settings.model_copy(update={"compress": compress.model_copy(update=changes)}),
            splits=splits,
            start_rate=(rate if most is None else min(rate, most)) or None,
            max_rate=most,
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


def _inheriting(settings: Settings, incumbent: Manifest, schema: Schema, budget: float) -> Settings:
    """The incumbent's architecture, budget and target go on, unless the settings name others."""
    train, asked, target = settings.train, settings.compress, incumbent.target
    if "arch" not in train.model_fields_set and incumbent.architecture in get_args(Architecture):
        train = train.model_copy(update={"arch": incumbent.architecture})
    # Live rows have no other columns than the features.
    features = {folded(column.name) for column in schema.columns}
    slices = tuple(name for name in asked.slice or target.slices if folded(name) in features)
    compress = asked.model_copy(
        update={"budget": budget, "metric": asked.metric or target.metric, "slice": slices}
    )
    return settings.model_copy(update={"train": train, "compress": compress})
