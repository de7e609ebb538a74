"""Routing, scoring and the journal for every model in a home, without HTTP and without threads of its own.

The service drives it from its event loop, and a backtest from a past log with a clock of its own.
"""

import itertools
import math
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from secateur_core.errors import InputError, StoreError
from secateur_core.features.schema import Column
from secateur_core.features.values import read_id
from secateur_core.home.registry import Registry, model_names
from secateur_core.home.store import Store
from secateur_core.journal.blocks import Feedback
from secateur_core.settings.loop import LoopSettings
from secateur_core.settings.serving import ServeSettings
from secateur_service import scoring, wire
from secateur_service.deployment import Deployment
from secateur_service.following import Follower
from secateur_service.journaled import Layout
from secateur_service.limits import Refusal
from secateur_service.loaded import Ranker
from secateur_service.metrics import Metrics
from secateur_service.recorder import Recorder
from secateur_service.scoring import Job, Route


class _Addressed(msgspec.Struct, gc=False):
    model: wire.Name | None = None


Item = TypeVar("Item")

# A request id has to be unique, and is no secret.
_new_ids = map(f"~{secrets.token_hex(8)}%x".__mod__, itertools.count())
_UNIT = Column("unit", "id")
_decode_address = msgspec.json.Decoder(_Addressed).decode
_decode_feedback = msgspec.json.Decoder(wire.Feedback).decode


class Engine:
    def __init__(
        self,
        store: Store,
        settings: ServeSettings,
        name: str = "default",
        clock: Callable[[], float] = time.time,
        threads: int = 1,
        loop: LoopSettings | None = None,
    ) -> None:
        """`name` is the model of requests that name none. `loop` says how long the journal is needed."""
        self.settings = settings
        self.name = name
        self.metrics = Metrics()
        self.deployments: dict[str, Deployment] = {}
        """Replaced and never changed, like `recorders`, so that any thread may read it."""
        self.recorders: dict[str, Recorder] = {}
        self._store = store
        self._clock = clock
        self._threads = threads
        self._followers: dict[str, Follower] = {}
        self._unread_seconds = (loop or LoopSettings()).unread_seconds
        self._listed_at = -math.inf

    def predict(self, body: bytes) -> wire.Answer:
        return self._answer_now(self.admit_predict(body))

    def rank(self, body: bytes) -> wire.Answer:
        return self._answer_now(self.admit_rank(body))

    def _answer_now(self, job: Job) -> wire.Answer:
        self.run([job])
        return answer(job)

    def feedback(self, body: bytes) -> wire.Receipt:
        feedback = wire.parse(_decode_feedback, body)
        if (count := max(len(feedback.shown), len(feedback.clicked))) > self.settings.max_rows:
            raise Refusal(413, f"The feedback lists {count} rows, and the limit is {self.settings.max_rows}.")
        # An id that the service made starts with its model's name.
        prefix, tilde, _ = feedback.request_id.partition("~")
        name = feedback.model or (prefix if tilde and prefix in self.deployments else None)
        if (recorder := self.recorders.get(self.deployment(name).name)) is None:
            raise Refusal(503, "The model is being replaced. Send the feedback again.")
        recorder.acknowledge(Feedback(feedback.request_id, feedback.shown, feedback.clicked))
        return wire.Receipt(feedback.request_id)

    def deployment(self, name: str | None) -> Deployment:
        if (found := self.deployments.get(name or self.name)) is not None:
            return found
        self._listed_at = -math.inf  # It may be a new one.
        if not self.deployments:
            raise Refusal(503, "No model is being served yet. `secateur status` shows the rollout.")
        known = ", ".join(self.deployments)
        raise Refusal(404, f"No model {(name or self.name)[:80]!r} is being served. These are: {known}.")

    def _ranker_of(self, body: bytes) -> Deployment:
        # Where only one model can be meant, a pass over the body is saved, and `_read` checks the name.
        sure = len(self.deployments) == 1 and self.name in self.deployments
        deployment = self.deployment(None if sure else wire.parse(_decode_address, body).model)
        if not isinstance(deployment.incumbent, Ranker):
            name = deployment.name
            raise InputError(f"Model {name!r} takes tensors. Send them to /v2/models/{name}/infer.")
        return deployment

    def _read(self, read: Callable[[bytes], Any], body: bytes) -> Any:
        try:
            request, content, raw = read(body)
        except InputError:
            # Columns that do not fit are not the fault, if another model was meant.
            self.deployment(wire.parse(_decode_address, body).model)
            raise
        if request.model is not None:
            self.deployment(request.model)
        return request, content, raw

    def admit_predict(self, body: bytes) -> Job:
        started, deployment = time.perf_counter(), self._ranker_of(body)
        request, rows, raw = self._read(deployment.reader.read_predict, body)
        return new_job(deployment, request, "predict", "rows", rows, len(rows), raw, body, started)

    def admit_rank(self, body: bytes) -> Job:
        started, deployment = time.perf_counter(), self._ranker_of(body)
        request, batch, raw = self._read(deployment.reader.read_rank, body)
        job = new_job(deployment, request, "rank", "items", batch, batch.size, raw, body, started)
        job.top_k = request.top_k
        return job

    def run(self, jobs: Sequence[Job]) -> None:
        """Score and journal. A request is in the journal before its client can know of its answer."""
        scoring.score(jobs)
        by_model: dict[str, list[Job]] = {}
        for job in jobs:
            # Tensors that no version can score are the client's mistake, and no evidence against an arm.
            if job.pinned or (job.version is None and job.layout == "tensors"):
                continue
            by_model.setdefault(job.deployment.name, []).append(job)
            if job.error:
                self.metrics.model_errors.labels(job.deployment.name, job.assigned).inc()
                self.metrics.fallbacks.labels(job.deployment.name, job.assigned).inc(bool(job.version))
        for name, recorded in by_model.items():
            if recorder := self.recorders.get(name):
                recorder.record(recorded)

    def refresh(self) -> None:
        """Load what the rollouts name now. A `StoreError` leaves everything serving as it was."""
        if time.monotonic() - self._listed_at < self._store.listing_seconds:
            names = [name for name, follower in self._followers.items() if follower.has_news()]
        else:
            names, self._listed_at = (
                sorted({*model_names(self._store), *self.deployments, self.name}),
                time.monotonic(),
            )
            self._followers = {name: each for name, each in self._followers.items() if name in names}
        each_despite_errors(self._refresh_model, names)

    def _refresh_model(self, name: str) -> None:
        if name not in self._followers:
            registry = Registry(self._store, name, self._clock)
            self._followers[name] = Follower(registry, self.metrics, self.settings, self._threads)
        follower = self._followers[name]
        generation = follower.generation
        try:
            follower.refresh()
            if follower.generation != generation and (recorder := self.recorders.get(name)):
                self.recorders = {other: each for other, each in self.recorders.items() if other != name}
                recorder.discard()
        finally:
            self._serve(name, follower.current)

    def _serve(self, name: str, deployment: Deployment | None) -> None:
        if deployment is None:
            self.deployments = {other: each for other, each in self.deployments.items() if other != name}
            return
        recorder = self.recorders.get(name) or Recorder(
            Registry(self._store, name, self._clock), self.settings, self.metrics, self._unread_seconds
        )
        try:
            if name not in self.recorders:
                recorder.seal()
        finally:
            self.recorders = self.recorders | {name: recorder}
            self.deployments = self.deployments | {name: deployment}

    @property
    def stored_recorders(self) -> list[Recorder]:
        """Those that may write to the store. A model that it has lost must not reappear there in part."""
        missing = {name for name, follower in self._followers.copy().items() if follower.is_missing}
        return [recorder for name, recorder in self.recorders.items() if name not in missing]

    def flush_tallies(self) -> None:
        for deployment in self.deployments.values():
            deployment.flush_tallies()

    def seal(self) -> None:
        """Put everything journaled so far in the store, and move this worker's watermarks to now."""
        each_despite_errors(Recorder.seal, self.stored_recorders)

    def close(self) -> None:
        self.flush_tallies()
        each_despite_errors(Recorder.close, self.stored_recorders)


