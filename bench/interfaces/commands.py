"""Each command in a fresh process, with default settings, on a simulated log."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from bench.processes import COMMAND, timed
from secateur.labelling.labelled import list_labelled
from secateur.rollouts import transitions
from secateur.simulator import Simulator, World
from secateur_core.console import say
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_service.process import free_port

LOG = "log.csv --label click --unit user --time timestamp"
ROLLOUT = (
    "split v2=90 v1=10",
    "rollback",
    "shadow v1",
    "start v1",
    "pause",
    "resume",
    "approve",
    "promote v2",
)
VERSIONS, REVISIONS = 250, 1_000
"""Ten years of monthly runs."""


def measure(folder: Path, large: bool) -> Iterator[tuple[str, str]]:
    rows = 2_000_000 if large else 20_000
    simulator = Simulator(World(seed=8, users=rows // 20, items=rows // 200))
    simulator.log(rows, over=20 * 86_400).write_csv(folder / "log.csv")
    (folder / "secateur.yaml").write_text("loop: {attribution_window: 1s, tick: 0.1s}\n")
    registry = Registry(Store(folder / ".secateur"))

    def run(words: str, name: str = "") -> tuple[str, str]:
        seconds, megabytes = timed(COMMAND, *words.split(), folder=folder)
        say(f"{words}: {seconds:.2f} s")
        return (
            f"`{name or words.split()[0]}`",
            f"{seconds:.{1 if seconds >= 1 else 2}f} s, {megabytes:,.0f} MB",
        )

    yield from map(
        run, ("--help", f"train {LOG}", "compress", "score log.csv --out scores.csv", "export v2 out")
    )
    simulator.log(rows // 2, over=0.0).write_csv(folder / "later.csv")
    yield from map(run, ("ingest later.csv", "reprune"))
    timed(COMMAND, "rollout", "promote", "v1", folder=folder)
    timed(COMMAND, "rollout", "promote", "v2", folder=folder)

    port, control_port = free_port(), free_port()
    with _started(folder, f"serve --port {port}", port) as seconds:
        yield "`serve`, until ready", f"{seconds:.1f} s"
        yield run(f"replay {LOG} --url http://127.0.0.1:{port} --limit {rows // 20}")
    yield run("journal --out served.parquet")
    time.sleep(2)
    with _started(folder, f"control --control-port {control_port}", control_port) as seconds:
        started = time.perf_counter()
        while sum(file.rows for file in list_labelled(registry)) < rows // 20:
            time.sleep(0.05)
        yield "`control`, until that is labelled", f"{seconds + time.perf_counter() - started:.1f} s"
    if large:
        _age(registry)
    with _started(folder, f"up --port {port} --control-port {control_port}", port) as seconds:
        yield "`up`, until ready", f"{seconds:.1f} s"
        for path in ("/", "/metrics", "/models/default/v2"):
            started = time.perf_counter()
            httpx.get(f"http://127.0.0.1:{control_port}{path}", trust_env=False).raise_for_status()
            yield f"The control port's first `{path}`", f"{time.perf_counter() - started:.2f} s"
    yield from map(
        run, ("status", "versions", "pick v2 0", "exclude --from 2020-01-01 --to 2020-01-02", "clean")
    )
    yield from (run(f"rollout {words}", f"rollout {words.split()[0]}") for words in ROLLOUT)
    (folder / "secateur.yaml").unlink()
    yield run(f"backtest {LOG}")


def _age(registry: Registry) -> None:
    log, child = RolloutLog(registry), registry.manifest("v2")
    for _ in range(VERSIONS):
        registry.register_point(child, 0)
    for _ in range(REVISIONS // 2):
        log.change(lambda current: transitions.pause(current, registry.clock()))
        log.change(lambda current: transitions.resume(current, registry.clock()))


@contextmanager
def _started(folder: Path, words: str, port: int) -> Iterator[float]:
    """Yields the seconds until /readyz passed."""
    started, command = time.perf_counter(), [sys.executable, "-m", "secateur", *words.split()]
    with subprocess.Popen(command, cwd=folder) as process, httpx.Client(trust_env=False) as client:
        try:
            while True:
                assert process.poll() is None, f"{words} stopped."
                with suppress(httpx.TransportError):
                    if client.get(f"http://127.0.0.1:{port}/readyz").is_success:
                        break
                time.sleep(0.02)
            yield time.perf_counter() - started
        finally:
            process.terminate()
