"""Commands that play a past log through the loop."""

from pathlib import Path
from typing import Annotated

import typer

from secateur.cli.common import (
    Arch,
    Budget,
    Drop,
    Goal,
    Group,
    Home,
    Json,
    Label,
    Metric,
    Name,
    Position,
    Seed,
    Slice,
    Time,
    Unit,
    answer,
    open_home,
    time_option,
)
from secateur_core.errors import InputError
from secateur_core.files import scratch_folder

Data = Annotated[str, typer.Argument(help="A labelled log: a file, a folder, a glob or s3://….")]

app = typer.Typer()


@app.command()
def backtest(
    data: Data,
    label: Label = None,
    time: Time = None,
    unit: Unit = None,
    position: Position = None,
    group: Group = None,
    drop: Drop = None,
    start: Annotated[str | None, typer.Option(help="When to go live (after a quarter of the rows).")] = None,
    arch: Arch = None,
    budget: Budget = None,
    metric: Metric = None,
    slices: Slice = None,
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

    from secateur.simulation import backtest as rehearsal
    from secateur.simulation import backtest_periods
    from secateur.status.backtest_page import backtest_page
    from secateur.status.text import DECISION_FIELDS
    from secateur_core.logs.log import read_log

    settings, _ = open_home(
        home,
        name,
        data={
            "label": label,
            "time": time,
            "unit": unit,
            "position": position,
            "group": group,
            "drop": drop or None,
        },
        train={"arch": arch, "seed": seed},
        compress={"budget": budget, "metric": metric, "slice": slices or None, "goal": goal},
    )
    live_from = None if start is None else time_option(start, "--start")
    for path in filter(None, (out, report)):
        if path.is_dir() or not path.parent.is_dir() or path.resolve() == Path(data).resolve():
            raise InputError(
                f"Cannot write to {path}: give a file other than the log, in a folder that exists."
            )
    with scratch_folder() as workdir:
        log = read_log(data, settings.data, workdir)
        outcome = rehearsal.backtest(log, live_from, settings, workdir / "home")
    periods = backtest_periods.periods(outcome.served)
    if out:
        backtest_periods.write_scores(outcome.served, log.roles, out)
    budget_used = settings.compress.budget_for("auc")
    conclusion = backtest_periods.conclusion(periods, outcome, budget_used)
    page = backtest_page(
        f"Backtest of {Path(data).name}", conclusion, periods, outcome.decisions, budget_used
    )
    report.write_text(page, encoding="utf-8")
    result = {
        "conclusion": conclusion,
        "refreshes": outcome.refreshes,
        "excluded_rows": outcome.excluded_rows,
        "periods": [dataclasses.asdict(period) for period in periods],
        "decisions": [each.model_dump(mode="json", include=DECISION_FIELDS) for each in outcome.decisions],
        "report": str(report),
    }
    answer(
        as_json, result, "\n".join([*conclusion, "", backtest_periods.as_text(periods), f"Drawn in {report}"])
    )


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
    from secateur.simulation import replay as sending

    settings, registry = open_home(home, name, data={"label": label, "time": time, "unit": unit})
    # Where the home is at hand, the log is taken to be like the one that its model was trained on.
    known = [manifest.roles for manifest in registry.manifests() if manifest.roles]
    if known and not settings.data.label:
        usual = settings.data.like(known[-1].model_copy(update={"weight": None}))
        settings = settings.model_copy(update={"data": usual})
    sent = sending.replay(data, url, settings, limit)
    answer(
        as_json, sent, "Sent {rows:,} rows with {clicks:,} clicks, in {requests:,} requests.".format(**sent)
    )
