"""The service as a child process, for commands that do something else beside it."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import httpx

from secateur_core.errors import SecateurError
from secateur_core.settings import Settings
from secateur_service.supervisor import base_url, environment, listen

_START_SECONDS = 120


@dataclass(frozen=True)
class ServiceProcess:
    url: str
    process: subprocess.Popen[bytes]
    """The supervisor. Its children are the workers."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_service(
    settings: Settings, *, ready: bool = True, log: IO[bytes] | None = None
) -> Iterator[ServiceProcess]:
    """Waits until the service can score, or without `ready` until it runs.

    Leaving the block drains it and seals the journal, and so does the death of this process. Its messages go
    to `log`, or else to standard error.
    """
    # Otherwise another server on the port would answer the probe.
    listen(settings).close()
    command = [sys.executable, "-P", "-m", "secateur_service", f"--parent={os.getpid()}"]
    with subprocess.Popen(
        command, env=environment(settings), stdin=subprocess.DEVNULL, stdout=log or 2, stderr=log
    ) as process:
        try:
            service = ServiceProcess(base_url(settings), process)
            _wait(service, "/readyz" if ready else "/livez")
            yield service
        finally:
            process.terminate()
            process.wait()


def _wait(service: ServiceProcess, probe: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(base_url=service.url, timeout=1, trust_env=False) as client:
        while service.process.poll() is None:
            with suppress(httpx.TransportError):
                # 403 comes from a running service on an outside address that has no token.
                if client.get(probe).status_code in (200, 403):
                    return
            if time.monotonic() > deadline:
                raise SecateurError(f"The service did not pass {probe} within {_START_SECONDS} s.")
            time.sleep(0.05)
    raise SecateurError("The service stopped while it was starting. Its messages say why.")
