import json
import os
import subprocess
import sys
import time

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from secateur.labelling import labeller
from secateur.labelling.checkpoint import load_checkpoint
from secateur.labelling.exclusions import Exclusion, without
from secateur.labelling.labelled import REQUEST, ROW, list_labelled, score_column
from secateur.monitoring.figures import load_snapshot
from secateur.monitoring.overview import alarms, look
from secateur.rollouts import transitions
from secateur_core.errors import StoreError
from secateur_core.logs.splits import LABEL, TIME
from secateur_service.engine import Engine
from secateur_service.process import free_port
from tests.loop.shop import LOOP, PERIOD, START, TRUTH, WINDOW, blurred, secateur
from tests.support.models import register_ranker
from tests.support.servers import wait_for


def labels(shop):
    rows = shop.labelled()
    return sorted(rows.select(REQUEST, ROW, LABEL).rows()) if rows.height else []


def test_nothing_is_labelled_before_its_window_has_closed(shop):
    shop.ask(request_id="a")
    shop.tell("a", shown=[0, 1], clicked=[1])
    assert not shop.tick(START + WINDOW - 1).qualities
    assert labels(shop) == []
    shop.mature()
    assert labels(shop) == [("a", 0, 0), ("a", 1, 1)]


def test_a_late_click_is_counted_and_changes_no_label(shop):
    shop.ask(request_id="a")
    shop.tell("a", shown=[0, 1])
    shop.clock.now += WINDOW - 1
    shop.tell("a", clicked=[0])
    shop.clock.now += 2
    shop.tell("a", clicked=[1])
    shop.tick(shop.clock.now + WINDOW / 2)
    shop.restart()
    assert shop.mature().ignored_feedback == {"late": 1, "unknown": 0, "repeated": 0}
    assert labels(shop) == [("a", 0, 1), ("a", 1, 0)]


def test_repeated_requests_and_feedback_count_once(shop):
    for moment in (0, 1, 1.6 * WINDOW):
        shop.tick(START + moment)
        shop.restart()
        shop.ask(request_id="a")
        shop.tell("a", shown=[0, 2], clicked=[2])
    snapshot = shop.mature()
    assert labels(shop) == [("a", 0, 0), ("a", 2, 1)]
    assert (snapshot.totals["v2"].impressions, snapshot.ignored_feedback["repeated"]) == (2, 3)


def test_feedback_is_joined_in_any_order_and_from_another_replica(shop):
    other = Engine(shop.registry.store, shop.settings.serve, clock=lambda: shop.clock.now - 5)
    other.refresh()
    shop.ask(request_id="a")
    other.feedback(b'{"request_id": "a", "clicked": [2]}')
    shop.tell("a", shown=[1])
    shop.tell("a", shown=[2, 0])
    shop.mature()
    assert labels(shop) == [], "the other replica has not handed its records in"
    other.close()
    shop.mature()
    assert labels(shop) == [("a", 0, 0), ("a", 1, 0), ("a", 2, 1)]


def test_unknown_feedback_makes_no_impression(shop):
    shop.ask(request_id="a")
    shop.tell("a", shown=[0, 3], clicked=[2**31 - 1])
    shop.tell("never asked", shown=[0], clicked=[0])
    assert shop.mature().ignored_feedback["unknown"] == 4
    assert labels(shop) == [("a", 0, 0)]


def test_stray_feedback_decides_nothing(shop):
    shop.start(blurred(0.05, seed=2))
    asked = [shop.ask(unit=f"p{number}").request_id for number in range(300)]
    shop.clock.now += WINDOW + 1
    for request_id in asked:
        shop.tell(request_id, shown=[0, 1], clicked=[0])
        shop.tell(f"{request_id}?", clicked=[1])
    shop.mature()
    assert (labels(shop), shop.actions()) == ([], ["adopt", "start"])


@pytest.mark.parametrize("feed", ["click", "shown"])
def test_a_dead_feed_holds_decisions_and_teaches_nothing(shop, feed):
    for _ in range(3):
        shop.visit()
    shop.clock.now += 13
    died = shop.clock.now
    shop.start(blurred(0.05, seed=2))
    for _ in range(6):
        snapshot = shop.visit(**{"clicks" if feed == "click" else "shown": False})
    assert (snapshot.broken_feed, shop.actions()) == (feed, ["adopt", "start"])
    assert f"{feed} feed looks broken" in alarms(look(shop.log, shop.settings.loop), shop.settings.loop)[0]
    assert snapshot.comparisons[0].impressions == 0
    assert 0.25 < snapshot.quality("v2").ctr < 0.4

    mended = shop.clock.now
    assert shop.run_ramp().incumbent == "v3"
    usable = without(shop.labelled(), load_checkpoint(shop.registry).excluded(shop.registry))
    assert not usable[TIME].is_between(died - WINDOW / 2, mended).any()
    assert usable[TIME].min() == START


