"""A broken feed, and all that only looks like one."""

import json
import shutil
import time

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from secateur.labelling.checkpoint import load_checkpoint
from secateur.labelling.exclusions import Exclusion, without
from secateur.monitoring.overview import alarms, look
from secateur.simulation.backtest import Rehearsal
from secateur.simulator import Simulator
from secateur_core.logs.splits import TIME
from secateur_core.settings import load_settings
from tests.loop.conftest import WORLD
from tests.loop.shop import ITEM, LOOP, PERIOD, START, TRUTH, USER, WINDOW, blurred, secateur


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
        snapshot = shop.visit(appeal={"v2": 0.1})
    assert snapshot.broken_feed == "click"
    secateur(
        "exclude", "--undo", "--from", START - WINDOW, "--to", shop.clock.now, home=shop.registry.store.home
    )
    for _ in range(3):
        snapshot = shop.visit(appeal={"v2": 0.1})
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


@pytest.mark.parametrize("level", [-1.2, 1.5, 3.0])
def test_a_bad_day_or_a_good_one_is_no_broken_feed(shop, level):
    for shop.shock in (0, 0, level, level, level, 0):
        shop.visit(600)
    assert shop.mature().quality("v2").impressions == 8 * 3_600


def test_a_bot_alone_on_a_quiet_night_is_no_broken_feed(shop):
    for _ in range(3):
        shop.visit()
    for _ in range(8):
        for _ in range(4):
            for _ in range(25):
                shop.tell(shop.ask(range(8), unit="crawler").request_id, shown=list(range(8)))
            shop.clock.now += WINDOW / 4
        shop.tick(shop.clock.now)
    shop.visit()
    shop.mature()
    assert load_checkpoint(shop.registry).feed.outages == []


@pytest.mark.parametrize(("before", "after"), [(8, 1), (1, 8)])
def test_a_redesign_is_no_broken_feed(shop, before, after):
    for tiles in (before, before, after, after, after):
        shop.visit(600, tiles=tiles)
    assert shop.mature().quality("v2").impressions == 600 * (2 * before + 3 * after)


def test_requests_that_are_never_shown_are_no_broken_feed(shop):
    for prefetched in (0, 0, 900, 900, 900):
        for number in range(prefetched):
            shop.ask(unit=f"ahead{number}")
        shop.visit(tiles=2)
    assert shop.mature().quality("v2").impressions == 3_000


@pytest.mark.parametrize(("share", "tiles"), [(1.0, 1), (1.0, 4), (0.7, 2)])
def test_feedback_only_after_a_click_holds_learning_until_it_ends(open_shop, share, tiles):
    shop = open_shop(refresh=2 * WINDOW)
    for _ in range(4):
        shop.visit(600, tiles=tiles)
    for _ in range(5):
        snapshot = shop.visit(600, tiles=tiles, only_after_a_click=share)
    assert snapshot.broken_feed == "shown"
    true_rate = expit(TRUTH[USER : USER + 50, None] + TRUTH[ITEM : ITEM + 100] - 1).mean()
    assert np.mean([shop.ask(range(100), user).scores for user in range(50)]) == pytest.approx(
        true_rate, rel=0.08
    )
    for _ in range(5):
        snapshot = shop.visit(600, tiles=tiles)
    assert snapshot.broken_feed is None


@pytest.mark.parametrize(
    ("change", "share"), [(pl.col("price") * 100, 1), (pl.col("price") * 100, 0.3), (None, 1)]
)
def test_prices_in_cents_or_none_hold_learning_until_an_operator_accepts_them(
    trained_home, tmp_path, change, share
):
    home = shutil.copytree(trained_home, tmp_path / "home")
    site = Rehearsal(
        home, load_settings(loop=LOOP | {"refresh": WINDOW}), time.time() // PERIOD * PERIOD + PERIOD
    )
    site.engine.refresh()
    simulator = Simulator(WORLD, site.clock)

    def serve(share):
        changed = pl.when(pl.int_range(pl.len()) % 10 < 10 * share).then(change).otherwise("price")
        for row in simulator.log(400, over=0).with_columns(price=changed).iter_rows(named=True):
            answer = site.engine.predict(json.dumps({"unit": row["user"], "rows": [row]}).encode())
            site.engine.feedback(
                json.dumps(
                    {"request_id": answer.request_id, "shown": [0], "clicked": [0] * row["click"]}
                ).encode()
            )
        return site.tick(site.clock.now + WINDOW)

    for _ in range(4):
        assert serve(0).broken_feed is None
    for _ in range(3):
        snapshot = serve(share)
    assert (snapshot.broken_feed, snapshot.odd_column) == ("values", "price")
    assert "Many values of 'price'" in alarms(look(site.log, site.settings.loop), site.settings.loop)[0]
    held = site.log.latest().revision
    serve(share)
    assert site.log.latest().revision == held

    secateur("exclude", "--undo", "--from", site.clock.now - 9 * WINDOW, "--to", site.clock.now, home=home)
    for _ in range(3):
        assert serve(share).broken_feed is None
    assert site.log.latest().revision > held
    site.engine.close()
