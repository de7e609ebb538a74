"""Long checks of a running service: rollout changes under load, a million requests, and killed workers."""

import argparse
import http.client
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import polars as pl
import psutil

from loadtest import load
from loadtest.workloads import RESULTS, copy_home, criteo_home, raw_rows, workloads
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog, split
from secateur_core.journal.export import export_journal
from secateur_core.journal.watermarks import Watermarks
from secateur_service.process import ServiceProcess
from tests.support.servers import metric, service, wait_for


@dataclass
class Traffic:
    acknowledged: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    versions: set[str] = field(default_factory=set)

    def wait_for_more(self) -> None:
        count = len(self.acknowledged)
        wait_for(lambda: len(self.acknowledged) > count + 20)


@contextmanager
def traffic(url: str, bodies: Sequence[bytes], clients: int = 4) -> Iterator[Traffic]:
    """Clients that predict and then report a click, for as long as the block runs."""
    seen, stop = Traffic(), threading.Event()

    def post(connection: http.client.HTTPConnection, path: str, body: bytes) -> dict[str, str]:
        connection.request("POST", path, body)
        response = connection.getresponse()
        document = json.load(response)
        if response.status != 200:
            raise http.client.HTTPException(document)
        return document

    def client() -> None:
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)
        while not stop.is_set():
            try:
                answer = post(connection, "/v1/predict", random.choice(bodies))
                seen.versions.add(answer["version"])
                click = json.dumps({"request_id": answer["request_id"], "clicked": [0]}).encode()
                seen.acknowledged.append(post(connection, "/v1/feedback", click)["request_id"])
            except (OSError, http.client.HTTPException) as error:
                seen.failures.append(repr(error))
                connection.close()
        connection.close()

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield seen
        finally:
            stop.set()
    for each in running:
        each.result()


def change_rollouts(running: ServiceProcess, registry: Registry, versions: Sequence[str], count: int) -> None:
    """Each change is served before the next is made, and two in three load or drop a version."""
    first, second = versions
    splits = [{first: 50, second: 50}, {second: 100}, {first: 100}]
    for number in range(count):
        rollout = RolloutLog(registry).change(
            partial(split, percents=splits[number % 3], reason="A load test.")
        )
        wait_for(lambda wanted=rollout.revision: metric(running.url, "secateur_served_revision") == wanted)


def kill_workers(running: ServiceProcess, seen: Traffic, count: int) -> list[float]:
    """Kill all the workers at once, `count` times. Returns how long each pause in service was."""
    pauses = []
    for _ in range(count):
        seen.wait_for_more()
        time.sleep(random.uniform(0, 0.3))
        started = time.monotonic()
        for worker in psutil.Process(running.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        seen.wait_for_more()
        pauses.append(time.monotonic() - started)
    return pauses


def lost_clicks(registry: Registry, seen: Traffic) -> set[str]:
    """Acknowledged clicks that the sealed journal cannot join to their requests. The service has stopped."""
    assert all(mark.closed for mark in Watermarks(registry).read().values()), (
        "A dead worker's segments were not sealed."
    )
    with tempfile.TemporaryDirectory() as folder:
        export_journal(registry, Path(folder, "journal.parquet"))
        clicked = pl.read_parquet(Path(folder, "journal.parquet")).filter("clicked")
    return set(seen.acknowledged) - set(clicked["request_id"])


def _reloads(registry: Registry, versions: Sequence[str], bodies: Sequence[bytes]) -> None:
    with service(registry.store.home) as running, traffic(running.url, bodies) as seen:
        change_rollouts(running, registry, versions, 12)
        memory = [load.megabytes(running.process.pid)]
        for _ in range(5):
            change_rollouts(running, registry, versions, 21)
            memory.append(load.megabytes(running.process.pid))
    print(f"117 rollout changes, {2 * len(seen.acknowledged):,} requests, {len(seen.failures)} failed")
    print("MB after 12 changes and each 21 more:", *map(round, memory))
    assert not seen.failures and seen.versions == set(versions) and memory[-1] < 1.1 * memory[0]


def _million(registry: Registry, versions: Sequence[str], bodies: Sequence[bytes]) -> None:
    with service(registry.store.home, journal_seal_seconds=10, journal_max_size="1GiB") as running:
        port, sent, memory = int(running.url.rpartition(":")[2]), 0, {}
        while sent < 1_000_000:
            burst = load.closed_loop(port, "/v1/predict", bodies, 3)
            assert not burst.failed
            sent += burst.requests
            memory.setdefault(sent // 200_000, load.megabytes(running.process.pid))
    print(f"{sent:,} requests, none failed. MB at each 200,000:", *map(round, memory.values()))
    assert max(memory.values()) < 1.1 * memory[0]


def _kills(registry: Registry, versions: Sequence[str], bodies: Sequence[bytes]) -> None:
    with (
        service(registry.store.home, journal_seal_seconds=10) as running,
        traffic(running.url, bodies) as seen,
    ):
        pauses = kill_workers(running, seen, 20)
    lost = lost_clicks(registry, seen)
    print(f"20 kills, {len(seen.acknowledged):,} clicks acknowledged, {len(lost)} lost")
    print(f"{len(seen.failures)} requests were cut off. Back after {min(pauses):.1f} to {max(pauses):.1f} s")
    assert not lost


def main() -> None:
    checks = {"reloads": _reloads, "million": _million, "kills": _kills}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds criteo/train.txt.gz.")
    parser.add_argument("--home", type=Path, default=RESULTS / "home", help="Where the models are kept.")
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    options = parser.parse_args()
    registry, compressed = criteo_home(options.data, options.home)
    bodies = workloads(raw_rows(registry, compressed))[0].bodies
    for name in options.checks:
        with tempfile.TemporaryDirectory() as folder:
            copy = copy_home(registry, Path(folder), compressed.version)
            checks[name](copy, [compressed.dense_version, compressed.version], bodies)


if __name__ == "__main__":
    main()