@pytest.mark.parametrize("feed", ["click", "shown"])
def test_a_feed_that_never_worked_is_noticed(shop, feed):
    for _ in range(3):
        snapshot = shop.visit(**{"clicks" if feed == "click" else "shown": False})
    assert (snapshot.broken_feed, snapshot.qualities) == (feed, ())


def test_an_operator_can_accept_a_real_fall_in_clicks(shop):
    shop.visit()
    for _ in range(3):
        snapshot = shop.visit(appeal={"v2": 0.2})
    assert snapshot.broken_feed == "click"
    secateur(
        "exclude", "--undo", "--from", START - WINDOW, "--to", shop.clock.now, home=shop.registry.store.home
    )
    for _ in range(3):
        snapshot = shop.visit(appeal={"v2": 0.2})
    assert (snapshot.broken_feed, snapshot.quality("v2").impressions) == (None, shop.labelled().height)


def test_an_operator_can_accept_far_fewer_clicks_than_the_model_ever_predicted(shop):
    for _ in range(8):
        snapshot = shop.visit(500, appeal={"v2": 0.01})
    assert snapshot.broken_feed == "click"
    shop.controller.labeller.state.feed.accept([Exclusion(0, shop.clock.now, undo=True)])
    for _ in range(3):
        assert shop.visit(500, appeal={"v2": 0.01}).broken_feed is None


def test_a_surge_or_a_lull_in_traffic_is_no_broken_feed(shop):
    for requests in (100, 1_000, 5, 0, 300):
        shop.visit(requests)
    assert shop.mature().quality("v2").impressions == 8 * 1_405


def test_restarts_and_crashes_count_nothing_twice_and_lose_nothing(shop, monkeypatch):
    def crash(*_):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(labeller, "BATCH_BYTES", 1)
    for step in range(12):
        shop.visit(60, 0.9 * WINDOW)
        if step % 3 == 2:
            with monkeypatch.context() as patch:
                patch.setattr(labeller, "save_checkpoint", crash)
                with pytest.raises(StoreError):
                    shop.visit(60, 0.7 * WINDOW)
        if step % 3:
            shop.restart()
    snapshot, rows = shop.mature(), shop.labelled()
    assert rows.height == rows.select(REQUEST, ROW).n_unique() == 16 * 60 * 8
    assert snapshot.totals["v2"].impressions == snapshot.quality("v2").impressions == rows.height
    assert snapshot.ignored_feedback == {"late": 0, "unknown": 0, "repeated": 0}


def test_a_controller_that_is_killed_at_random_moments_finishes_the_same_work(open_shop):
    shop = open_shop(start=time.time() - 30 * PERIOD)
    shop.tick = lambda now: shop.engine.seal()
    for _ in range(20):
        shop.visit(30, PERIOD)
    shop.engine.close()
    variables = os.environ | {"SECATEUR_LOOP": json.dumps(LOOP | {"control_port": free_port()})}
    command = [sys.executable, "-m", "secateur", "control", "--home", shop.registry.store.home]
    for files in (2, 8, 14, None):
        with subprocess.Popen(command, env=variables) as controller:
            try:
                wait_for(
                    lambda files=files: (
                        len(list_labelled(shop.registry)) >= files if files else load_snapshot(shop.registry)
                    )
                )
                time.sleep(shop.random.uniform(0, 0.03))
            finally:
                controller.kill()
    snapshot, rows = load_snapshot(shop.registry), shop.labelled()
    assert snapshot.totals["v2"].impressions == rows.select(REQUEST, ROW).n_unique() == rows.height == 4_800


def test_damaged_state_is_made_again(shop):
    shop.visit(300, PERIOD)
    before, store = shop.mature(), shop.registry.store
    for spared in ("checkpoint-copy.json", "nothing"):
        for key in store.sizes(f"{shop.registry.prefix}/loop"):
            if not key.endswith(spared):
                store.put(key, b'{"form')
        shop.restart()
        after = shop.mature()
        assert after.qualities == before.qualities
        assert after.totals == (before.totals if spared != "nothing" else {})
    store.put(list_labelled(shop.registry)[0].key, b"PAR1")
    for key in store.sizes(f"{shop.registry.prefix}/loop/periods"):
        store.delete(key)
    shop.restart()
    assert "is damaged" in shop.mature().problems[0]


