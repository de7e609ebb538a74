"""Hours of Criteo ranking requests at a steady rate, with default settings and an injected clock.

    python -m loadtest.steady DATA [--rate 2000] [--minutes 140]

Two workers' recorders and the controller are the real ones. Scoring is done once, and HTTP is left out, so
that the run takes less time than it stands for. It writes about 25 GB.
"""

import argparse
import tempfile
import time
from itertools import count, cycle
from pathlib import Path

import numpy as np
import psutil

from loadtest.journal import SHOWN, criteo_log, draw_bodies
from loadtest.workloads import RESULTS, copy_home, criteo_home
from secateur.controller.tick import Controller
from secateur.simulation.backtest import Clock
from secateur_core.home.registry import Registry
from secateur_core.journal.blocks import Feedback
from secateur_core.settings import load_settings
from secateur_service import scoring
from secateur_service.engine import Engine

BATCH, UNITS = 4, 1_000_000


def journal_bytes(home: Path) -> int:
    return sum(path.stat().st_size for path in home.glob("**/journal/**/*") if path.is_file())


def run(registry: Registry, clock: Clock, bodies: list[bytes], rate: int, minutes: int) -> None:
    settings, random, ids = load_settings(serve={"workers": 2}), np.random.default_rng(), count()
    engines = [Engine(registry.store, settings.serve, clock=clock) for _ in range(2)]
    for engine in engines:
        engine.refresh()
    jobs = list(map(engines[0].admit_rank, bodies))
    scoring.score(jobs)
    reports = []
    for job in jobs:
        shown = np.argsort(-job.result)[:SHOWN].tolist()
        reports.append((shown, [row for row in shown if random.random() < job.result[row]]))
    recorders, starts = [engine.recorders["default"] for engine in engines], cycle(range(0, len(jobs), BATCH))
    controller, most, spent = Controller(registry, settings), 0, 0.0
    for second in range(1, 60 * minutes + 1):
        for step, units in enumerate(random.integers(UNITS, size=(rate // BATCH, BATCH)).tolist()):
            clock.now += BATCH / rate
            batch = jobs[(start := next(starts)) : start + BATCH]
            for job, unit in zip(batch, units, strict=True):
                job.request_id, job.unit = f"default~5b1c0e7a9d4f2386{next(ids):x}", f"u{unit}"
            recorders[step % 2].record(batch)
            for job, report in zip(batch, reports[start : start + BATCH], strict=True):
                recorders[1 - step % 2].acknowledge(Feedback(job.request_id, *report))
        for recorder in recorders:
            recorder.compress()
            if second % settings.serve.journal_seal_seconds == 0:
                recorder.seal()
                most = max(most, journal_bytes(Path(registry.store.home))) if second % 60 == 0 else most
                recorder.tidy()
        if second % settings.loop.tick == 0:
            began = time.process_time()
            snapshot = controller.tick()
            spent += time.process_time() - began
        if second % 600 == 0:
            assert snapshot and snapshot.books.acknowledged == SHOWN * rate * second
            print(
                f"{second // 60} min: chance {snapshot.journal_chance:.2f}, journal at most "
                f"{most / 2**30:.1f} GiB, "
                f"{psutil.Process().memory_info().rss / 2**30:.1f} GiB resident, controller "
                f"{spent / 600:.2f} cores, "
                f"{snapshot.books.states}",
                flush=True,
            )
            spent = 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="The folder that holds criteo/train.txt.gz.")
    parser.add_argument("--home", type=Path, default=RESULTS / "home", help="Where the models are kept.")
    parser.add_argument("--rate", type=int, default=2_000)
    parser.add_argument("--minutes", type=int, default=140)
    options = parser.parse_args()
    source, compressed = criteo_home(options.data, options.home)
    bodies = draw_bodies(criteo_log(options.data), "rank, 26 item columns", 2_000, time.time_ns())
    with tempfile.TemporaryDirectory() as folder:
        clock = Clock(time.time())
        registry = Registry(copy_home(source, Path(folder), compressed.version).store, clock=clock)
        run(registry, clock, bodies, options.rate, options.minutes)


if __name__ == "__main__":
    main()
