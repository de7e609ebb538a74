"""Commands that erase what is stored."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from secateur.cli.common import Home, Json, Name, answer, open_home
from secateur_core.errors import InputError, SecateurError

if TYPE_CHECKING:
    from secateur.erasure.forget import Forgotten

app = typer.Typer()


@app.command()
def forget(
    units: Annotated[list[str], typer.Argument(help="The ids of users or devices, as requests send them.")],
    column: Annotated[
        list[str] | None, typer.Option(help="A further feature whose values are units. May be repeated.")
    ] = None,
    home: Home = None,
    name: Annotated[str | None, typer.Option(help="Only from this model, and not from all.")] = None,
    as_json: Json = False,
) -> None:
    """Erase units from the journal, from all stored rows, and from the models' vocabularies."""
    from secateur.erasure import forget as erasure
    from secateur.erasure.delete import require_model
    from secateur.erasure.units import stand_ins
    from secateur_core.home.registry import Registry, model_names

    settings, own = open_home(home, name)
    if name:
        require_model(own)
    registries = [own] if name else [Registry(own.store, each) for each in model_names(own.store)]
    if not registries:
        raise InputError(f"{own.store.home} has no models, and so nothing to forget.")
    erasure.require_columns(registries, column or ())
    wanted = stand_ins(units)
    done = {each.name: erasure.forget(each, wanted, column or (), settings.loop) for each in registries}
    result = {"units": len(wanted), "models": {model: asdict(each) for model, each in done.items()}}
    answer(as_json, result, "\n".join(_describe(*pair) for pair in done.items()))
    if problems := [problem for each in done.values() for problem in each.problems]:
        raise SecateurError(
            f"A trace may be left. {' '.join(problems[:5])} Repeat the command once that is mended."
        )


def _describe(model: str, done: "Forgotten") -> str:
    text = f"{model}: erased {done.requests:,} journaled requests and {done.rows:,} stored rows."
    if done.elsewhere:
        text += (
            f" The same text is also a value of {', '.join(map(repr, done.elsewhere))}, and was left there. "
            "If it means the same person, repeat with --column."
        )
    return text


@app.command()
def delete(
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even in a terminal.")] = False,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Remove a model for good: its versions, its rollout, its journal and its rows. Serving it ends."""
    from secateur.erasure.delete import delete_model, require_model

    settings, registry = open_home(home, name)
    require_model(registry)
    if not yes and sys.stdin.isatty():
        typer.confirm(
            f"Delete {registry.name!r} from {registry.store.home}, with all its data?", abort=True, err=True
        )
    size = delete_model(registry, settings.loop)
    answer(as_json, {"name": registry.name, "size": size}, f"Deleted {registry.name}: {size / 1e6:,.1f} MB.")
