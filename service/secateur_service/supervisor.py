"""`secateur serve`: BentoML workers on one socket, replaced at once when they die.

BentoML's own supervisor takes up to ten seconds to replace a worker, and in a container never does.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from secateur_core.errors import InputError, SecateurError
from secateur_core.files import scratch_folder
from secateur_core.home.store import Store
from secateur_core.settings import Settings
from secateur_service.access import is_loopback
from secateur_service.cpus import worker_count
from secateur_service.limits import UPLOAD_SECONDS

SUPERVISOR_PID = "SECATEUR_SUPERVISOR_PID"
_KEEP_ALIVE_SECONDS = 75
"""Longer than load balancers keep an idle connection, so that they never write to one that is closing."""
_FAILED_STARTS = 3


def base_url(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.serve.host, settings.serve.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.serve.port}"


def environment(settings: Settings) -> dict[str, str]:
    """This process's variables, with the settings that a child needs laid over them."""
    sections = {
        "serve": settings.serve.model_dump(exclude_none=True),
        "loop": settings.loop.model_dump(include={"attribution_window", "tick"}),
    }
    variables = {
        f"SECATEUR_{section}__{name}".upper(): value if isinstance(value, str) else json.dumps(value)
        for section, values in sections.items()
        for name, value in values.items()
    }
    variables |= {"SECATEUR_HOME": Store(settings.home).home, "SECATEUR_NAME": settings.name}
    if settings.token:
        variables["SECATEUR_TOKEN"] = settings.token.get_secret_value()
    if paths := os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(
            str(Path(path).resolve()) for path in paths.split(os.pathsep)
        )
    return {**os.environ, **variables}


def listen(settings: Settings) -> socket.socket:
    host, port = settings.serve.host, settings.serve.port
    if not settings.token and not is_loopback(host):
        print(f"SECATEUR_TOKEN is not set, so {host} answers only callers on this machine.", file=sys.stderr)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Try --host or --port.") from None


def serve(settings: Settings, parent: int | None = None) -> None:
    """Run until SIGTERM or Ctrl-C, or until the process `parent` is gone."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    # Metrics are memory-mapped files, and touching one on a full disk kills the process.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with listen(settings) as listener, scratch_folder(memory) as folder:
        variables = environment(settings) | {
            "PROMETHEUS_MULTIPROC_DIR": str(folder),
            "BENTOML_HOME": f"{folder}/bentoml",
            SUPERVISOR_PID: str(os.getpid()),
            "OPENBLAS_NUM_THREADS": "1",
        }
        workers = [
            _Worker(index, listener, folder, variables) for index in range(worker_count(settings.serve))
        ]
        print(f"Listening on {base_url(settings)}. Workers: {len(workers)}.", file=sys.stderr)
        try:
            while not signals and parent in (None, os.getppid()):
                for worker in workers:
                    worker.keep_alive()
                time.sleep(0.05)
        finally:
            listener.close()
            for worker in workers:
                worker.process.terminate()
            deadline = time.monotonic() + settings.serve.drain_seconds + 2 * UPLOAD_SECONDS
            # A second Ctrl-C stops the waiting. Recovery seals what the workers then leave.
            while any(worker.process.poll() is None for worker in workers):
                if signals.count(signal.SIGINT) > 1 or time.monotonic() > deadline:
                    for worker in workers:
                        worker.process.kill()
                time.sleep(0.02)


class _Worker:
    def __init__(self, index: int, listener: socket.socket, folder: Path, variables: dict[str, str]) -> None:
        command = [
            *(sys.executable, "-m", "_bentoml_impl.worker.service", "secateur_service.bento:Secateur"),
            f"--fd={listener.fileno()}",
            f"--worker-id={index + 1}",
            f"--timeout-keep-alive={_KEEP_ALIVE_SECONDS}",
            f"--timeout-graceful-shutdown={UPLOAD_SECONDS}",
        ]
        # BentoML imports from the working directory, so that is not the user's.
        self._start = partial(
            subprocess.Popen,
            command,
            cwd=folder,
            env=variables,
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,
        )
        self._failures = 0
        self.process, self._started = self._start(), time.monotonic()

    def keep_alive(self) -> None:
        if (status := self.process.poll()) is None:
            return
        # A worker that was killed is always replaced. One that keeps giving up by itself will not get better.
        gave_up = status > 0 and time.monotonic() - self._started < 60
        self._failures = self._failures + 1 if gave_up else 0
        if self._failures >= _FAILED_STARTS:
            raise SecateurError(f"A worker failed {_FAILED_STARTS} times in a row. Its errors are above.")
        print(f"Worker {self.process.pid} ended with status {status}. Starting another.", file=sys.stderr)
        self.process, self._started = self._start(), time.monotonic()
