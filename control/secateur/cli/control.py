"""Commands that run the controller."""

import signal
import threading
from collections.abc import Callable
from typing import Annotated

import typer

from secateur.cli.common import Home, Name, Prometheus, open_home
from secateur.cli.serving import Host, Port, Workers
from secateur_core.errors import SecateurError

ControlPort = Annotated[int | None, typer.Option(help="The port of the status page and its metrics (3001).")]
Schedule = Annotated[
    bool | None,
    typer.Option(
        "--schedule/--no-schedule", help="Start the re-prune job when it is due (on).", show_default=False
    ),
]

app = typer.Typer()


def wait_for_signal(going: Callable[[], bool] = lambda: True) -> bool:
    """True at SIGTERM or Ctrl-C, and False as soon as `going` is."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    while going() and not stop.wait(0.2):
        pass
    return stop.is_set()


@app.command()
def control(
    host: Host = None,
    control_port: ControlPort = None,
    schedule: Schedule = None,
    prometheus: Prometheus = None,
    home: Home = None,
    name: Name = None,
) -> None:
    """Run the controller for every model in the home, with its schedule and status page."""
    from secateur.controller.process import running_control

    loop = {"control_port": control_port, "run_schedule": schedule, "prometheus": prometheus}
    settings, _ = open_home(home, name, serve={"host": host}, loop=loop)
    with running_control(settings) as url:
        typer.echo(f"The status page is at {url}", err=True)
        wait_for_signal()


@app.command()
def up(
    host: Host = None,
    port: Port = None,
    control_port: ControlPort = None,
    workers: Workers = None,
    schedule: Schedule = None,
    prometheus: Prometheus = None,
    home: Home = None,
    name: Name = None,
) -> None:
    """Run the service and the controller together."""
    from secateur.controller.process import running_control
    from secateur_service.process import running_service

    loop = {"control_port": control_port, "run_schedule": schedule, "prometheus": prometheus}
    settings, _ = open_home(home, name, serve={"host": host, "port": port, "workers": workers}, loop=loop)
    with running_control(settings) as url, running_service(settings, ready=False) as service:
        typer.echo(f"The service is at {service.url}, and the status page at {url}", err=True)
        if not wait_for_signal(lambda: service.process.poll() is None) and service.process.returncode:
            raise SecateurError("The service stopped. Its messages say why.")
