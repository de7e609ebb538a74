"""When versions are refreshed, and how a refresh is checked, stored and put in force.

All versions of a rollout are refreshed together, on the same rows and in one revision, so that none has an
edge in an experiment. The rollout changes last, so a run that is killed can simply be repeated.
"""

import math
from pathlib import Path

import onnx

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.checkpoint import Checkpoint, load_checkpoint
from secateur.labelling.exclusions import clipped
from secateur.rollouts import transitions
from secateur.upkeep.refresh.checks import CHECKED_ROWS, sanity_fault
from secateur.upkeep.refresh.course import Course
from secateur.upkeep.refresh.graph import refreshed_graph
from secateur.upkeep.refresh.learner import Correction
from secateur.upkeep.retention import retire_refreshes
from secateur.upkeep.runs import live_ranker
from secateur_core.errors import SecateurError
from secateur_core.features.scorer import Scorer
from secateur_core.files import scratch_folder
from secateur_core.home.known_answers import answers_of
from secateur_core.home.manifest import MODEL, SCHEMA
from secateur_core.home.refreshes import Refresh, Span
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import Actor, Rollout
from secateur_core.settings.loop import HOUR, LoopSettings


def refresh_now(registry: Registry, settings: LoopSettings) -> Refresh | None:
    """None if no row is new since the last refresh."""
    refresher, state = Refresher(Catalogue(registry), settings), load_checkpoint(registry)
    rollout = live_ranker(refresher.catalogue.log)
    committed = refresher.refresh(rollout, state.labelled_until, state.excluded(registry), "operator")
    return refresher.catalogue.refresh(committed.refreshes.live.number) if committed else None


class Refresher:
    def __init__(self, catalogue: Catalogue, settings: LoopSettings) -> None:
        self.catalogue, self._registry, self._settings = catalogue, catalogue.registry, settings
        self.problem: str | None = None
        """Why the last attempt failed."""
        self._done: object = None
        self._retry_at = math.inf

    def keep_up(self, rollout: Rollout, state: Checkpoint) -> Rollout | None:
        """The controller's part. Learners follow each period, and their work goes live when it is due."""
        settings, live = self._settings, rollout.refreshes.live
        step = min(settings.period, settings.refresh or math.inf)
        newest = self.catalogue.refresh(rollout.refreshes.newest).until if rollout.refreshes.newest else 0.0
        until = max(_whole(state.labelled_until, step), min(newest, state.labelled_until))
        excluded, now = state.excluded(self._registry), self._registry.clock()
        task = until, self._versions(rollout), live.number, clipped(excluded, until), rollout.paused_at
        if task == self._done and now < self._retry_at:
            return None
        self._done, self._retry_at, self.problem = task, math.inf, None
        try:
            if (self._is_due(rollout, until, newest) or self._is_flawed(rollout, excluded)) and (
                committed := self.refresh(rollout, until, excluded, "controller")
            ):
                return committed
            if state.totals:
                course = Course(self.catalogue, settings, rollout.refreshes, until, excluded)
                for version in rollout.shares:
                    course.teach(version)
        # Labelling and the rollout go on whatever it is, and onnxruntime's errors have no base class.
        except Exception as error:
            self.problem, self._retry_at = f"The refresh failed: {error}", now + min(HOUR, step)
        return None

    def _is_due(self, rollout: Rollout, until: float, newest: float) -> bool:
        if not self._settings.refresh or rollout.paused_at is not None:
            return False
        first = None if newest else self.catalogue.log.readable(1)
        return _whole(until, self._settings.refresh) > (first.time if first else newest)

    def _is_flawed(self, rollout: Rollout, excluded: list[Span]) -> bool:
        """Whether the live refresh leaves a version behind, or has learnt rows that are now excluded."""
        if not (number := rollout.refreshes.live.number):
            return False
        live = self.catalogue.refresh(number)
        left_behind = self._versions(rollout) - live.versions.keys()
        return bool(left_behind) or live.excluded != clipped(excluded, live.until)

    def _versions(self, rollout: Rollout) -> set[str]:
        """The arms' dense parents are among them, or the compression gap would show the refresh's gain."""
        return {rollout.incumbent, *rollout.rivals, *map(self.catalogue.dense_version, rollout.shares)}

    def refresh(self, rollout: Rollout, until: float, excluded: list[Span], by: Actor) -> Rollout | None:
        """The revision that puts a new refresh in force. None if there is no call for one."""
        catalogue, versions = self.catalogue, sorted(self._versions(rollout))
        course = Course(catalogue, self._settings, rollout.refreshes, until, excluded)
        learners = {version: course.teach(version).learner for version in versions}
        catalogue.learners.keep_only(versions)
        learnt, rows = course.news(rollout.incumbent)
        if not (learnt.rows or self._is_flawed(rollout, excluded)):
            return None
        rows = rows if learnt.rows else course.latest_rows(rollout.incumbent)
        sample = rows.gather_every(1 + rows.height // CHECKED_ROWS)
        own = {version: course.own_scores(version, sample) for version in versions if sample.height}
        # Tomorrow's click rate is a guess. All take the incumbent's, so that none wins a day by luck.
        rate = learners[rollout.incumbent].base_rate.expected(own[rollout.incumbent]) if own else math.nan
        with scratch_folder() as scratch:
            answers = {}
            for version, learner in learners.items():
                correction = learner.correction()
                if own:
                    correction = correction.levelled(sample, own[version], rate)
                scorer = self._write(version, correction, scratch / version)
                bias = catalogue.manifest(version).position_bias
                if own and (fault := sanity_fault(sample, own[version], scorer.score_frame(sample), bias)):
                    raise SecateurError(f"The refreshed {version} is not used, because {fault}.")
                answers[version] = answers_of(scorer)
            refresh = catalogue.refreshes.register(learnt, scratch, answers)
        # Nothing is put in force over a rollback, or another refresh, that came in meanwhile.
        while (current := catalogue.log.latest()) and current.refreshes == rollout.refreshes:
            if committed := catalogue.log.commit(transitions.refresh(current, refresh, by), current):
                retire_refreshes(catalogue.refreshes, committed.refreshes)
                return committed
        raise SecateurError(
            f"The rollout changed while refresh {refresh.number} was made, so it is not used."
        )

    def _write(self, version: str, correction: Correction, folder: Path) -> Scorer:
        own = onnx.load(self._registry.file(self.catalogue.manifest(version), MODEL))
        schema, model = correction.vocabulary.schema, refreshed_graph(own, correction).SerializeToString()
        folder.mkdir()
        (folder / SCHEMA).write_bytes(schema.to_json())
        (folder / MODEL).write_bytes(model)
        return Scorer(schema, model)


def _whole(time: float, step: float) -> float:
    return round(math.floor(time / step + 1e-6) * step, 6)
