"""The BentoML service. BentoML builds it and runs its workers, and `App` answers in them."""

import asyncio
import gc
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import bentoml

from secateur_core.settings import load_settings
from secateur_service.cpus import worker_count
from secateur_service.supervisor import SUPERVISOR_PID

if TYPE_CHECKING:
    from secateur_service.routes import Worker

_settings = load_settings()


class _DirectService(bentoml.Service):
    """Leaves out BentoML's middleware, which costs more than a request's own work and labels by raw path."""

    def to_asgi(self, is_main: bool = True) -> Any:
        from uvicorn.config import HTTP_PROTOCOLS

        from secateur_service.app import App

        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s worker %(process)d: %(message)s"))
        logger = logging.getLogger("secateur")
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
        # uvicorn prepares a line for each request if any handler could take it.
        access = logging.getLogger("uvicorn.access")
        access.handlers, access.propagate = [], False
        # BentoML has no option for the protocol, and asks uvicorn for this one.
        HTTP_PROTOCOLS["auto"] = "secateur_service.fast_lane:FastLane"
        return App(_settings, _settle_in)

    @property
    def openapi_spec(self) -> Any:
        from secateur_service.openapi import document
        from secateur_service.routes import OPERATIONS

        return document(OPERATIONS)


@bentoml.service(
    name="secateur",
    service_class=_DirectService,
    workers=worker_count(_settings.serve),
    http={"host": _settings.serve.host, "port": _settings.serve.port},
)
class Secateur:
    """Serves the models of a Secateur home behind their rollouts."""


def _settle_in(worker: "Worker") -> None:
    """Set up a worker's process, once its models are loaded and uvicorn has its signal handlers."""
    loop, stop = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)
    supervisor = int(os.environ.get(SUPERVISOR_PID) or os.getppid())
    assert callable(stop)

    def drain(number: int, frame: Any) -> None:
        worker.draining = True
        loop.call_soon_threadsafe(loop.call_later, _settings.serve.drain_seconds, stop, number, None)

    def watch_supervisor() -> None:
        # An orphan would hold the port against the next server.
        if os.getppid() == supervisor:
            loop.call_later(0.5, watch_supervisor)
        else:
            stop(signal.SIGTERM, None)

    signal.signal(signal.SIGTERM, drain)
    watch_supervisor()
    # The event loop waits this long for the interpreter, each time, while another thread loads or parses.
    sys.setswitchinterval(0.0005)
    # A full collection would otherwise walk every imported module, and stall requests meanwhile.
    gc.freeze()
    gc.set_threshold(20_000)
