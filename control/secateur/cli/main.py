"""The `secateur` command."""

import re
import signal
import sys

import typer

from secateur.cli import (
    compression,
    control,
    demo,
    erasure,
    files,
    past_logs,
    reprune,
    rollouts,
    serving,
    tasks,
    versions,
)
from secateur_core.errors import InputError, SecateurError

app = typer.Typer(
    help="Keeps a ranking model cheap and accurate in production.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (
    demo,
    compression,
    tasks,
    files,
    versions,
    rollouts,
    serving,
    control,
    reprune,
    past_logs,
    erasure,
):
    app.add_typer(module.app)


def main() -> None:
    # SIGTERM leaves as Ctrl-C does, so that temporary folders and child processes go too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="secateur")
    except (SecateurError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        # polars and safetensors report a full disk as errors of their own, with the system's message inside.
        if not (cause := re.search(r"([^:]+) \(os error \d+\)", str(error))):
            raise
        typer.echo(f"Error: cannot write to the home or the temporary folder: {cause[1].strip()}", err=True)
        sys.exit(1)
    finally:
        # Python takes a second to unload torch, and a signal would then end in a traceback.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
