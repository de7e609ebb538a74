"""The journal on Criteo: its size, what it costs the service, and how fast it is read.

    python -m loadtest.journal DATA size reading
    python -m loadtest.journal DATA throughput --baseline CHECKOUT

`--baseline` is a checkout whose journal has format 1. Every request has rows drawn anew from the whole log.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("POLARS_MAX_THREADS", "1")

import httpx
import msgspec
import numpy as np
import polars as pl

from loadtest import load
from loadtest.workloads import RESULTS, copy_home, criteo_home
from secateur.controller.tick import Controller
from secateur.labelling.intake.held import HeldSegments
from secateur.labelling.join import FeedbackJoin
from secateur.simulation.backtest import Clock
from secateur_core.home.registry import Registry
from secateur_core.journal.blocks import block, encode
from secateur_core.journal.reader import scored_rows
from secateur_core.journal.segments import list_segments
from secateur_core.settings import load_settings
from secateur_service.engine import Engine
from secateur_service.process import free_port
from tests.support.servers import wait_for

LAYOUTS = {
    "rank, 13 item columns": (100, 26),
    "rank, 26 item columns": (100, 13),
    "100 rows": (100, None),
    "1 row": (1, None),
}
"""The rows in a request, and how many columns are in its context."""
SHOWN, ROUNDS = 10, 6


def draw_bodies(log: pl.DataFrame, layout: str, count: int, seed: int) -> list[bytes]:
    """No row comes twice until all have, which keeps repeats out of the compressor's sight."""
    (size, shared), random, names = LAYOUTS[layout], np.random.default_rng(seed), log.columns
    order = np.concatenate([random.permutation(log.height) for _ in range(count * size // log.height + 1)])
    bodies = []
    for part in log[order[: count * size]].iter_slices(size):
        body: dict[str, object] = {"unit": f"u{random.integers(10**7)}"}
        if shared is None:
            body["rows"] = part.to_dicts()
        else:
            body["context"] = dict(zip(names[:shared], part.row(0), strict=False))
            body |= {"items": part[names[shared:]].to_dict(as_series=False), "top_k": SHOWN}
        bodies.append(msgspec.json.encode(body))
    return bodies


@contextmanager
def journaled(source: Registry, version: str, bodies: Sequence[bytes]) -> Iterator[tuple[Registry, int]]:
    """A home that has served these, with feedback, and the bytes that format 1 takes for the same records."""
    with tempfile.TemporaryDirectory() as folder:
        clock, format_1 = Clock(time.time()), 0
        registry = Registry(copy_home(source, Path(folder), version).store, clock=clock)
        engine = Engine(registry.store, load_settings(serve={"journal_max_size": "1TiB"}).serve, clock=clock)
        engine.refresh()
        for body in bodies:
            clock.now += 1e-3
            answer = (engine.predict if b'"rows"' in body else engine.rank)(body)
            shown = np.argsort(answer.scores)[::-1][:SHOWN].tolist()
            clicked = [
                row for row in shown if hash((answer.request_id, row)) % 1_000 < 1_000 * answer.scores[row]
            ]
            engine.feedback(
                msgspec.json.encode({"request_id": answer.request_id, "shown": shown, "clicked": clicked})
            )
            request = (
                answer.request_id,
                "u1234567",
                version,
                version,
                1,
                1.0,
                1e-4,
                None,
                "items",
                body,
                bytes(4 * len(answer.scores)),
            )
            for records in (([request], []), ([], [(answer.request_id, shown, clicked)])):
                format_1 += len(block(encode([clock.now, *records, None]), 1))
        engine.close()
        yield registry, format_1


def size(source: Registry, version: str, log: pl.DataFrame, seeds: Sequence[int]) -> None:
    for layout, (rows, _) in LAYOUTS.items():
        ratios, count = [], 400 if rows > 1 else 20_000
        for seed in seeds:
            with journaled(source, version, draw_bodies(log, layout, count, seed)) as (registry, format_1):
                ratios.append(format_1 / (stored := sum(list_segments(registry).values())))
        print(
            f"{layout}: {format_1 / count:,.0f} to {stored / count:,.0f} bytes, {_spread(ratios, '.2f')} "
            "times smaller"
        )


def read_once(registry: Registry, version: str) -> float:
    """From the store to conformed frames of the shown rows, by the controller's own parts."""
    columns, began = registry.schema(registry.manifest(version)).columns, time.process_time()
    held, join = HeldSegments(registry), FeedbackJoin(3_600)
    taken = held.take(list_segments(registry))
    join.expect(taken.requests)
    join.add(taken.feedback)
    end = registry.clock() + 1
    joined = join.join(held.requests(0, end)[0], end, end, 0, [], [version])
    _, features = scored_rows(joined.requests, joined.picks, columns, held.values_of)
    assert features.width == 39
    return features.height / (time.process_time() - began)


def reading(source: Registry, version: str, log: pl.DataFrame, seeds: Sequence[int]) -> None:
    for layout, (rows, _) in LAYOUTS.items():
        rates, whole, count = [], [], 10_000 if rows > 1 else 100_000
        for seed in seeds:
            with journaled(source, version, draw_bodies(log, layout, count, seed)) as (registry, _):
                # The first pass in a process loads the compiled loops.
                rates.append([read_once(registry, version) for _ in range(1 + (not rates))][-1])
                registry.clock.now += 5_000  # type: ignore[attr-defined]
                controller, began = Controller(registry, load_settings()), time.process_time()
                whole.append(controller.tick().books.labelled / (time.process_time() - began))  # type: ignore[union-attr]
        print(
            f"{layout}: read {_spread(rates, ',.0f')}, whole tick {_spread(whole, ',.0f')} impressions a "
            "CPU second"
        )


@contextmanager
def running(
    home: str, words: str, checkout: Path | None = None, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    paths = (
        os.pathsep.join(str(checkout / part) for part in ("core", "service", "control")) if checkout else ""
    )
    environment = os.environ | variables | {"SECATEUR_HOME": home, "PYTHONPATH": paths}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "secateur", *words.split()], env=environment
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def serving(
    source: Registry, version: str, checkout: Path | None, **variables: str
) -> Iterator[tuple[Registry, int, int]]:
    """A new home, and the port and the process id of its service."""
    with tempfile.TemporaryDirectory() as folder:
        registry, port = copy_home(source, Path(folder), version), free_port()
        with running(registry.store.home, f"serve --port {port}", checkout, **variables) as service:
            wait_for(lambda: httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success)
            time.sleep(1)
            yield registry, port, service.pid


def throughput(
    source: Registry, version: str, log: pl.DataFrame, seeds: Sequence[int], baseline: Path
) -> None:
    """Short bursts in turn, since a shared machine's speed drifts. Nothing is sampled out."""
    uncapped = {"SECATEUR_SERVE__JOURNAL_MAX_SIZE": "1TiB"}
    for layout, (rows, shared) in LAYOUTS.items():
        ratios, before, path = [], [], "/v1/rank" if shared else "/v1/predict"
        for seed in seeds:
            bodies = draw_bodies(log, layout, 400 if rows > 1 else 20_000, seed)
            with (
                serving(source, version, baseline, **uncapped) as (_, old, _),
                serving(source, version, None, **uncapped) as (_, new, _),
            ):
                bursts = [load.closed_loop(port, path, bodies, 2) for port in (old, new) * (1 + ROUNDS)][2:]
            assert not any(burst.failed for burst in bursts)
            rates = np.reshape([burst.requests / burst.seconds for burst in bursts], (ROUNDS, 2))
            ratios.append(float(np.median(rates[:, 1] / rates[:, 0])))
            before.append(float(np.median(rates[:, 0])))
        print(
            f"{layout}: {_spread(ratios, '.2f')} of the {statistics.median(before):,.0f} a second with "
            "format 1"
        )


def _spread(values: Sequence[float], pattern: str) -> str:
    return f"{statistics.median(values):{pattern}} (worst {min(values):{pattern}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="The folder that holds criteo/train.txt.gz.")
    parser.add_argument("parts", nargs="+", choices=["size", "reading", "throughput"])
    parser.add_argument("--home", type=Path, default=RESULTS / "home", help="Where the models are kept.")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    registry, compressed = criteo_home(options.data, options.home)
    log = criteo_log(options.data)
    for part in options.parts:
        more = [options.baseline.resolve()] if part == "throughput" else []
        globals()[part](registry, compressed.version, log, options.seeds, *more)


def criteo_log(data: Path) -> pl.DataFrame:
    path = data / "criteo" / "train.txt.gz"
    types = {f"column_{number}": pl.Int64 if number <= 14 else pl.String for number in range(1, 41)}
    return pl.read_csv(path, separator="\t", has_header=False, schema=types).drop("column_1")


if __name__ == "__main__":
    main()
