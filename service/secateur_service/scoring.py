"""Admitted requests to scores: together where they can be, and by the incumbent where their arm fails."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from secateur_core.features.batch import Batch, join_batches
from secateur_service.deployment import Deployment
from secateur_service.journaled import Layout

Route = Literal["predict", "rank", "infer"]


class Job(Struct, gc=False):
    deployment: Deployment
    route: Route
    layout: Layout
    content: Any
    """By the layout: a list of rows as tuples, a `Batch`, or tensors by name."""
    size: int
    raw: Sequence[Any]
    """The content's values as they were sent, for the journal."""
    body: bytes
    started: float
    request_id: str
    named: bool
    """Whether the client chose the id."""
    unit: str | None
    assigned: str
    seconds: float
    """About how long scoring it takes."""
    top_k: int | None = None
    pinned: bool = False
    """The client named the version, so the request is no part of any experiment."""

    version: str | None = None
    result: Any = None
    """Scores, or a tensor model's outputs by name."""
    error: str | None = None
    latency: float = 0.0


def score(jobs: Sequence[Job]) -> None:
    """Fill in each job's result, or leave its version None if nothing could answer."""
    joined: dict[tuple[Deployment, str, object], list[Job]] = {}
    for job in jobs:
        if job.layout == "tensors":
            _score_alone(job)
        else:
            form = job.route if job.layout == "rows" else (job.route, job.content.shared)
            joined.setdefault((job.deployment, job.assigned, form), []).append(job)
    for (_, version, _), group in joined.items():
        # One bad row must not send its neighbours to the incumbent.
        if len(group) == 1 or _attempt(group, version):
            for job in group:
                _score_alone(job)


def _score_alone(job: Job) -> None:
    job.error = _attempt([job], job.assigned)
    incumbent = job.deployment.incumbent.version
    if job.error and job.assigned != incumbent and not job.pinned:
        _attempt([job], incumbent)


def _attempt(jobs: Sequence[Job], version: str) -> str | None:
    """Score jobs of one route in one run of the model. Returns what went wrong, if anything did."""
    first = jobs[0]
    loaded: Any = first.deployment.versions.get(version)
    if loaded is None:
        return "The version could not be loaded."
    content = first.content
    if first.layout == "rows":
        rows = [row for job in jobs for row in job.content]
        content = Batch(len(rows), list(zip(*rows, strict=True)))
    elif first.layout == "items":
        content = join_batches([job.content for job in jobs])
    try:
        result = loaded.score(first.deployment.batch_for(version, content))
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        return str(error)[:300] or type(error).__name__
    now, start = time.perf_counter(), 0
    for job in jobs:
        job.result = result if len(jobs) == 1 else result[start : start + job.size]
        job.version, job.latency = version, now - job.started
        start += job.size
    loaded.meters.answered(first.route, [job.latency for job in jobs], start)
    return None
