"""The `secateur` command."""

import re
import sys

import typer

from secateur.cli import compression, demo, files, loop, rollouts, serving, tasks, versions
from secateur_core.errors import InputError, SecateurError

app = typer.Typer(
    help="Keeps a ranking model cheap and accurate in production.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (demo, compression, tasks, files, versions, rollouts, serving, loop):
    app.add_typer(module.app)


def main() -> None:
    try:
        app(prog_name="secateur")
    except (SecateurError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        # polars reports a full disk as an error of its own, with the system's message inside.
        if not (cause := re.search(r"([^:]+) \(os error \d+\)", str(error))):
            raise
        typer.echo(f"Error: cannot write to the home or the temporary folder: {cause[1].strip()}", err=True)
        sys.exit(1)
