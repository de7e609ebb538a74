"""The requests that a worker and the controller make of S3, counted in front of MinIO, and a worker's tidying
of an old journal.

    python -m loadtest.store
"""

import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil

from loadtest.journal import running
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.journal import segments, trimming
from secateur_service.process import free_port
from tests.deploy.programs import Minio
from tests.deploy.relay import relaying
from tests.support.models import register_ranker
from tests.support.servers import wait_for

SECONDS, SEGMENTS = 60, 121_000
ROW = {"user": "u1", "item": 1, "price": 2.0}


def live(home: str | Path) -> Registry:
    registry = Registry(Store(home))
    RolloutLog(registry).adopt_first(register_ranker(registry).version)
    return registry


def count_requests(folder: Path) -> None:
    minio, port = Minio(folder), free_port()
    minio.start()
    os.environ |= minio.environment | {"XDG_STATE_HOME": str(folder)}
    with ExitStack() as stack, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        stack.callback(minio.stop)
        home, relays = live("s3://home/count").store.home, {}
        commands = {
            "worker": f"serve --workers 1 --port {port}",
            "controller": f"control --control-port {free_port()}",
        }
        for name, words in commands.items():
            relays[name] = stack.enter_context(relaying(minio))
            stack.enter_context(running(home, words, AWS_ENDPOINT_URL=relays[name].url))
        wait_for(lambda: client.get("/readyz").is_success)
        for state in ("idle", "busy"):
            time.sleep(15)
            before = {name: relay.counts.copy() for name, relay in relays.items()}
            end = time.monotonic() + SECONDS
            while time.monotonic() < end:
                if state == "busy":
                    client.post("/v1/predict", json={"rows": [ROW]}).raise_for_status()
                time.sleep(0.2)
            print(
                f"In {SECONDS} s, {state}:",
                {name: dict(relays[name].counts - before[name]) for name in relays},
            )


def tidy_old_journal(folder: Path) -> None:
    registry, start = live(folder), time.time() - 10 * SEGMENTS
    for number in range(SEGMENTS):
        name = segments.sealed_name(start + 10 * number, "old", number, start + 10 * number + 9, 0, 0, 1)
        (path := folder / segments.segment_key(registry, name)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    before, spent = psutil.Process().memory_info().rss, []
    for _ in range(80):
        began = time.process_time()
        trimming.trim(registry, trimming.load_usage(registry), 2**40, 15 * 86_400, ())
        spent.append(time.process_time() - began)
    grown = (psutil.Process().memory_info().rss - before) / 1e6
    most, last = (f"{1e3 * seconds:.0f} ms" for seconds in (max(spent), spent[-1]))
    print(f"A round in {SEGMENTS:,} segments: {most} at most, {last} once all are measured, {grown:.0f} MB")


if __name__ == "__main__":
    for part in (tidy_old_journal, count_requests):
        with tempfile.TemporaryDirectory() as name:
            part(Path(name))
