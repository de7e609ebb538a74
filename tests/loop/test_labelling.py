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
from secateur.labelling.labelled import REQUEST, ROW, list_labelled, score_column
from secateur.monitoring.figures import load_snapshot
from secateur.monitoring.limits import past_limits
from secateur.monitoring.overview import doubts, look
from secateur.rollouts import transitions
from secateur_core.errors import StoreError
from secateur_core.logs.splits import LABEL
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


def test_restarts_and_crashes_count_nothing_twice_and_lose_nothing(shop, monkeypatch):
    def crash(*_):
        raise StoreError("The disk is full.")

    monkeypatch.setattr("secateur.labelling.intake.held.BATCH_BYTES", 1)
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


def test_staleness_shows_against_a_model_that_is_up_to_date_and_a_bad_day_does_not(shop):
    for level in (0, 0, 1.2, 0, -1.2, 0):
        shop.shock = level
        snapshot = shop.visit(200, PERIOD)
        assert past_limits(snapshot.quality("v2").drift, snapshot.limits) == set()
    assert snapshot.quality("v2").drift.staleness.upper < 0.02
    shop.restart()
    shop.truth = (TRUTH + np.roll(TRUTH, 1)) / 2**0.5
    for _ in range(11):
        snapshot = shop.visit(200, PERIOD)
    assert snapshot.quality("v2").drift.staleness.lower > 0.02
    assert snapshot.quality("v2").drift.gap.lower < 0.01
    assert shop.actions() == ["adopt"]


def test_the_first_periods_are_kept_for_as_long_as_the_version_lives(shop):
    for _ in range(7):
        shop.visit(150, PERIOD)
    shop.tick(START + 100 * PERIOD)
    shop.restart()
    assert len(shop.controller.periods.summaries) == 7


@pytest.mark.parametrize("same_parent", [True, False])
def test_only_a_new_parent_starts_a_new_baseline_for_feature_drift(shop, same_parent):
    for _ in range(7):
        shop.visit(30, PERIOD)
    heir = shop.add(blurred(0.05)) if same_parent else register_ranker(shop.registry, table=TRUTH).version
    shop.change(transitions.promote, heir, "operator", "A test.")
    for _ in range(5):
        snapshot = shop.visit(40, PERIOD)
    assert bool(snapshot.quality(heir).feature_drift) == same_parent


def test_thin_traffic_gets_its_figures_in_the_end(shop):
    for _ in range(4):
        snapshot = shop.visit(4, PERIOD)
    assert doubts(look(shop.log, shop.settings.loop)) == ["compression gap", "staleness", "calibration"]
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
