"""The refresh as the controller, the service and an operator meet it."""

import dataclasses
import shutil
import time

import httpx
import msgspec
import numpy as np
import polars as pl
import pytest

import secateur as library
from secateur.labelling.labelled import REVISION, score_column, unrefreshed
from secateur.monitoring.metrics import exposition
from secateur.monitoring.overview import alarms, look
from secateur.rollouts import transitions
from secateur.simulator import Simulator
from secateur.upkeep import retention
from secateur.upkeep.refresh.job import refresh_now
from secateur.upkeep.refresh.learner import Correction
from secateur_core.errors import InputError
from secateur_core.home.refreshes import RefreshLog
from secateur_core.home.rollout import split
from secateur_core.logs.splits import LABEL
from secateur_core.quality.metrics import auc, expected_auc
from secateur_service.engine import Engine
from tests.loop.conftest import WORLD
from tests.loop.shop import ITEM, PERIOD, TRUTH, WINDOW, blurred, secateur
from tests.support.servers import service, wait_for

ITEMS = list(range(100))


@pytest.fixture
def shop(open_shop):
    """Its items have changed their appeal since v2 was made."""
    shop = open_shop(refresh=PERIOD)
    shop.truth = TRUTH.copy()
    shop.truth[ITEM : ITEM + 100] += np.random.default_rng(3).normal(0, 0.7, 100)
    return shop


def live_a_period(shop, requests=300, **traffic):
    """It ends when the period's labels have matured, and have been learnt."""
    shop.visit(requests, PERIOD - 1.5 * WINDOW - shop.clock.now % PERIOD, **traffic)
    return shop.tick(shop.clock.now + 3 * WINDOW)


def scores(shop):
    return np.array(shop.ask(ITEMS).scores)


def test_each_period_is_learnt_and_every_score_can_be_traced_to_its_weights(shop, tmp_path):
    before, home = shop.ask(ITEMS), shop.registry.store.home
    for _ in range(5):
        snapshot = live_a_period(shop)
    after = shop.ask(ITEMS, request_id="traced")
    assert (before.refresh, after.refresh, after.version, len(shop.registry.manifests())) == (0, 5, "v2", 2)
    assert snapshot.refresh.recent.auc.upper < -0.02
    drift = snapshot.quality("v2").drift
    assert drift.gap.upper < 0.01
    assert drift.staleness.upper < 0.02
    rows = shop.labelled().filter(pl.col(REVISION) > 1)
    served, own = (
        auc(rows[LABEL].to_numpy(), rows[score_column(name)].to_numpy()) for name in ("v2", unrefreshed("v2"))
    )
    assert served > own + 0.02

    secateur("journal", "--out", tmp_path / "journal.parquet", home=home)
    journal = pl.read_parquet(tmp_path / "journal.parquet")
    assert journal["refresh"].unique().sort().to_list() == list(range(6))
    for (number,), records in journal.group_by("refresh"):
        secateur("export", "v2", tmp_path / "out", "--refresh", number, home=home)
        np.testing.assert_allclose(
            library.Scorer(tmp_path / "out").score(records), records["score"], atol=1e-6
        )

    journal.filter(request_id="traced").select("user", "item", "price").write_csv(
        asked := tmp_path / "rows.csv"
    )
    for words, expected in (((), after), (("--version", "v2"), before)):
        secateur("score", asked, "--out", tmp_path / "scores.csv", *words, home=home)
        np.testing.assert_allclose(pl.read_csv(tmp_path / "scores.csv")["score"], expected.scores, atol=1e-6)


def test_a_new_id_is_learnt(shop):
    for user in range(60):
        shop.tell(shop.ask([500, 501], user % 50).request_id, shown=[0, 1], clicked=[0])
    live_a_period(shop)
    liked, spurned, unknown = shop.ask([500, 501, 502]).scores
    assert liked > 1.5 * unknown > 4 * spurned


def test_a_rollback_undoes_a_refresh_for_good_and_the_next_returns_to_the_version_before(shop):
    shop.change(transitions.promote, shop.add(blurred(0.05, seed=2)), "operator", "")
    live_a_period(shop)
    first = scores(shop)
    for user in range(200):
        shop.tell(shop.ask([500], user % 50).request_id, shown=[0], clicked=[0])
    live_a_period(shop)
    assert shop.ask([500]).scores[0] > 2 * shop.ask([502]).scores[0]
    shop.change(transitions.rollback)
    assert "Another rollback returns to v2" in shop.log.latest().reason
    shop.tick(shop.clock.now + 1)
    assert (scores(shop) == first).all()

    live_a_period(shop)
    assert shop.ask([500]).refresh == 3
    assert shop.ask([500]).scores == shop.ask([502]).scores
    shop.change(transitions.rollback)
    shop.change(transitions.rollback)
    assert shop.ask().version == "v2"


