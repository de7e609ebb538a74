"""Commands that show and change who serves what."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from secateur.cli.common import Home, Json, Name, answer, open_home
from secateur_core.errors import InputError

if TYPE_CHECKING:
    from secateur_core.home.registry import Registry
    from secateur_core.home.rollout import Rollout

Version = Annotated[str, typer.Argument(help="Such as v2.")]

app = typer.Typer()
rollout_app = typer.Typer(help="Change who serves what.", no_args_is_help=True)
app.add_typer(rollout_app, name="rollout")


@app.command()
def status(home: Home = None, name: Name = None, as_json: Json = False) -> None:
    """Show the rollout, live quality, and the last decisions with their reasons."""
    from secateur.monitoring.overview import alarms, look
    from secateur.status import text as shown
    from secateur_core.home.rollout import RolloutLog

    settings, registry = open_home(home, name)
    view = look(RolloutLog(registry), settings.loop)
    found = alarms(view, settings.loop)
    answer(as_json, shown.as_json(view, found), shown.as_text(view, found))


def _commit(registry: "Registry", as_json: bool, step: Callable[["Rollout | None"], "Rollout"]) -> None:
    from secateur.status.text import describe_rollout, rollout_as_json
    from secateur_core.home.rollout import RolloutLog

    rollout = RolloutLog(registry).change(step)
    answer(as_json, rollout_as_json(rollout), "\n".join([rollout.reason, *describe_rollout(rollout)]))


def _change(registry: "Registry", as_json: bool, step: Callable[["Rollout"], "Rollout"]) -> None:
    def existing(current: "Rollout | None") -> "Rollout":
        if current is None:
            raise InputError(
                f"Model {registry.name!r} serves nothing yet. Begin with `secateur rollout promote V`."
            )
        return step(current)

    _commit(registry, as_json, existing)


def _judged_beside(registry: "Registry", current: "Rollout", version: str) -> str:
    """The version's own name, once it is known that the controller can compare it with the incumbent."""
    from secateur.rollouts.compatibility import require_compatible

    manifest = registry.servable(version)
    if manifest.kind != "ranker":
        raise InputError(
            f"{manifest.version} takes tensors, and gets no labels. Use `rollout split` or `promote`."
        )
    require_compatible(registry, [current.incumbent, manifest.version])
    return manifest.version


@rollout_app.command()
def split(
    shares: Annotated[list[str], typer.Argument(help="Percents of units, such as v1=90 v2=10.")],
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Set a fixed A/B split. It is analysed like a ramp, and never changed automatically."""
    from secateur.rollouts.compatibility import require_compatible
    from secateur_core.home import rollout

    _, registry = open_home(home, name)
    percents: dict[str, float] = {}
    for share in shares:
        given, _, percent = share.partition("=")
        try:
            number = float(percent.removesuffix("%"))
        except ValueError:
            raise InputError(f"{share!r} is not a version and its percent, such as v2=10.") from None
        if (version := registry.servable(given).version) in percents:
            raise InputError(f"{version} is given twice.")
        percents[version] = number
    reason = (
        f"A fixed split: {', '.join(f'{version} {percent:g}%' for version, percent in percents.items())}."
    )

    def step(current: "Rollout | None") -> "Rollout":
        revised = rollout.split(current, percents, reason)
        require_compatible(registry, [*([current.incumbent] if current else []), *revised.shares])
        return revised

    _commit(registry, as_json, step)


@rollout_app.command()
def shadow(
    version: Version,
    stop: Annotated[bool, typer.Option("--stop", help="End the shadow.")] = False,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Have the controller score a version on live rows. It answers no request."""
    from secateur.rollouts import transitions

    _, registry = open_home(home, name)
    _change(
        registry,
        as_json,
        lambda current: transitions.shadow(current, _judged_beside(registry, current, version), stop),
    )


@rollout_app.command()
def start(version: Version, home: Home = None, name: Name = None, as_json: Json = False) -> None:
    """Begin an automatic ramp: the shadow, rising shares, then all traffic. The controller runs it."""
    from secateur.rollouts import transitions

    settings, registry = open_home(home, name)

    def step(current: "Rollout") -> "Rollout":
        candidate = _judged_beside(registry, current, version)
        if current.challengers and candidate != current.incumbent:
            on_trial = ", ".join(current.challengers)
            raise InputError(
                f"{on_trial} is on trial. End that first, with `rollout promote` or `rollout rollback`."
            )
        reason = f"An operator began the ramp of {candidate}, in the shadow."
        return transitions.start(current, candidate, "operator", reason, settings.loop, registry.clock())

    _change(registry, as_json, step)


@rollout_app.command()
def promote(
    version: Version,
    force: Annotated[bool, typer.Option("--force", help="Even if it needs other columns.")] = False,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Give a version all traffic now."""
    from secateur.rollouts import transitions
    from secateur.rollouts.compatibility import require_compatible
    from secateur_core.home import rollout

    _, registry = open_home(home, name)
    chosen = registry.servable(version).version
    reason = f"An operator gave {chosen} all traffic."

    def step(current: "Rollout | None") -> "Rollout":
        if current is None:
            return rollout.split(None, {chosen: 100}, reason).model_copy(update={"action": "promote"})
        if not force:
            require_compatible(registry, [current.incumbent, chosen])
        return transitions.promote(current, chosen, "operator", reason)

    _commit(registry, as_json, step)


@rollout_app.command()
def rollback(home: Home = None, name: Name = None, as_json: Json = False) -> None:
    """End the present trial; or else undo the last refresh; or else return to the incumbent before."""
    from secateur.rollouts import transitions

    _change(open_home(home, name)[1], as_json, transitions.rollback)


@rollout_app.command()
def pause(home: Home = None, name: Name = None, as_json: Json = False) -> None:
    """Let nothing move forward by itself. Harm still sends a ramp's candidate back."""
    from secateur.rollouts import transitions

    _, registry = open_home(home, name)
    _change(registry, as_json, lambda current: transitions.pause(current, registry.clock()))


@rollout_app.command()
def resume(home: Home = None, name: Name = None, as_json: Json = False) -> None:
    """End a pause. A ramp's deadline moves by its length."""
    from secateur.rollouts import transitions

    _, registry = open_home(home, name)
    _change(registry, as_json, lambda current: transitions.resume(current, registry.clock()))


@rollout_app.command()
def approve(home: Home = None, name: Name = None, as_json: Json = False) -> None:
    """With loop.approval set: let the candidate take live traffic, or later all of it."""
    from secateur.rollouts import transitions

    settings, registry = open_home(home, name)
    _change(registry, as_json, lambda current: transitions.approve(current, settings.loop, registry.clock()))


@rollout_app.command()
def repair(
    version: Annotated[str | None, typer.Argument(help="What to serve if no revision can be read.")] = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """After the newest revision was damaged or deleted: put the last one that can be read in force again."""
    from secateur.monitoring.figures import load_snapshot
    from secateur.status.text import describe_rollout, rollout_as_json
    from secateur_core.home.rollout import RolloutLog

    _, registry = open_home(home, name)
    log, snapshot = RolloutLog(registry), load_snapshot(registry)
    repaired = log.repair(
        snapshot.revision if snapshot else 0, version and registry.servable(version).version
    )
    if (rollout := repaired or log.latest()) is None:
        raise InputError(f"Model {registry.name!r} in {registry.store.home} has no rollout to repair.")
    text = rollout.reason if repaired else "The newest revision can be read, so nothing was changed."
    answer(
        as_json,
        rollout_as_json(rollout) | {"repaired": bool(repaired)},
        "\n".join([text, *describe_rollout(rollout)]),
    )
