"""`refresh` and `reprune`, and the commands that decide which rows they learn from."""

from typing import Annotated

import typer

from secateur.cli.common import (
    Budget,
    Group,
    Home,
    Json,
    Label,
    Name,
    NegativeRate,
    Position,
    Prometheus,
    Time,
    Unit,
    Weight,
    answer,
    open_home,
    time_option,
)
from secateur_core.errors import InputError
from secateur_core.files import scratch_folder

app = typer.Typer()


@app.command()
def refresh(home: Home = None, name: Name = None, as_json: Json = False) -> None:
    """Let the live model learn the newest labels now. It keeps its version, and a rollback undoes it."""
    from secateur.upkeep.refresh.job import refresh_now

    settings, registry = open_home(home, name)
    if (made := refresh_now(registry, settings.loop)) is None:
        text = (
            "No labelled row is new. They come from the controller, once their attribution window has "
            "closed, and from `ingest`."
        )
        answer(as_json, {"outcome": "skipped", "refresh": None, "rows": 0, "versions": []}, text)
    else:
        result = {
            "outcome": "done",
            "refresh": made.number,
            "rows": made.rows,
            "versions": list(made.versions),
        }
        answer(
            as_json,
            result,
            f"Refresh {made.number} is live: {', '.join(made.versions)} have learnt {made.rows:,} new rows.",
        )


@app.command()
def reprune(
    prometheus: Prometheus = None,
    parent: Annotated[str | None, typer.Option(help="A dense version to use, in place of a new one.")] = None,
    if_due: Annotated[
        bool, typer.Option("--if-due", help="Only if the schedule or drift calls for it.")
    ] = False,
    budget: Budget = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Run the re-prune job once: read the drift, train, search again, and start a rollout."""
    import msgspec

    from secateur.upkeep import reprune as job

    settings, registry = open_home(home, name, loop={"prometheus": prometheus}, compress={"budget": budget})
    run = job.reprune(registry, settings, parent=parent, if_due=if_due)
    if run is None:
        answer(as_json, {"outcome": "not due"}, "Nothing is due.")
    else:
        answer(as_json, msgspec.to_builtins(run), run.result)


@app.command()
def ingest(
    files: Annotated[list[str], typer.Argument(help="Labelled rows with the columns of the live model.")],
    label: Label = None,
    time: Time = None,
    unit: Unit = None,
    weight: Weight = None,
    position: Position = None,
    group: Group = None,
    negative_rate: NegativeRate = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Add labelled rows from a warehouse to what the next refresh and re-prune learn from."""
    from secateur.upkeep import training_rows
    from secateur.upkeep.fresh_rows import as_sampled
    from secateur_core.home.rollout import RolloutLog
    from secateur_core.logs.log import read_log

    settings, registry = open_home(
        home,
        name,
        data={"label": label, "time": time, "unit": unit, "weight": weight}
        | {"position": position, "group": group, "negative_rate": negative_rate},
    )
    rollout = RolloutLog(registry).latest()
    model = registry.manifest(rollout.incumbent) if rollout else registry.newest_parent()
    roles = registry.manifest(model.dense_version).roles
    if roles is None:
        raise InputError(f"{model.version} was not trained from a log, so it has no use for labelled rows.")
    first, data = registry.splits(model), settings.data.like(roles)
    with scratch_folder() as workdir:
        # Every file is read before any is stored, so that a bad one leaves the home as it was.
        logs = [read_log(file, data, workdir, columns=first.columns).rows for file in files]
        for file, rows in zip(files, logs, strict=True):
            training_rows.refuse_future(registry, rows, file)
        logs = [as_sampled(rows, first, data, file)(rows) for file, rows in zip(files, logs, strict=True)]
        added, known = map(sum, zip(*(training_rows.ingest(registry, rows) for rows in logs), strict=True))
    text = f"Added {added:,} rows." + (f" {known:,} had been added before." if known else "")
    answer(as_json, {"rows": added, "already_there": known}, text)


@app.command()
def exclude(
    since: Annotated[str | None, typer.Option("--from", help="Such as 2026-05-01T14:00Z.")] = None,
    until: Annotated[str | None, typer.Option("--to", help="The first moment after the period.")] = None,
    undo: Annotated[
        bool,
        typer.Option("--undo", help="Bring the period back; without one, accept a feed that looks broken."),
    ] = False,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Keep a bad period out of statistics and training. Its rows are not deleted."""
    from secateur.labelling.checkpoint import load_checkpoint
    from secateur.labelling.exclusions import Exclusion, add_exclusion
    from secateur.monitoring.overview import moment

    _, registry = open_home(home, name)
    registry.newest_parent()
    if since is not None and until is not None:
        start, end = time_option(since, "--from"), time_option(until, "--to")
    elif undo and since is None and until is None:
        outage = load_checkpoint(registry).feed.ongoing()
        if outage is None:
            raise InputError("No feed looks broken. To bring a period back, give --from and --to.")
        start, end = outage.start, registry.clock()
    else:
        raise InputError("Give the period with both --from and --to.")
    if start >= end:
        raise InputError(f"--from has to be before --to, and {moment(start)} is not before {moment(end)}.")
    add_exclusion(registry, Exclusion(start, end, undo))
    text = f"Rows from {moment(start)} to {moment(end)} {'count again' if undo else 'are left out'}."
    answer(as_json, {"from": start, "to": end, "undo": undo}, text)