def test_a_rollback_just_after_a_promotion_returns_to_the_version_before(shop):
    live_a_period(shop)
    shop.change(transitions.promote, shop.add(blurred(0.6)), "operator", "")
    shop.tick(shop.clock.now + 1)
    assert shop.ask().refresh == 2
    shop.change(transitions.rollback)
    assert shop.ask().version == "v2"


def test_a_poisoned_refresh_is_taken_back_and_the_next_is_clean(open_shop):
    shop = open_shop(refresh=PERIOD)
    own = scores(shop)
    live_a_period(shop, 100)
    shop.truth = TRUTH.copy()
    shop.truth[ITEM : ITEM + 100] = TRUTH[ITEM : ITEM + 100][::-1]
    live_a_period(shop, 1_000)
    assert np.corrcoef(scores(shop), own)[0, 1] < 0.7

    shop.truth = TRUTH
    shop.visit()
    shop.mature()
    taken_back = shop.log.latest()
    assert (taken_back.action, taken_back.by) == ("fall back", "controller")
    assert taken_back.evidence["latest"]["auc"]["lower"] > 0.02
    assert (scores(shop) == own).all()
    view = look(shop.log, shop.settings.loop)
    assert "Refresh 2 was taken back" in " ".join(alarms(view, shop.settings.loop))
    assert b'secateur_refresh_taken_back{model="default"} 1.0' in exposition([view], {})

    live_a_period(shop)
    assert shop.ask().refresh == 3
    assert np.corrcoef(scores(shop), own)[0, 1] > 0.9
    live_a_period(shop)
    assert shop.actions().count("fall back") == 1


def test_a_bad_day_takes_no_refresh_back(shop):
    for level in (0, 0, 1.0, -1.0, 0, 0.8, 0):
        shop.shock = level
        live_a_period(shop)
    assert shop.actions() == ["adopt", *["refresh"] * 7]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"shift": -5.0}, "mean score"),
        ({"slope": -1.0, "shift": -1.5}, "loses"),
        ({"shift": np.nan}, "not finite"),
    ],
)
def test_a_refresh_that_makes_no_sense_never_goes_live(shop, monkeypatch, fault, words):
    levelled = Correction.levelled
    with monkeypatch.context() as patch:
        patch.setattr(Correction, "levelled", lambda *given: levelled(*given)._replace(**fault))
        snapshot = live_a_period(shop)
    assert words in snapshot.refresh_problem
    assert (shop.actions(), snapshot.quality("v2").impressions) == (["adopt"], 2_400)
    assert live_a_period(shop).refresh_problem is None
    assert shop.ask().refresh == 1


def test_an_equal_candidate_is_not_held_against_the_incumbents_refreshes(shop):
    for _ in range(3):
        live_a_period(shop)
    candidate = shop.start(blurred(0.05, seed=2))
    shop.visit(200)
    assert shop.log.latest().refreshes.live.versions == ("v1", "v2", candidate)
    assert shop.mature().comparisons[0].impressions == 0, "it had no refresh yet when those rows were served"
    ended = shop.run_ramp()
    assert ended.incumbent == candidate
    promotion = next(each for each in shop.log.history() if each.action == "promote")
    assert abs(promotion.evidence["balanced"]["auc"]["estimate"]) < 0.003


def test_a_split_keeps_its_salt_its_evidence_and_its_refresh(shop):
    live_a_period(shop)
    shop.change(split, {"v2": 50, "v1": 50}, "")
    salt = shop.log.latest().salt
    for _ in range(2):
        snapshot = live_a_period(shop)
    assert (shop.log.latest().salt, snapshot.comparisons[0].impressions) == (salt, 4_800)


