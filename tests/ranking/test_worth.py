"""Logs that are too short, or say too little, for a certificate. And rows that a model would misread."""

import unicodedata

import numpy as np
import polars as pl
import pytest

import secateur
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from tests.loop.shop import secateur as command

QUICK = {
    "label": "click",
    "hidden": [16],
    "max_epochs": 10,
    "trials": 1,
    "effort": 0.05,
    "teachers": 0,
    "budget": 0.2,
}
CITIES = ["Zürich", "Orléans", "Leeds", "Lyon"]


def log_of(rows, strength):
    random = np.random.default_rng(0)
    city = random.integers(4, size=rows)
    clicks = random.random(rows) < 0.3 + strength * (city - 1.5)
    return pl.DataFrame({"city": np.take(CITIES, city), "x": random.random(rows), "click": clicks})


def test_a_parent_that_is_no_better_than_chance_takes_no_traffic(tmp_path):
    result = secateur.compress(log_of(5_000, 0), out=tmp_path, **QUICK)
    assert not result.gate.passed and "no better than chance" in result.gate.reason
    result.register(tmp_path / "home")
    registry = Registry(Store(tmp_path / "home"))
    assert "no better than chance" in registry.manifest("v1").notes[0]
    assert RolloutLog(registry).latest() is None


def test_few_clicks_certify_only_the_parents_graph_and_score_names_a_misspelled_column(tmp_path):
    log, home = log_of(800, 0.19), tmp_path / "home"
    result = secateur.compress(log, out=tmp_path, **QUICK)
    assert result.gate.passed and result.outcome.point.rate == 0
    assert any(
        "too few to certify any loss of AUC. That takes at least 50" in note for note in result.outcome.notes
    )
    result.register(home)
    spellings = (str, lambda city: unicodedata.normalize("NFD", city), " {} ".format, "{}ville".format)
    warnings = []
    for spell in spellings:
        log.with_columns(city=pl.Series(list(map(spell, log["city"])))).write_csv(tmp_path / "rows.csv")
        warnings.append(
            command("score", tmp_path / "rows.csv", "--out", tmp_path / "out.csv", home=home)["warnings"]
        )
    assert [list(each) for each in warnings] == [[], ["city"], ["city"], ["city"]]
    assert ["knows it as" in each["city"] for each in warnings[1:]] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "gauc"}, "--group or --unit"),
        ({"metric": "mrr"}, "auc, gauc or ndcg@K"),
        ({"slice": "nope"}, "no column 'nope'"),
    ],
)
def test_a_target_that_cannot_be_judged_is_refused(options, message, tmp_path):
    with pytest.raises(secateur.InputError, match=message):
        secateur.compress(log_of(400, 0.19), out=tmp_path, **QUICK | options)