def each_despite_errors(step: Callable[[Item], None], items: Iterable[Item]) -> None:
    """One model's trouble with the store does not hold up the others. The first error is then raised."""
    errors = []
    for item in items:
        try:
            step(item)
        except (StoreError, OSError) as error:
            errors.append(error)
    if errors:
        raise errors[0]


def new_job(
    deployment: Deployment,
    request: wire.Routed,
    route: Route,
    layout: Layout,
    content: object,
    size: int,
    raw: Sequence[Any],
    body: bytes,
    started: float,
) -> Job:
    request_id = request.request_id or deployment.name + next(_new_ids)
    unit = read_id(_UNIT, request.unit) or None
    assigned = deployment.assign(unit or request_id)
    seconds = deployment.versions.get(assigned, deployment.incumbent).seconds(size)
    named = request.request_id is not None
    return Job(
        deployment,
        route,
        layout,
        content,
        size,
        raw,
        body,
        started,
        request_id,
        named,
        unit,
        assigned,
        seconds,
    )


def answering_version(job: Job) -> str:
    if job.version is None:
        status = 422 if job.layout == "tensors" else 500
        raise Refusal(status, f"{job.assigned} could not score the request: {job.error}")
    return job.version


def answer(job: Job) -> wire.Answer:
    version = answering_version(job)
    order = (-job.result).argsort(kind="stable")[: job.top_k].tolist() if job.route == "rank" else None
    return wire.Answer(
        job.request_id, version, job.result.tolist(), order, job.deployment.versions[version].refresh
    )
