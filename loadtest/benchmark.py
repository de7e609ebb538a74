"""Secateur against plain BentoML, MLServer, LitServe and mosec, with server and load on a core each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil

from loadtest import load
from loadtest.environments import HERE, python_of
from loadtest.workloads import RESULTS, Workload, copy_home, criteo_home, raw_rows, workloads
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import MODEL
from secateur_core.home.registry import Registry
from secateur_service.process import free_port
from tests.support.servers import wait_for

OURS = "Secateur"
SERVERS = (OURS, "mosec", "LitServe", "MLServer", "BentoML")
BATCHING = ("mosec", "LitServe", "BentoML")
"""These also answer single rows with their dynamic batching on."""
SERVER_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]


@dataclass(frozen=True)
class Result:
    server: str
    model: str
    workload: str
    per_second: float
    cpu_microseconds: float
    rate: float
    p50_ms: float
    p99_ms: float
    megabytes: float


def _command(server: str, port: int) -> list[object]:
    if server == OURS:
        return [sys.executable, "-m", "secateur", "serve", f"--port={port}", "--workers=1", "--home=home"]
    if server == "BentoML":
        return [
            sys.executable,
            "-m",
            "bentoml",
            "serve",
            "with_bentoml:Ranker",
            "--host=127.0.0.1",
            f"--port={port}",
        ]
    return [python_of("mlserver" if server == "MLServer" else "peers"), "-m", f"with_{server.lower()}"]


@contextmanager
def _running(server: str, registry: Registry, version: str, batch: int) -> Iterator[tuple[int, int]]:
    """Yields the server's process id and port."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, (RESULTS / "servers.log").open("ab") as log:
        copy_home(registry, Path(folder, "home"), version)
        variables = os.environ | {
            "PYTHONPATH": str(HERE / "peers"),
            "PEER_MODEL": str(registry.file(registry.manifest(version), MODEL).parent),
            "PEER_PORT": str(port),
            "PEER_BATCH": str(batch),
            "BENTOML_HOME": f"{folder}/bentoml",
        }
        command = ["taskset", "-c", str(SERVER_CORE), *map(str, _command(server, port))]
        with subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log) as process:
            try:
                yield process.pid, port
            finally:
                members = load.tree(process.pid)
                process.terminate()
                for member in psutil.wait_procs(members, timeout=3)[1]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def _check(port: int, path: str, workload: Workload, scorer: Scorer) -> None:
    def answered() -> list[object]:
        headers = {"content-type": "application/json"}
        url = f"http://127.0.0.1:{port}{path}"
        response = httpx.post(url, content=workload.bodies[0], headers=headers, timeout=60, trust_env=False)
        return [response.json()] if response.is_success else []

    [answer] = wait_for(answered)
    scores = answer["scores"] if isinstance(answer, dict) else answer
    np.testing.assert_allclose(scores, scorer.score_rows(workload.first_rows), atol=1e-5)


def _measure(
    server: str, batch: int, model: str, registry: Registry, version: str, loads: list[Workload], seconds: int
) -> Iterator[Result]:
    scorer, name = Scorer.from_registry(registry, version), server + (", batching" if batch > 1 else "")
    with _running(server, registry, version, batch) as (pid, port):
        for workload in loads:
            path = workload.path if server == OURS else "/score"
            _check(port, path, workload, scorer)
            # The fixed rate comes first, and warms the server up for the flood.
            rate = workload.common_rate
            load.open_loop(port, path, workload.bodies, rate, 0.2)
            latencies = load.open_loop(port, path, workload.bodies, rate, seconds)
            before = load.cpu_seconds(pid)
            burst = load.closed_loop(port, path, workload.bodies, seconds)
            answered = burst.requests - burst.failed
            cpu = (load.cpu_seconds(pid) - before) / answered * 1e6
            top, memory = answered / burst.seconds, load.megabytes(pid)
            yield Result(name, model, workload.name, top, cpu, rate, *_quantiles(latencies), memory)
            if server == OURS:
                assert not burst.failed
                latencies = load.open_loop(port, path, workload.bodies, top / 2, 2 * seconds)
                yield Result(name, model, workload.name, top, cpu, top / 2, *_quantiles(latencies), memory)


def _quantiles(latencies: np.ndarray) -> list[float]:
    return (np.quantile(latencies, [0.5, 0.99]) * 1000).tolist()


def _ratios(results: list[Result], model: str) -> Iterator[str]:
    for ours in {each.workload: each for each in results if each.server == OURS}.values():
        peers = [
            each
            for each in results
            if each.server != OURS and (each.model, each.workload) == (model, ours.workload)
        ]
        if best := max(peers, key=lambda each: each.per_second, default=None):
            ratio = ours.per_second / best.per_second
            yield f"{ours.workload}: {ratio:.2f}× the fastest peer with the {model} model ({best.server})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds criteo/train.txt.gz.")
    parser.add_argument("--home", type=Path, default=RESULTS / "home", help="Where the models are kept.")
    parser.add_argument(
        "--peer-models", nargs="+", choices=["dense", "compressed"], default=["dense", "compressed"]
    )
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--seconds", type=int, default=10, help="The length of each measurement.")
    options = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    registry, compressed = criteo_home(options.data, options.home)
    versions = {"dense": compressed.dense_version, "compressed": compressed.version}
    loads, results = workloads(raw_rows(registry, compressed)), []
    os.sched_setaffinity(0, {LOAD_CORE})

    print(
        "| Server | Model | Request | A second | CPU µs | At rate | p50 ms | p99 ms | MB |\n"
        + "|---" * 9
        + "|"
    )
    for server in options.servers:
        for model in ["compressed"] if server == OURS else options.peer_models:
            for batch in (1, load.CONNECTIONS // 2) if server in BATCHING else (1,):
                some = loads[:1] if batch > 1 else loads
                for result in _measure(
                    server, batch, model, registry, versions[model], some, options.seconds
                ):
                    results.append(result)
                    row = "| {} | {} | {} | {:,.0f} | {:,.0f} | {:,.0f} | {:.2f} | {:.2f} | {:.0f} |"
                    print(row.format(*asdict(result).values()))
    for model in options.peer_models:
        print("", *_ratios(results, model), sep="\n")
    (RESULTS / "benchmark.json").write_text(json.dumps(list(map(asdict, results)), indent=1))


if __name__ == "__main__":
    main()
