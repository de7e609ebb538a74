"""Options and output that the commands share."""

import contextlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from secateur_core.errors import InputError

if TYPE_CHECKING:
    from secateur_core.home.registry import Registry
    from secateur_core.settings import Settings

Home = Annotated[str | None, typer.Option(help="Where state lives: a folder or s3://… (./.secateur).")]
Name = Annotated[str | None, typer.Option(help="Which of the home's models (default).")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

Label = Annotated[str | None, typer.Option(help="The column that says whether a row was clicked.")]
Time = Annotated[str | None, typer.Option(help="The column that says when a row was shown.")]
Unit = Annotated[str | None, typer.Option(help="The column that says who saw a row: a user, a device.")]
Weight = Annotated[str | None, typer.Option(help="The column of sample weights.")]
Position = Annotated[str | None, typer.Option(help="The column that says where on the page a row was shown.")]
Group = Annotated[str | None, typer.Option(help="The column of rows that are ranked together (the unit).")]
NegativeRate = Annotated[
    str | None, typer.Option(help="The share of non-clicks that the log kept, such as 10%.")
]
Metric = Annotated[str | None, typer.Option(help="What the gate and the loop judge: auc, gauc or ndcg@K.")]
Slice = Annotated[
    list[str] | None, typer.Option("--slice", help="A column whose values are judged apart. May be repeated.")
]
Drop = Annotated[list[str] | None, typer.Option(help="A column to ignore. May be repeated.")]
Arch = Annotated[str | None, typer.Option(help="deepfm (the default), dcnv2 or dlrm.")]
Seed = Annotated[int | None, typer.Option(help="Seeds the split and the training.")]
Budget = Annotated[str | None, typer.Option(help="The relative loss allowed, such as 0.1%.")]
Goal = Annotated[str | None, typer.Option(help="speed, size or balanced (the default).")]
Prometheus = Annotated[str | None, typer.Option(help="Read drift from this Prometheus, not from the home.")]


def open_home(home: str | None, name: str | None, **sections: Any) -> tuple["Settings", "Registry"]:
    """The settings, with a command's options laid over them, and the registry that they name."""
    from secateur_core.home.registry import Registry
    from secateur_core.home.store import Store
    from secateur_core.settings import load_settings

    settings = load_settings(home=home, name=name, **sections)
    return settings, Registry(Store(settings.home), settings.name)


def time_option(text: str, option: str) -> float:
    from secateur_core.features.schema import Column
    from secateur_core.features.values import read_time

    with contextlib.suppress(InputError):
        # Digits alone are Unix time. A year, or a date without dashes, would silently mean 1970.
        if (time := read_time(Column(option, "time"), text)) is not None and (time > 1e8 or "-" in text):
            return time
    raise InputError(
        f"{option} needs a time such as 2026-05-01, 2026-05-01T14:00Z or Unix seconds, and got {text!r}."
    )


def answer(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    """A command's only write to standard output."""
    typer.echo(json.dumps(result) if as_json else text)
