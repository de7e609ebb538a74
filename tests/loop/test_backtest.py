import csv
import dataclasses

import polars as pl
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from secateur.simulation.backtest_periods import write_scores
from secateur.simulator import DAY, Simulator
from secateur.status.backtest_page import backtest_page
from secateur.upkeep.candidate import CandidateMaker
from secateur_core.errors import InputError
from secateur_core.home.manifest import Roles
from secateur_core.logs.splits import LABEL, TIME
from tests.loop.conftest import SMALL, WORLD
from tests.loop.shop import secateur

START = WORLD.start + 21 * DAY
WORDS = ("--label", "click", "--time", "timestamp", "--unit", "user")


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Tastes change on 22 January, and the schedule fires on 1 February. The file is not in time order.

    Every guard is at its default.
    """
    world = dataclasses.replace(
        WORLD, users=3_000, shift_at=START, shift=1.0, daily_cycle=0.3, day_shock=0.3, bot_share=0.05
    )
    rows = (
        Simulator(world, lambda: START + 20 * DAY)
        .log(62_500, over=25 * DAY)
        .sample(fraction=1, shuffle=True, seed=0)
    )
    rows.write_parquet(tmp_path / "log.parquet")
    (tmp_path / "secateur.yaml").write_text(yaml.safe_dump(SMALL))
    monkeypatch.chdir(tmp_path)
    return rows


def test_a_backtest_refreshes_and_re_prunes_without_looking_ahead(log, tmp_path, monkeypatch):
    leads, train = [], CandidateMaker._trained

    def watched(self, splits, folder):
        newest = pl.concat([splits.train, splits.valid, splits.test]).select(pl.max(TIME)).collect().item()
        leads.append(self.registry.clock() - newest)
        return train(self, splits, folder)

    monkeypatch.setattr(CandidateMaker, "_trained", watched)
    result = secateur(
        "backtest", "log.parquet", *WORDS, "--start", "2026-01-22", "--out", "out.csv", home="home"
    )
    first, second, *_, last = result["periods"]
    assert min(leads) >= 3_600
    assert (first["start"], first["version"]) == ("2026-01-22", "v2")
    assert first["auc"] == pytest.approx(first["frozen_auc"], abs=0.01)
    assert (second["version"], second["auc"] > second["frozen_auc"] + 0.02) == ("v2", True)
    assert last["version"] != "v2"
    assert last["auc"] > last["frozen_auc"] + 0.1
    assert last["gap_interval"][0] <= last["gap"] <= last["gap_interval"][1]
    assert "promote" in [each["action"] for each in result["decisions"]]
    assert (result["refreshes"] >= 19, result["excluded_rows"]) == (True, 0)

    out, live = pl.read_csv("out.csv"), log.filter(pl.col("timestamp") >= START)
    assert out.drop("score").rows() == live.select("timestamp", "click").rows()
    day = out.filter(pl.col("timestamp") >= START + 19 * DAY)
    assert roc_auc_score(day["click"], day["score"]) == pytest.approx(last["auc"], abs=1e-5)
    page = (tmp_path / "backtest.html").read_text()
    assert (page.count("<svg"), len(result["conclusion"])) == (2, 3)
    assert page.index(" ".join(result["conclusion"])) < page.index("<svg")
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--start 2030-01-01", "The log runs from"),
        ("--start soon", "needs a time"),
        ("--out log.parquet", "other than the log"),
    ],
)
def test_a_backtest_that_cannot_work_is_refused_at_once(log, words, message):
    with pytest.raises(InputError, match=message):
        secateur("backtest", "log.parquet", *WORDS, *words.split(), home="home")


def test_names_from_the_log_are_no_formula_in_the_scores_and_no_markup_on_the_page(tmp_path):
    served = pl.DataFrame({TIME: [1.0], LABEL: [1], "score": [0.5]})
    for time, label, header in (("=A1", "@x", ["time", "label"]), ('a,"b"', "score", ['a,"b"', "label"])):
        write_scores(served, Roles(label=label, time=time), tmp_path / "out.csv")
        with (tmp_path / "out.csv").open() as file:
            assert list(csv.reader(file)) == [[*header, "score"], ["1", "1", "0.5"]]
    page = backtest_page("Backtest of <script>.csv", [], [], [], 0.01)
    assert "&lt;script&gt;.csv" in page
    assert "<script>" not in page
