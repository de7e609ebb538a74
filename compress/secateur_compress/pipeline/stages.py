"""Compression from end to end: scan, allocate, search, gate, register."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from secateur_compress.pipeline.allocation import Allocator
from secateur_compress.pipeline.gate import advice
from secateur_compress.pipeline.latency import measure
from secateur_compress.pipeline.search import Search
from secateur_compress.pipeline.subject import Outcome, Subject, Trial
from secateur_compress.pipeline.workers import open_workers
from secateur_core.home.manifest import (
    MODEL,
    REPORT,
    SAMPLE,
    SCHEMA,
    WEIGHTS,
    Description,
    Manifest,
    Point,
    Verdict,
)
from secateur_core.home.registry import Registry
from secateur_core.settings.compression import CompressSettings, Goal

_MOST_SAFETY_TRIALS = 2
_SURE_DISTANCE = 1.25


@contextmanager
def resumable(root: Path, subject: Subject, settings: CompressSettings) -> Iterator[Path]:
    """A work folder that an interrupted search leaves behind, for the same search to find again."""
    recipe = subject.fingerprint + settings.model_dump_json(exclude={"cluster"})
    workdir = root / "searches" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    with FileLock(workdir.with_suffix(".lock")):
        workdir.mkdir(parents=True, exist_ok=True)
        yield workdir
        shutil.rmtree(workdir)


def run(
    subject: Subject,
    settings: CompressSettings,
    workdir: Path,
    start_rate: float | None = None,
    max_rate: float | None = None,
) -> Outcome:
    layers = subject.layers()
    with open_workers(subject, settings.cluster) as workers:
        search = Search(subject, workers, workdir)
        sensitivity = search.scan(layers)
        allocator = Allocator(layers, sensitivity, subject.cost)
        most = allocator.max_rate if max_rate is None else min(max_rate, allocator.max_rate)
        if settings.rate is not None:
            finalists = [_at_rate(search, allocator, settings.rate)]
        elif settings.latency_ms is not None:
            finalists = [_at_latency(search, allocator, settings.latency_ms, settings.trials, most)]
        else:
            finalists = _within_budget(search, allocator, settings.trials, start_rate, most)

    verdicts = _judge_in_order(subject, [search.folder(trial) for trial in finalists])
    trials = sorted(search.trials.values(), key=lambda trial: trial.rate)
    kept = finalists + [trial for trial in trials if trial.rate > finalists[-1].rate]
    frontier = [
        _point(trial, verdicts[index] if index < len(verdicts) else None) for index, trial in enumerate(kept)
    ]
    certified = [index for index, point in enumerate(frontier) if point.certified]
    chosen = max(certified, key=lambda index: _merit(frontier[index], settings.goal), default=0)
    return Outcome(
        folder=_gather([search.folder(trial) for trial in kept], chosen, workdir / "result"),
        parent=measure(subject.parent_folder),
        layers=tuple(layers),
        sensitivity=sensitivity,
        trials=tuple(trials),
        frontier=tuple(frontier),
        chosen=chosen,
        rates=kept[chosen].rates,
        notes=(*_notes(frontier, chosen, settings), *kept[chosen].recovery.notes),
    )


def register(registry: Registry, parent: Manifest, outcome: Outcome, **changes: object) -> Manifest:
    """Write the report, and register the chosen point as a child of `parent`."""
    from secateur_compress.report import write_report

    write_report(outcome, f"{registry.name}: {parent.version} compressed", outcome.folder / REPORT)
    point = outcome.point
    assert point.gate is not None
    description: Description = parent.model_copy(
        update={
            "parent": parent.version,
            "test": point.gate.candidate,
            "figures": point.figures,
            "rate": point.rate,
            "gate": point.gate,
            "frontier": outcome.frontier,
            "notes": outcome.notes,
            **changes,
        }
    )
    return registry.register(description, outcome.folder)


def _at_rate(search: Search, allocator: Allocator, rate: float) -> Trial:
    plan = rate, allocator.rates(rate) if rate else {}
    search.attempt([plan])
    if rate:
        search.attempt([plan], final=True)
    return search.trials[rate]


def _at_latency(search: Search, allocator: Allocator, latency_ms: float, count: int, most: float) -> Trial:
    def fast_enough(trial: Trial) -> bool:
        return trial.figures.latency_ms <= latency_ms

    if fast_enough(lossless := _at_rate(search, allocator, 0.0)):
        return lossless
    search.bisect(allocator, fast_enough, count, None, most)
    rates = [rate for rate, trial in search.trials.items() if fast_enough(trial)]
    return _at_rate(search, allocator, min(rates, default=most))


def _within_budget(
    search: Search, allocator: Allocator, count: int, start_rate: float | None, most: float
) -> list[Trial]:
    """The finalists from the safest to the boldest, chosen on validation rows alone."""

    def failed(trial: Trial) -> bool:
        return not trial.recovery.valid.passed

    _at_rate(search, allocator, 0.0)
    search.bisect(allocator, failed, count, start_rate, most)
    pruned = sorted(rate for rate in search.trials if rate)
    boundary = next((index for index, rate in enumerate(pruned) if failed(search.trials[rate])), len(pruned))
    nearest = pruned[max(boundary - 1, 0) : boundary + 1]
    search.attempt([(rate, search.trials[rate].rates) for rate in nearest], final=True)

    # If the first pruned finalist fails by chance, the gate reaches no other. Put a surer one before it.
    for _ in range(_MOST_SAFETY_TRIALS):
        trials = [trial for rate, trial in sorted(search.trials.items()) if rate]
        if not trials or _sure(trials[0], [trial for trial in trials if not failed(trial)]):
            break
        rate = 1 - (1 - trials[0].rate) ** 0.7
        search.attempt([(rate, allocator.rates(rate))])

    trials = [trial for rate, trial in sorted(search.trials.items()) if rate]
    passing = [search.trials[0.0], *(trial for trial in trials if not failed(trial))]
    # A likely failure may only come last, where it cannot stop the gate's sequence short.
    return passing + [trial for trial in trials if trial.rate > passing[-1].rate][:1]


def _sure(mildest: Trial, passing: Sequence[Trial]) -> bool:
    """Whether a trial stands well back from the boundary, with room for twice its margin of error."""
    valid = mildest.recovery.valid
    return (
        valid.passed
        and 1 - mildest.rate > _SURE_DISTANCE * (1 - passing[-1].rate)
        and max(valid.loss, 0) + 2 * (valid.upper_bound - valid.loss) <= valid.budget
    )


def _judge_in_order(subject: Subject, folders: Sequence[Path]) -> list[Verdict]:
    """Stopping at the first failure keeps the error rate of the whole sequence at that of one test."""
    verdicts = []
    for folder in folders:
        verdicts.append(subject.judge(folder))
        if not verdicts[-1].passed:
            break
    return verdicts


def _point(trial: Trial, gate: Verdict | None) -> Point:
    return Point(
        rate=trial.rate,
        parameter_rate=trial.recovery.parameter_rate,
        figures=trial.figures,
        valid_loss=trial.recovery.valid.loss,
        gate=gate,
    )


def _merit(point: Point, goal: Goal) -> float:
    speed, size = point.figures.speedup, point.figures.size_ratio
    return {"speed": speed, "size": size, "balanced": speed * size}[goal]


def _notes(frontier: Sequence[Point], chosen: int, settings: CompressSettings) -> Iterator[str]:
    point = frontier[chosen]
    if settings.latency_ms is not None and point.figures.latency_ms > settings.latency_ms:
        yield f"No rate reaches {settings.latency_ms:g} ms. This one takes {point.figures.latency_ms:.3g} ms."
    elif settings.latency_ms is not None and point.rate == 0:
        yield f"The parent's own graph, optimised without loss, already meets {settings.latency_ms:g} ms."
    elif point.rate == 0 and not any(other.rate and other.certified for other in frontier):
        yield "No pruned model was certified, so this is the parent's own graph, optimised without loss."
    for other in frontier:
        if other.gate and not other.gate.passed:
            gain = f"{other.figures.speedup:.1f}× faster and {other.figures.size_ratio:.1f}× smaller"
            yield f"A model {gain} failed the gate. {advice(other.gate)}"


def _gather(folders: Sequence[Path], chosen: int, result: Path) -> Path:
    shutil.rmtree(result, ignore_errors=True)
    targets = [(folder, result / "points" / str(index)) for index, folder in enumerate(folders)]
    for source, target in (*targets, (folders[chosen], result)):
        target.mkdir(parents=True, exist_ok=True)
        for name in (MODEL, SCHEMA, WEIGHTS, SAMPLE):
            if (source / name).exists():
                shutil.copyfile(source / name, target / name)
    return result
