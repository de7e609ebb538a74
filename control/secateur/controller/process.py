"""`secateur control`: a controller for each model in the home, with the metrics and the status page."""

import contextlib
import threading
from collections.abc import Iterator

from secateur.controller.supervisor import Supervisor
from secateur.status.server import serving_status
from secateur_core.clock import SteadyClock
from secateur_core.console import say
from secateur_core.errors import StoreError
from secateur_core.home.registry import Registry, model_names
from secateur_core.home.store import Store
from secateur_core.settings import Settings


@contextlib.contextmanager
def running_control(settings: Settings) -> Iterator[str]:
    """Control the home from a thread, and yield the URL of the status page."""
    store, stop = Store(settings.home), threading.Event()
    supervisors: dict[str, Supervisor] = {}
    ticker = threading.Thread(target=_tick_until, args=(stop, store, settings, supervisors), daemon=True)

    def errors() -> dict[str, int]:
        return {name: supervisor.errors for name, supervisor in supervisors.copy().items()}

    with serving_status(store, settings, errors, ticker.is_alive) as url:
        ticker.start()
        try:
            yield url
        finally:
            stop.set()
            ticker.join()


def _tick_until(
    stop: threading.Event, store: Store, settings: Settings, supervisors: dict[str, Supervisor]
) -> None:
    told, clock = False, SteadyClock()
    with contextlib.ExitStack() as closing:
        while not stop.is_set():
            # Once there is a supervisor, it reports a store that is away.
            try:
                names = set(model_names(store))
                for name in supervisors.keys() - names:
                    supervisors.pop(name).close()
                for name in names - supervisors.keys():
                    supervisors[name] = closing.enter_context(
                        contextlib.closing(Supervisor(Registry(store, name, clock), settings))
                    )
            except StoreError as error:
                if not (supervisors or told):
                    say(str(error))
                told = True
            behind = [supervisor.tick() for supervisor in supervisors.values()]
            stop.wait(0 if any(behind) else settings.loop.tick)