def test_an_excluded_period_is_unlearnt_at_once(shop):
    start = shop.clock.now
    for user in range(100):
        shop.tell(shop.ask([500], user % 50).request_id, shown=[0], clicked=[user % 10 // 9])
    shop.clock.now += 10
    live_a_period(shop)
    assert shop.ask([500]).scores != shop.ask([502]).scores
    secateur("exclude", "--from", start - 1, "--to", start + 1, home=shop.registry.store.home)
    shop.tick(shop.clock.now + 1)
    assert shop.ask([500]).scores == shop.ask([502]).scores


def test_0_is_never_a_pause_holds_it_and_the_command_works_all_the_same(open_shop):
    never, paused = open_shop(refresh=0), open_shop(refresh=PERIOD)
    paused.change(transitions.pause, paused.clock.now)
    for shop in (never, paused):
        assert secateur("refresh", home=shop.registry.store.home)["outcome"] == "skipped"
        live_a_period(shop)
        assert "refresh" not in shop.actions()
        made = secateur("refresh", home=shop.registry.store.home)
        assert made == {"outcome": "done", "refresh": 1, "rows": 2_400, "versions": ["v1", "v2"]}
        assert refresh_now(shop.registry, shop.settings.loop) is None
        live_a_period(shop)
        assert shop.ask().refresh == 1


def test_a_restart_or_a_lost_learner_changes_no_score(open_shop):
    def after(upset):
        shop = open_shop(refresh=PERIOD)
        for _ in range(3):
            upset(shop)
            live_a_period(shop, 100)
        return scores(shop)

    def damage(shop):
        for key in shop.registry.store.sizes(f"{shop.registry.prefix}/loop/learners"):
            shop.registry.store.put(key, shop.registry.store.get(key)[:-200])
        shop.restart()

    calm = after(lambda shop: None)
    for upset in (lambda shop: shop.restart(), damage):
        np.testing.assert_allclose(after(upset), calm, atol=1e-5)


def test_old_weights_go_and_a_damaged_refresh_leaves_the_one_before_serving(shop, monkeypatch):
    monkeypatch.setattr(retention, "KEPT_REFRESHES", 3)
    for _ in range(6):
        live_a_period(shop, 40)
    store, log = shop.registry.store, RefreshLog(shop.registry)
    assert sum(key.endswith("v2/model.onnx") for key in store.sizes(log.prefix)) == 3
    assert log.read(1).versions["v2"].files["model.onnx"].sha256
    with pytest.raises(InputError, match="no longer kept"):
        log.ranker(shop.registry.manifest("v2"), 1)
    assert [each.action for each in look(shop.log, shop.settings.loop).decisions] == ["refresh", "adopt"]

    store.put(log.key(6, "v2", "model.onnx"), b"damaged")
    fresh = Engine(store, shop.settings.serve)
    fresh.refresh()
    answer = fresh.predict(msgspec.json.encode({"rows": [{"user": "u1", "item": 1, "price": 2}]}))
    fresh.close()
    assert answer.refresh == 5


def test_ingested_rows_reach_a_running_service(trained_home, tmp_path):
    home = shutil.copytree(trained_home, tmp_path / "home")
    simulator = Simulator(dataclasses.replace(WORLD, items=160), lambda: time.time() + 60)
    simulator.log(8_000, over=30).write_csv(tmp_path / "new.csv")
    later = simulator.log(2_000, over=0)
    truth, body = simulator.probability(later), {"rows": later.to_dicts()}
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [1], "data": [str(later[name][0])]}
        for name in later.columns
        if name not in ("click", "timestamp")
    ]
    with service(home) as running, httpx.Client(base_url=running.url, trust_env=False) as client:
        before = client.post("/v1/predict", json=body).json()
        secateur("ingest", tmp_path / "new.csv", home=home)
        assert secateur("refresh", home=home)["rows"] == 8_000
        wait_for(lambda: "refresh" in client.post("/v1/predict", json=body).json())
        after = client.post("/v1/predict", json=body).json()
        assert client.post("/v2/models/default/infer", json={"inputs": inputs}).json()["parameters"] == {
            "refresh": 1
        }
        secateur("rollout", "rollback", home=home)
        wait_for(lambda: client.post("/v1/predict", json=body).json()["scores"] == before["scores"])
    assert ("refresh" in before, after["refresh"], after["version"]) == (False, 1, "v2")
    old, new = (expected_auc(truth, np.array(each["scores"])) for each in (before, after))
    assert new > old + 0.015
    assert secateur("refresh", home=home)["outcome"] == "skipped", "what was taken back is not learnt again"
