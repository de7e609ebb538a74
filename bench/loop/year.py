"""Twelve simulated months of the whole loop at the default budget, measured against the true click chances.

    python -m bench.loop.year

Users see what the served model ranks highest. Tastes drift, items come and go, days differ, and a bot calls.
The first log is a year of the same traffic, so the training rows are as old in the first month as the last.
"""

import argparse
import json
import secrets
import tempfile
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import msgspec
import polars as pl

from secateur.simulation.backtest import Rehearsal
from secateur.simulation.traffic import COLUMNS, as_rows
from secateur.simulator import BOT, CONTEXT, DAY, ITEM, Simulator, World
from secateur_core.features.conform import conform
from secateur_core.quality.metrics import expected_auc
from secateur_core.settings import load_settings

LIVE = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
WORLD = World(
    start=LIVE - 365 * DAY,
    drift_period=720 * DAY,
    item_lifetime=720 * DAY,
    zipf=0.6,
    daily_cycle=0.3,
    weekly_cycle=0.1,
    season=365 * DAY,
    day_shock=0.3,
    bot_share=0.05,
    seed=secrets.randbelow(10**9),
)
REQUESTS_A_DAY, CANDIDATES, SHOWN = 600, 16, 8
# A small parent and a cap on rows, so that thirteen trainings and searches take minutes and not hours.
SETTINGS = {
    "train": {"hidden": (64, 32)},
    "compress": {"trials": 3, "effort": 0.3},
    "loop": {"max_training_rows": 400_000},
}


def serve(rehearsal: Rehearsal, simulator: Simulator, until: float) -> pl.DataFrame:
    """Traffic up to a time: its impressions, with the true `probability`, the `score` and the parent's."""
    clock, engine, seconds = rehearsal.clock, rehearsal.engine, until - rehearsal.clock.now
    clock.now = until
    rows = simulator.requests(max(round(REQUESTS_A_DAY * seconds / DAY), 1), CANDIDATES, over=seconds)
    # The reaction to every candidate is drawn first, since feedback has to follow its own request in time.
    rows, shown, versions, scores = simulator.react(rows), [], [], []
    values = rows.to_dict(as_series=False)
    for first in range(0, rows.height, CANDIDATES):
        context = {name: values[name][first] for name in CONTEXT}
        items = {name: values[name][first : first + CANDIDATES] for name in ITEM}
        clock.now = context["timestamp"]
        body = {"unit": context["user"], "context": context, "items": items, "top_k": SHOWN}
        answer = engine.rank(msgspec.json.encode(body))
        clicked = [row for row in answer.order if values["click"][first + row]]
        engine.feedback(
            msgspec.json.encode({"request_id": answer.request_id, "shown": answer.order, "clicked": clicked})
        )
        if context["user"] != BOT:
            shown += [first + row for row in answer.order]
            scores += [answer.scores[row] for row in answer.order]
            versions += [answer.version] * SHOWN
    catalogue, parts = rehearsal.controller.catalogue, []
    for (version,), part in (
        rows[shown].with_columns(version=pl.Series(versions), score=pl.Series(scores)).group_by("version")
    ):
        parent = catalogue.dense_version(version)
        refresh = engine.deployment(None).rollout.refresh_of(parent)
        dense = catalogue.refreshed(parent, refresh).score_frame(conform(part, COLUMNS))
        parts.append(part.select("version", "probability", "score", dense=dense))
    return pl.concat(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--months", type=int, default=12)
    months = range(parser.parse_args().months + 1)
    starts = [datetime(2026 + month // 12, 1 + month % 12, 1, tzinfo=UTC).timestamp() for month in months]
    with tempfile.TemporaryDirectory() as home:
        rehearsal = Rehearsal(Path(home), load_settings(**SETTINGS), LIVE)
        simulator = Simulator(WORLD, rehearsal.clock)
        rehearsal.go_live(as_rows(simulator.log(365 * REQUESTS_A_DAY * SHOWN, over=365 * DAY)))
        for month, (_, end) in enumerate(pairwise(starts), 1):
            parts = []
            while rehearsal.clock.now < end:
                until = min(rehearsal.clock.now + rehearsal.next_step(), end)
                parts.append(serve(rehearsal, simulator, until))
                rehearsal.tick(until)
            rows = pl.concat(parts)
            served, dense, best = (
                expected_auc(rows["probability"].to_numpy(), rows[column].to_numpy())
                for column in ("score", "dense", "probability")
            )
            figures = {
                "seed": WORLD.seed,
                "month": month,
                "versions": rows["version"].unique(maintain_order=True).to_list(),
                "true_gap": 1 - served / dense,
                "loss_against_the_truth": 1 - served / best,
            }
            print(json.dumps(figures), flush=True)
        rehearsal.engine.close()
        print(json.dumps(Counter(each.action for each in rehearsal.log.history())))


if __name__ == "__main__":
    main()
