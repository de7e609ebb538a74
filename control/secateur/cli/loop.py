"""Commands that run the loop, feed it, and rehearse it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from secateur.cli.common import (
    Arch,
    Budget,
    Drop,
    Goal,
    Home,
    Json,
    Label,
    Name,
    Seed,
    Time,
    Unit,
    Weight,
    answer,
    open_home,
)
from secateur.cli.serving import Host, Port, Workers
from secateur_core.errors import InputError, SecateurError

Data = Annotated[str, typer.Argument(help="A labelled log: a CSV, TSV or Parquet file, a folder or a glob.")]
ControlPort = Annotated[int | None, typer.Option(help="The port of the status page and its metrics (3001).")]
Schedule = Annotated[
    bool | None,
    typer.Option(
        "--schedule/--no-schedule", help="Start the re-prune job when it is due (on).", show_default=False
    ),
]
Prometheus = Annotated[str | None, typer.Option(help="Read drift from this Prometheus, not from the home.")]

app = typer.Typer()


def wait_for_signal(going: Callable[[], bool] = lambda: True) -> bool:
    """True at SIGTERM or Ctrl-C, and False as soon as `going` is."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    while going() and not stop.wait(0.2):
        pass
    return stop.is_set()


def clean_up_on_sigterm() -> None:
    """Leave as for Ctrl-C, so that temporary folders and child processes go too."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _read_time(text: str, option: str) -> float:
    from secateur_core.schema import Column
    from secateur_core.values import read_time

    with contextlib.suppress(InputError):
        # Digits alone are Unix time. A year, or a date without dashes, would silently mean 1970.
        if (time := read_time(Column(option, "time"), text)) is not None and (time > 1e8 or "-" in text):
            return time
    raise InputError(
        f"{option} needs a time such as 2026-05-01, 2026-05-01T14:00Z or Unix seconds, and got {text!r}."
    )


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
    from secateur.loop.control import running_control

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
    from secateur.loop.control import running_control
    from secateur_service.process import running_service

    loop = {"control_port": control_port, "run_schedule": schedule, "prometheus": prometheus}
    settings, _ = open_home(home, name, serve={"host": host, "port": port, "workers": workers}, loop=loop)
    with running_control(settings) as url, running_service(settings, ready=False) as service:
        typer.echo(f"The service is at {service.url}, and the status page at {url}", err=True)
        if not wait_for_signal(lambda: service.process.poll() is None) and service.process.returncode:
            raise SecateurError("The service stopped. Its messages say why.")


@app.command()
def reprune(
    prometheus: Prometheus = None,
    parent: Annotated[str | None, typer.Option(help="A dense version to use, in place of a refresh.")] = None,
    if_due: Annotated[
        bool, typer.Option("--if-due", help="Only if the schedule or drift calls for it.")
    ] = False,
    budget: Budget = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Run the re-prune job once: read the drift, refresh, search again, and start a rollout."""
    import msgspec

    from secateur.loop import reprune as job

    settings, registry = open_home(home, name, loop={"prometheus": prometheus}, compress={"budget": budget})
    clean_up_on_sigterm()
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
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Add labelled rows from a warehouse to what the next re-prune trains on."""
    import tempfile

    from secateur.loop import training_rows
    from secateur_core.rollout import RolloutLog
    from secateur_core.tables import read_log

    settings, registry = open_home(
        home, name, data={"label": label, "time": time, "unit": unit, "weight": weight}
    )
    rollout = RolloutLog(registry).latest()
    model = registry.manifest(rollout.incumbent) if rollout else registry.newest_parent()
    roles = registry.manifest(model.dense_version).roles
    if roles is None:
        raise InputError(f"{model.version} was not trained from a log, so it has no use for labelled rows.")
    data = settings.data.model_copy(
        update={role: getattr(settings.data, role) or usual for role, usual in roles}
    )
    with tempfile.TemporaryDirectory(prefix="secateur-") as workdir:
        # Every file is read before any is stored, so that a bad one leaves the home as it was.
        logs = [read_log(file, data, Path(workdir), columns=registry.schema(model).columns) for file in files]
        for file, log in zip(files, logs, strict=True):
            training_rows.refuse_future(registry, log.rows, file)
        added, known = map(sum, zip(*(training_rows.ingest(registry, log.rows) for log in logs), strict=True))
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
    from secateur.loop.checkpoint import load_checkpoint
    from secateur.loop.exclusions import Exclusion, add_exclusion
    from secateur.loop.overview import moment

    _, registry = open_home(home, name)
    registry.newest_parent()
    if since is not None and until is not None:
        start, end = _read_time(since, "--from"), _read_time(until, "--to")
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


@app.command()
def backtest(
    data: Data,
    label: Label = None,
    time: Time = None,
    unit: Unit = None,
    drop: Drop = None,
    start: Annotated[str | None, typer.Option(help="When to go live (after a quarter of the rows).")] = None,
    arch: Arch = None,
    budget: Budget = None,
    goal: Goal = None,
    seed: Seed = None,
    out: Annotated[
        Path | None, typer.Option(help="A CSV file for each live row's time, label and score.")
    ] = None,
    report: Annotated[Path, typer.Option(help="The page to draw the result on.")] = Path("backtest.html"),
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Show what the loop would have done on a past log, in a temporary home."""
    import dataclasses
    import tempfile

    from secateur.loop import backtest as rehearsal
    from secateur.loop import backtest_periods
    from secateur.loop.status import DECISION_FIELDS
    from secateur.statuspage.backtest_page import backtest_page
    from secateur_core.tables import read_log

    settings, _ = open_home(
        home,
        name,
        data={"label": label, "time": time, "unit": unit, "drop": drop or None},
        train={"arch": arch, "seed": seed},
        compress={"budget": budget, "goal": goal},
    )
    clean_up_on_sigterm()
    live_from = None if start is None else _read_time(start, "--start")
    for path in filter(None, (out, report)):
        if path.is_dir() or not path.parent.is_dir() or path.resolve() == Path(data).resolve():
            raise InputError(
                f"Cannot write to {path}: give a file other than the log, in a folder that exists."
            )
    with tempfile.TemporaryDirectory(prefix="secateur-") as workdir:
        log = read_log(data, settings.data, Path(workdir))
        outcome = rehearsal.backtest(log, live_from, settings, Path(workdir, "home"))
    periods = backtest_periods.periods(outcome.served)
    if out:
        backtest_periods.write_scores(outcome.served, log.roles, out)
    page = backtest_page(
        f"Backtest of {Path(data).name}", periods, outcome.decisions, settings.compress.budget_for("auc")
    )
    report.write_text(page, encoding="utf-8")
    result = {
        "periods": [dataclasses.asdict(period) for period in periods],
        "decisions": [each.model_dump(mode="json", include=DECISION_FIELDS) for each in outcome.decisions],
        "report": str(report),
    }
    answer(as_json, result, f"{backtest_periods.as_text(periods)}\nDrawn in {report}")


@app.command()
def replay(
    data: Data,
    url: Annotated[str, typer.Option(help="The service, such as http://127.0.0.1:3000.")],
    label: Label = None,
    time: Time = None,
    unit: Unit = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Send only this many rows.")] = None,
    home: Home = None,
    name: Name = None,
    as_json: Json = False,
) -> None:
    """Send a log to a running service as requests and feedback. The rows become its training data."""
    from secateur.loop import replay as sending

    settings, registry = open_home(home, name, data={"label": label, "time": time, "unit": unit})
    # Where the home is at hand, the log is taken to be like the one that its model was trained on.
    known = [manifest.roles for manifest in registry.manifests() if manifest.roles]
    if known and not settings.data.label:
        usual = {
            role: getattr(settings.data, role) or column for role, column in known[-1] if role != "weight"
        }
        settings = settings.model_copy(update={"data": settings.data.model_copy(update=usual)})
    sent = sending.replay(data, url, settings, limit)
    answer(
        as_json, sent, "Sent {rows:,} rows with {clicks:,} clicks, in {requests:,} requests.".format(**sent)
    )
