"""A shop whose true click model is a table, served by hand-built models on an injected clock."""

import json

import msgspec
import numpy as np
import polars as pl
from scipy.special import expit
from typer.testing import CliRunner

from secateur.cli.main import app
from secateur.controller.tick import Controller
from secateur.labelling.labelled import list_labelled, read_rows
from secateur.rollouts import transitions
from secateur.simulation.backtest import Rehearsal
from secateur_core.home.manifest import Figures
from secateur_core.settings import load_settings
from tests.support.models import SHOP, register_ranker

START, WINDOW, PERIOD = 1_800_000_000.0, 100.0, 1_000.0
USER, ITEM, PRICE = (offset + 1 for offset in SHOP.offsets[:3])
TRUTH = np.random.default_rng(0).normal(0, 0.9, SHOP.offsets[-1])
TRUTH[PRICE - 1 :] = -1.0
LOOP = {
    "attribution_window": WINDOW,
    "period": PERIOD,
    "deadline": 14 * PERIOD,
    "ctr_patience": WINDOW,
    "latency_ceiling_ms": 5_000,
    "run_schedule": False,
}


def blurred(spread, seed=1):
    return TRUTH + np.random.default_rng(seed).normal(0, spread, len(TRUTH))


def secateur(*arguments, home):
    """A command's JSON answer. Its errors are raised."""
    words = [*map(str, arguments), "--home", str(home), "--json"]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


class Shop(Rehearsal):
    """v1 is a dense parent, and its child v2 serves everything."""

    def __init__(self, home, serve=None, start=START, **loop):
        settings = load_settings(home=str(home), compress={"budget": 0.01}, serve=serve, loop=LOOP | loop)
        super().__init__(home, settings, start)
        self.random, self.truth, self.shock = np.random.default_rng(7), TRUTH, 0.0
        register_ranker(self.registry, table=TRUTH)
        self.log.adopt_first(self.add(blurred(0.05)))
        self.engine.refresh()

    def add(self, table):
        figures = Figures(onnx_bytes=1, latency_ms=0.1, speedup=11, cpu="test")
        return register_ranker(self.registry, table=table, parent="v1", figures=figures).version

    def change(self, step, *arguments):
        self.log.change(lambda current: step(current, *arguments))
        self.engine.refresh()

    def start(self, table):
        version = self.add(table)
        self.change(transitions.start, version, "operator", "A test.", self.settings.loop, self.clock.now)
        return version

    def ask(self, items=(1, 2, 3), user=0, **more):
        items = {"item": list(items), "price": [2.0] * len(items)}
        return self.engine.rank(msgspec.json.encode({"context": {"user": f"u{user}"}, "items": items} | more))

    def tell(self, request_id, **lists):
        self.engine.feedback(msgspec.json.encode({"request_id": request_id} | lists))

    def visit(
        self,
        requests=300,
        seconds=WINDOW,
        *,
        shown=True,
        clicks=True,
        appeal=None,
        tiles=8,
        only_after_a_click=0,
    ):
        """Visitors who see `tiles` of 10 items. Returns the snapshot of a tick at the end."""
        end = self.clock.now + seconds
        for moment in np.linspace(self.clock.now, end, requests, endpoint=False):
            self.clock.now, unit = float(moment), int(self.random.integers(100_000))
            items = self.random.integers(100, size=10)
            answer = self.ask(items.tolist(), unit % 50, unit=f"p{unit}")
            chance = expit(self.truth[USER + unit % 50] + self.truth[ITEM + items[:tiles]] - 1 + self.shock)
            clicked = np.flatnonzero(
                self.random.random(tiles) < chance * (appeal or {}).get(answer.version, 1)
            )
            silent = unit % 10 < 10 * only_after_a_click and not len(clicked)
            if not silent and (shown is True or (shown and shown(answer))):
                self.tell(answer.request_id, shown=list(range(tiles)))
            if clicks and len(clicked):
                self.tell(answer.request_id, clicked=clicked.tolist())
        return self.tick(end)

    def mature(self):
        return self.tick(self.clock.now + 2.5 * WINDOW)

    def run_ramp(self, most=40, **traffic):
        """The rollout when the ramp has ended, or when time is up."""
        for _ in range(most):
            self.visit(**traffic)
            if self.log.latest().ramp is None:
                break
        return self.log.latest()

    def restart(self):
        self.controller = Controller(self.registry, self.settings)

    def labelled(self):
        frames = [read_rows(self.registry, file.key) for file in list_labelled(self.registry)]
        return pl.concat(frames, how="diagonal") if frames else pl.DataFrame()

    def actions(self):
        return [each.action for each in self.log.history()][::-1]
