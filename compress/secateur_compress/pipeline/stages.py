"""Compression from end to end: scan, allocate, search, gate."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from secateur_compress.gate.advice import advice
from secateur_compress.gate.verdicts import as_lossless
from secateur_compress.pipeline.allocation import Allocator
from secateur_compress.pipeline.finalists import at_latency, at_rate, within_budget
from secateur_compress.pipeline.latency import measure
from secateur_compress.pipeline.search import Search
from secateur_compress.pipeline.subject import Outcome, Subject, Trial
from secateur_compress.pipeline.workers import open_workers
from secateur_core.home.manifest import VERSION_FILES, Point, Verdict
from secateur_core.settings.compression import CompressSettings, Goal

_WORTH_A_LOSS = 1.3
"""How much more a point that is worse than its parent has to gain, to be chosen over one that is not."""


@contextmanager
def resumable(root: Path, subject: Subject) -> Iterator[Path]:
    """A work folder that an interrupted search leaves behind, for the same search to find again."""
    recipe = subject.fingerprint + subject.compress.model_dump_json(exclude={"cluster"})
    workdir = root / "searches" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    with FileLock(workdir.with_suffix(".lock")):
        workdir.mkdir(parents=True, exist_ok=True)
        yield workdir
        shutil.rmtree(workdir)


def run(
    subject: Subject, workdir: Path, start_rate: float | None = None, max_rate: float | None = None
) -> Outcome:
    layers, settings = subject.layers(), subject.compress
    with open_workers(subject, settings.cluster) as workers:
        search = Search(subject, workers, workdir)
        sensitivity = search.scan(layers)
        allocator = Allocator(layers, sensitivity, subject.cost)
        most = allocator.max_rate if max_rate is None else min(max_rate, allocator.max_rate)
        if settings.rate is not None:
            finalists = [at_rate(search, allocator, settings.rate)]
        elif settings.latency_ms is not None:
            finalists = [at_latency(search, allocator, settings.latency_ms, settings.trials, most)]
        else:
            finalists = within_budget(search, allocator, settings.trials, start_rate, most)

    verdicts = _judge_in_order(subject, search, finalists)
    trials = sorted(search.trials.values(), key=lambda trial: trial.rate)
    kept = finalists + [trial for trial in trials if trial.rate > finalists[-1].rate]
    frontier = [
        _point(trial, verdicts[index] if index < len(verdicts) else None) for index, trial in enumerate(kept)
    ]
    chosen = _choose(frontier, settings.goal)
    return Outcome(
        folder=_gather([search.folder(trial) for trial in kept], chosen, workdir / "result"),
        recipe=subject.recipe,
        target=settings.target,
        parent=measure(subject.parent_folder),
        layers=tuple(layers),
        sensitivity=sensitivity,
        trials=tuple(trials),
        frontier=tuple(frontier),
        chosen=chosen,
        rates=kept[chosen].rates,
        notes=(*_notes(frontier, chosen, settings), *kept[chosen].recovery.notes),
    )


def _judge_in_order(subject: Subject, search: Search, finalists: Sequence[Trial]) -> list[Verdict]:
    """Stopping at the first failure keeps the error rate of the whole sequence at that of one test."""
    verdicts = []
    for trial in finalists:
        verdict = subject.judge(search.folder(trial))
        verdicts.append(verdict if trial.rate else as_lossless(verdict))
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


def _choose(frontier: Sequence[Point], goal: Goal) -> int:
    """The certified point that measures best. Quality is not given up for a small gain."""

    def merit(index: int) -> float:
        point = frontier[index]
        speed, size = point.figures.speedup, point.figures.size_ratio
        gain = {"speed": speed, "size": size, "balanced": (speed * size) ** 0.5}[goal]
        return gain * (_WORTH_A_LOSS if point.rate and gain > 1 and point.valid_loss <= 0 else 1)

    return max((index for index, point in enumerate(frontier) if point.certified), key=merit, default=0)


def _notes(frontier: Sequence[Point], chosen: int, settings: CompressSettings) -> Iterator[str]:
    point = frontier[chosen]
    if settings.latency_ms is not None and point.figures.latency_ms > settings.latency_ms:
        yield f"No rate reaches {settings.latency_ms:g} ms. This one takes {point.figures.latency_ms:.3g} ms."
    elif settings.latency_ms is not None and point.rate == 0:
        yield f"The parent's own graph already meets {settings.latency_ms:g} ms."
    elif point.rate == 0 and not any(other.rate and other.certified for other in frontier):
        yield "No pruned model was certified, so this is the parent's own graph."
    for other in frontier:
        if other.gate and not other.gate.passed:
            gain = f"{other.figures.speedup:.1f}× faster and {other.figures.size_ratio:.1f}× smaller"
            yield f"A model {gain} failed the gate. {advice(other.gate)}"


def _gather(folders: Sequence[Path], chosen: int, result: Path) -> Path:
    shutil.rmtree(result, ignore_errors=True)
    targets = [(folder, result / "points" / str(index)) for index, folder in enumerate(folders)]
    for source, target in (*targets, (folders[chosen], result)):
        target.mkdir(parents=True, exist_ok=True)
        for name in VERSION_FILES:
            if (source / name).exists():
                shutil.copyfile(source / name, target / name)
    return result
