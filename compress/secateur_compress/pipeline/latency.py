"""Bytes and latency, measured on exported files."""

import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from secateur_core.home.manifest import MODEL, SAMPLE, SCHEMA, Figures
from secateur_core.runtime import open_session

_BLOCK_SECONDS = 0.004
_FEWEST_ROUNDS = 5


def time_interleaved(calls: Sequence[Callable[[], object]], seconds: float = 0.4) -> np.ndarray:
    """Seconds for each call, a row for each round. Taking turns spreads any drift in the machine over all.

    The clock is the thread's CPU time, which is the latency of a one-thread session on a free core, and
    is not inflated when a service shares the machine.
    """

    def block(call: Callable[[], object], repeats: int) -> float:
        start = time.thread_time()
        for _ in range(repeats):
            call()
        return (time.thread_time() - start) / repeats

    for call in calls:
        call()
    repeats = [max(1, round(_BLOCK_SECONDS / max(block(call, 1), 1e-6))) for call in calls]
    rounds: list[list[float]] = []
    deadline = time.thread_time() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.thread_time() < deadline:
        rounds.append([block(call, count) for call, count in zip(calls, repeats, strict=True)])
    return np.array(rounds)


def model_call(model: Path | bytes, inputs: Mapping[str, np.ndarray]) -> Callable[[], object]:
    return partial(open_session(model).run, None, dict(inputs))


def read_sample(folder: Path) -> dict[str, np.ndarray]:
    with np.load(folder / SAMPLE) as sample:
        # Text is stored at a fixed width, and reaches a served graph as Python strings.
        return {
            name: values.astype(object) if values.dtype.kind == "U" else values
            for name, values in sample.items()
        }


def measure(folder: Path, parent: Path | None = None) -> Figures:
    """Measure the model in a folder, against the one in `parent` if that is given."""
    folders = [folder, parent] if parent else [folder]
    rounds = time_interleaved([model_call(each / MODEL, read_sample(each)) for each in folders])
    ratios = rounds[:, -1] / rounds[:, 0]
    medians = np.median(np.random.default_rng(0).choice(ratios, (400, len(ratios))), axis=1)
    low, high = np.quantile(medians, (0.025, 0.975))
    sizes = [(each / MODEL).stat().st_size for each in folders]
    return Figures(
        onnx_bytes=sizes[0],
        vocabulary_bytes=(folder / SCHEMA).stat().st_size if (folder / SCHEMA).exists() else 0,
        latency_ms=1000 * np.median(rounds[:, 0]),
        latency_rows=len(next(iter(read_sample(folder).values()))),
        speedup=np.median(ratios),
        speedup_interval=(low, high),
        size_ratio=sizes[-1] / sizes[0],
        cpu=cpu_name(),
    )


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