def test_live_figures_match_the_labelled_rows(shop):
    shop.change(transitions.promote, shop.add(blurred(0.6)), "operator", "")
    shop.visit(600, 2 * WINDOW)
    shop.ask([1_000, 2], request_id="new")
    shop.tell("new", shown=[0])
    snapshot, rows = shop.mature(), shop.labelled()
    quality, totals = snapshot.quality("v3"), snapshot.totals["v3"]
    served, dense = (roc_auc_score(rows[LABEL], rows[score_column(version)]) for version in ("v3", "v1"))
    assert (quality.ctr, quality.auc) == pytest.approx((rows[LABEL].mean(), served))
    assert quality.drift.gap.estimate == pytest.approx(1 - served / dense)
    assert quality.drift.gap.lower > 0.01
    assert quality.unseen_rate["user"] == 0 <= quality.unseen_rate["item"] < 0.001
    assert 0.85 < totals.top_k_agreement < 0.99
    assert totals.cpu_saved_seconds == pytest.approx(6_002 / 256 * 0.001)


def test_sampling_weights_restore_the_totals(open_shop):
    shop = open_shop(serve={"journal_sample": 0.5})
    shop.visit(1_000)
    snapshot = shop.mature()
    assert snapshot.totals["v2"].impressions == 2 * shop.labelled().height == pytest.approx(8_000, rel=0.2)


def test_an_excluded_period_leaves_the_statistics_and_can_return(shop):
    shop.visit(400, 4 * WINDOW)
    home, period = shop.registry.store.home, ("--from", START + WINDOW, "--to", START + 2 * WINDOW)
    whole = shop.mature().quality("v2")
    secateur("exclude", *period, home=home)
    assert shop.mature().quality("v2").impressions == 300 * 8
    secateur("exclude", "--undo", *period, home=home)
    assert shop.mature().quality("v2") == whole


def test_staleness_is_measured_against_the_first_periods_for_as_long_as_the_version_lives(shop):
    for _ in range(7):
        shop.visit(150, PERIOD)
    assert shop.mature().quality("v2").drift.staleness is None
    shop.tick(START + 100 * PERIOD)
    shop.restart()
    assert len(shop.controller.periods.summaries) == 7
    for _ in range(3):
        snapshot = shop.visit(200, PERIOD)
    assert snapshot.quality("v2").drift.staleness.lower < 0 < snapshot.quality("v2").drift.staleness.upper
    shop.truth = (TRUTH + np.roll(TRUTH, 1)) / 2**0.5
    for _ in range(7):
        snapshot = shop.visit(200, PERIOD)
    assert snapshot.quality("v2").drift.staleness.lower > 0.02
    assert snapshot.quality("v2").drift.gap.lower < 0.01


@pytest.mark.parametrize("same_parent", [True, False])
def test_only_a_new_parent_starts_a_new_baseline(shop, same_parent):
    for _ in range(7):
        shop.visit(150, PERIOD)
    shop.truth = (TRUTH + np.roll(TRUTH, 1)) / 2**0.5
    heir = shop.add(blurred(0.05)) if same_parent else register_ranker(shop.registry, table=TRUTH).version
    shop.change(transitions.promote, heir, "operator", "A test.")
    for _ in range(5):
        snapshot = shop.visit(200, PERIOD)
    staleness = snapshot.quality(heir).drift.staleness
    assert staleness.lower > 0.02 if same_parent else staleness is None


def test_thin_traffic_gets_a_baseline_in_the_end(shop):
    for _ in range(9):
        shop.visit(4, PERIOD)
    for _ in range(4):
        snapshot = shop.visit(60, PERIOD)
    assert snapshot.quality("v2").drift.staleness is not None


def test_a_feature_that_shifts_shows_by_name(shop):
    for _ in range(7):
        shop.visit(30, PERIOD)
    for _ in range(3):
        shop.visit(20, PERIOD)
        for user in range(100):
            shop.tell(shop.ask(range(500, 508), user % 50).request_id, shown=list(range(8)), clicked=[0, 1])
    quality = shop.mature().quality("v2")
    assert quality.feature_drift["item"] > 1 > 0.25 > quality.feature_drift["price"]
    assert quality.unseen_rate["item"] > 0.5
    assert shop.labelled().filter(pl.col("item") == "500").height == 300
