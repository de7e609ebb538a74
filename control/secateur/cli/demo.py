"""The demo."""

import contextlib
from typing import Annotated

import typer

from secateur.cli.common import Json, Prometheus, answer, open_home
from secateur.cli.control import ControlPort, wait_for_signal
from secateur.cli.serving import Port
from secateur_core.errors import InputError
from secateur_core.files import scratch_folder

app = typer.Typer()


@app.command()
def demo(
    leave: Annotated[bool, typer.Option("--exit", help="Stop when the story is told.")] = False,
    port: Port = None,
    control_port: ControlPort = None,
    prometheus: Prometheus = None,
    home: Annotated[str | None, typer.Option(help="An empty home to keep (a temporary one).")] = None,
    as_json: Json = False,
) -> None:
    """Run the whole loop on simulated traffic: compress, roll out, drift, re-prune, promote, refuse."""
    from secateur.simulation.demo import SETTINGS, Demo, port_or_free
    from secateur_core.home.registry import model_names

    sections = SETTINGS | {
        "serve": SETTINGS["serve"] | {"port": port or port_or_free(3000)},
        "loop": SETTINGS["loop"]
        | {"control_port": control_port or port_or_free(3001), "prometheus": prometheus},
    }
    with contextlib.nullcontext(home) if home else scratch_folder() as folder:
        settings, registry = open_home(str(folder), "default", **sections)
        if model_names(registry.store):
            raise InputError(f"{registry.store.home} holds models already, and the demo needs an empty home.")
        with Demo(registry, settings).played() as outcome:
            text = (
                "\nIn {seconds:.0f} s and {requests:,} simulated requests, none of which failed, {first} "
                "was rolled out, grew stale and was replaced by {promoted}. Its return was refused."
            ).format(**outcome)
            if not leave:
                text += (
                    "\nStill running; Ctrl-C stops it. Look at:\n  {status_page}\n  {service}\n"
                    "  secateur status --home {home}"
                ).format(**outcome)
            answer(as_json, outcome, text)
            if not leave:
                wait_for_signal()
