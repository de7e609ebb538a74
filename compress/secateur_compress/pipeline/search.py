"""Scans and trials, each done once: a search that was interrupted finds its finished ones on disk."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from secateur_compress.gate.outlook import SURE
from secateur_compress.pipeline.allocation import Allocator, Rates
from secateur_compress.pipeline.latency import measure
from secateur_compress.pipeline.subject import Layer, Subject, Trial
from secateur_compress.pipeline.workers import Order, Workers
from secateur_core.console import progress, say

# Bisection stops when the costs on both sides of the boundary are this close.
_RESOLUTION = 1.08


class Search:
    def __init__(self, subject: Subject, workers: Workers, workdir: Path) -> None:
        self._subject = subject
        self._workers = workers
        self._workdir = workdir
        self.width, self.has_lossless = workers.width, subject.has_lossless
        self.trials: dict[float, Trial] = {}

    def folder(self, trial: Trial) -> Path:
        return self._workdir / trial.name

    def scan(self, layers: Sequence[Layer]) -> dict[str, dict[float, float]]:
        cuts = [(layer.name, rate) for layer in layers if layer.max_rate > 0 for rate in layer.scan_rates]
        record = self._workdir / "scan.json"
        if not (text := _recall(record)):
            losses = []
            with progress("Scanning sensitivity", len(cuts)) as advance:
                for loss in self._workers.probes(cuts):
                    losses.append(float(loss))
                    advance(1)
            text = json.dumps(losses)
            _remember(record, text)
        sensitivity: dict[str, dict[float, float]] = {}
        for (name, rate), loss in zip(cuts, json.loads(text), strict=True):
            sensitivity.setdefault(name, {})[rate] = loss
        return sensitivity

    def attempt(self, plans: Sequence[tuple[float, Rates]], final: bool = False) -> None:
        """Run trials, each from the boldest milder one. A final trial replaces its start if it is better."""
        orders = {
            rate: Order(rates, self._start(rate), self._workdir / f"{rate:.6f}{'-final' * final}", final)
            for rate, rates in plans
        }
        records = {rate: _recall(_record(order)) for rate, order in orders.items()}
        due = {rate: order for rate, order in orders.items() if not records[rate]}
        for order in due.values():
            order.folder.mkdir(exist_ok=True)
        for (rate, order), recovery in zip(
            due.items(), self._workers.trials(list(due.values())), strict=True
        ):
            figures = measure(order.folder, self._subject.parent_folder)
            trial = Trial(
                name=order.folder.name, rate=rate, rates=order.rates, recovery=recovery, figures=figures
            )
            records[rate] = trial.model_dump_json()
            _remember(_record(order), records[rate])
        for rate, record in records.items():
            trial = Trial.model_validate_json(record)
            say(_summary(trial, final, resumed=rate not in due))
            self.trials[rate] = min(trial, self.trials.get(rate, trial), key=_badness)

    def attempt_new(self, allocator: Allocator, rates: Sequence[float]) -> bool:
        """Try those of the rates that cut something anew, and say whether there were any."""
        plans: list[tuple[float, Rates]] = []
        for rate in rates:
            known = [*(trial.rates for trial in self.trials.values()), *(each for _, each in plans)]
            if (cuts := allocator.rates(rate)) not in known:
                plans.append((rate, cuts))
        self.attempt(plans)
        return bool(plans)

    def _start(self, rate: float) -> Path | None:
        milder = [done for done in self.trials if 0 < done <= rate]
        return self.folder(self.trials[max(milder)]) if milder else None

    def bisect(
        self,
        allocator: Allocator,
        too_bold: Callable[[Trial], bool],
        count: int,
        first: float | None,
        most: float,
    ) -> None:
        """Close in on the rate at which trials turn too bold. Halving is on the logarithm of the cost,
        since the step from 96% to 98% doubles the gain just as the step from 0% to 50% does."""
        for turn in range(count):
            high = min(
                (rate for rate, trial in self.trials.items() if rate and too_bold(trial)), default=most
            )
            low = max((rate for rate in self.trials if rate < high), default=0.0)
            between = 1 - np.geomspace(1 - low, max(1 - high, 1e-4), self.width + 2)[1:-1]
            if turn == 0 and first and first > low:
                between[len(between) // 2] = min(first, most)
            elif (1 - low) < _RESOLUTION * (1 - high):
                if high in self.trials or not high:
                    return
                between = np.array([high])
            if not self.attempt_new(allocator, sorted(between.tolist())):
                return


def _record(order: Order) -> Path:
    return order.folder.with_name(f"{order.folder.name}.json")


def _checksum(record: Path, content: bytes) -> bytes:
    """Of a record, and of the files in the folder that has its name."""
    digest = hashlib.sha256(content)
    for path in sorted(record.with_suffix("").glob("*")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest().encode()


def _remember(record: Path, text: str) -> None:
    record.write_bytes(b"%b %b" % (_checksum(record, text.encode()), text.encode()))


def _recall(record: Path) -> str:
    """Empty if the work has to be done: never finished, or torn by a kill or a power cut."""
    checksum, _, content = record.read_bytes().partition(b" ") if record.exists() else (b"", b"", b"")
    return content.decode() if checksum == _checksum(record, content) else ""


def _badness(trial: Trial) -> tuple[float, float]:
    return -min(trial.recovery.chance, SURE), trial.recovery.valid.upper_bound


def _summary(trial: Trial, final: bool, resumed: bool) -> str:
    valid, figures = trial.recovery.valid, trial.figures
    return (
        f"{'Finalist' if final else 'Trial'} at {trial.rate:.1%}: {figures.speedup:.1f}× faster, "
        f"{figures.size_ratio:.1f}× smaller, "
        f"validation loss {valid.loss:.3%} (at most {valid.upper_bound:.3%}), "
        f"{trial.recovery.chance:.0%} likely to pass the gate{' (resumed)' * resumed}"
    )
