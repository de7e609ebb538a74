"""How many impressions a second the controller takes on one core, and whether its memory grows.

    python -m bench.loop.controller prepare HOME
    python -m bench.loop.controller history HOME

`history` journals 50,000 simulated impressions for each second of an injected clock, with a default dense
parent to score and a candidate in the shadow.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

os.environ["POLARS_MAX_THREADS"] = "1"

import numpy as np
import psutil

from secateur.controller.tick import Controller
from secateur.rollouts import transitions
from secateur.simulation.backtest import Clock, Rehearsal
from secateur.simulation.traffic import COLUMNS, as_rows
from secateur.simulator import CONTEXT, ITEM, Simulator, World
from secateur_core.features.conform import conform
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.journal.blocks import (
    Feedback,
    Request,
    encode,
    feedback_batch,
    pack_columns,
    request_batch,
)
from secateur_core.journal.writer import JournalWriter
from secateur_core.settings import load_settings

RATE, START, NAMES = 50_000, World().start, [*CONTEXT, *ITEM]


def resident_mib() -> int:
    return psutil.Process().memory_info().rss >> 20


def prepare(home: Path) -> None:
    """The default parent's shape is what matters here, so it is trained briefly."""
    settings = load_settings(train={"max_epochs": 1}, compress={"rate": 0.9, "budget": 0.2, "effort": 0.1})
    rehearsal = Rehearsal(home, settings, START)
    first = rehearsal.go_live(as_rows(Simulator(clock=rehearsal.clock).log(20_000)))
    rehearsal.engine.close()
    twin = rehearsal.registry.register_point(rehearsal.registry.manifest(first), 0).version
    rehearsal.log.change(lambda current: transitions.shadow(current, twin))


def one_second(registry: Registry, candidates: int, shown: int) -> list[tuple[bytes, list[int], list[int]]]:
    """The journaled values, shown rows and clicked rows of each request."""
    simulator = Simulator(clock=registry.clock)
    rows = simulator.react(simulator.requests(RATE // shown, candidates))
    scores = Scorer.from_registry(registry, "v2").score_frame(conform(rows, COLUMNS)).reshape(-1, candidates)
    values, requests = rows.to_dict(as_series=False), []
    for first, own in zip(range(0, rows.height, candidates), scores, strict=True):
        context = {name: values[name][first] for name in CONTEXT}
        items = {name: values[name][first : first + candidates] for name in ITEM}
        best = np.argsort(-own)[:shown].tolist()
        clicked = [row for row in best if values["click"][first + row]]
        columns = [[context[name]] if name in context else items[name] for name in NAMES]
        requests.append((own.tobytes() + pack_columns(columns), best, clicked))
    return requests


def history(prepared: Path, seconds: int, candidates: int, shown: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        clock = Clock(START)
        registry = Registry(Store(shutil.copytree(prepared, Path(folder, "home"))), clock=clock)
        settings = load_settings(loop={"attribution_window": 2, "period": 2, "deadline": 2})
        second, writer = one_second(registry, candidates, shown), JournalWriter(registry)
        controller, revision = Controller(registry, settings), RolloutLog(registry).newest_number()
        writer.seal()
        spent, memory = 0.0, []
        for step in range(seconds):
            requests, feedback = [], []
            for number, (values, best, clicked) in enumerate(second):
                name, unit = f"default~{step:012x}{number:012x}", f"u{step}-{number}"
                requests.append(
                    Request(name, unit, "v2", "v2", revision, 1.0, 1e-4, None, candidates, 0, len(values))
                )
                feedback.append(Feedback(name, best, clicked))
            writer.append(request_batch(encode(NAMES), requests, b"".join(values for values, _, _ in second)))
            writer.append(feedback_batch(feedback))
            clock.now += 1
            writer.seal()
            if step % 2:
                began = time.process_time()
                snapshot = controller.tick()
                spent += time.process_time() - began
            if (step + 1) % (seconds // 10) == 0:
                memory.append(resident_mib())
        writer.close()
    impressions = snapshot.totals["v2"].impressions
    assert impressions >= (seconds - 4) * RATE
    assert snapshot.comparisons[0].pooled
    figures = {
        "impressions": impressions,
        "per_cpu_second": round(impressions / spent),
        "resident_mib": memory,
    }
    print(json.dumps({"candidates": candidates, "shown": shown} | figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["prepare", "history"])
    parser.add_argument("home", type=Path)
    parser.add_argument("--seconds", type=int, default=80)
    parser.add_argument("--candidates", type=int, default=30)
    parser.add_argument("--shown", type=int, default=10)
    options = parser.parse_args()
    if options.part == "prepare":
        prepare(options.home)
    else:
        history(options.home, options.seconds, options.candidates, options.shown)


if __name__ == "__main__":
    main()
