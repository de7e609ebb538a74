import numpy as np
import polars as pl
import pytest

from secateur.simulator import BOT, DAY, Simulator, World

START = World().start


def at(moment, **world):
    return Simulator(World(**world), lambda: moment)


def test_the_seed_decides_everything():
    assert at(START).log(500).equals(at(START).log(500))
    assert not at(START).log(500).equals(at(START, seed=1).log(500))


@pytest.mark.parametrize("rate", [0.002, 0.15])
def test_clicks_come_at_their_true_probability_and_late(rate):
    simulator = at(START, click_rate=rate, click_delay=100)
    rows = simulator.react(simulator.requests(200_000))
    assert rows["probability"].mean() == pytest.approx(rate, rel=0.1)
    assert rows["click"].mean() == pytest.approx(rows["probability"].mean(), abs=4 * np.sqrt(rate / 200_000))
    assert rows["clicked_at"].is_not_null().equals(rows["click"] == 1)
    assert (rows["clicked_at"] - rows["timestamp"]).mean() == pytest.approx(100, rel=0.2)


def test_the_highest_scores_are_shown():
    simulator = at(START)
    requests = simulator.requests(300, 10)
    shown = simulator.show(requests, simulator.probability(requests), 10, top_k=2)
    best = np.sort(simulator.probability(requests).reshape(300, 10))[:, :-3:-1]
    assert (shown["probability"].to_numpy() == best.ravel()).all()
    assert shown["item"].equals(requests["item"].gather(shown["request"] * 10 + shown["row"]))


def test_tastes_drift_and_shift():
    def likeness(days, **world):
        simulator = at(START, **world)
        rows = simulator.requests(5000)
        later = rows.with_columns(pl.col("timestamp") + days * DAY)
        return np.corrcoef(simulator.probability(rows), simulator.probability(later))[0, 1]

    assert likeness(100) == pytest.approx(1)
    assert likeness(1, drift_period=100 * DAY) > 0.99 > 0.6 > likeness(100, drift_period=100 * DAY)
    assert likeness(9, shift_at=START + 10 * DAY) > 0.99 > 0.6 > likeness(11, shift_at=START + 10 * DAY)


def test_the_banner_matters_only_from_its_time():
    for moment, matters in ((START, False), (START + DAY, True)):
        simulator = at(moment, banner_from=START + DAY)
        rows = simulator.requests(100)
        changed = simulator.probability(rows.with_columns(banner=pl.lit("n0"))) != simulator.probability(rows)
        assert changed.any() == matters


def test_items_are_replaced_over_their_lifetime():
    first, half, last = (
        set(at(START + days * DAY, item_lifetime=10 * DAY).requests(9000)["item"]) for days in (0, 5, 10)
    )
    assert 0.3 < len(first & half) / len(first) < 0.7
    assert not first & last


def test_a_written_log_holds_every_id_in_time_order(tmp_path, monkeypatch):
    monkeypatch.setattr("secateur.simulator._PART_ROWS", 7000)
    at(START, users=9000, items=3000).write_log(tmp_path, 20_000)
    rows = pl.read_parquet(tmp_path)
    assert (rows.height, rows["user"].n_unique(), rows["item"].n_unique()) == (20_000, 9000, 3000)
    assert rows["timestamp"].is_sorted()


def test_hours_and_weekdays_move_traffic_and_clicks_together():
    rows = at(START, daily_cycle=0.5, weekly_cycle=0.3).log(100_000, over=28 * DAY)
    for step, steps, least in ((DAY / 4, 4, 1.3), (DAY, 7, 1.3)):
        cycle = rows.group_by(pl.col("timestamp") // step % steps).agg(pl.len(), pl.mean("click")).sort("len")
        assert cycle["len"][-1] > least * cycle["len"][0]
        assert cycle["click"][-1] > least * cycle["click"][0]


def test_a_season_turns_the_banners_effect_round():
    def effect(days):
        simulator = at(START + days * DAY, season=100 * DAY)
        rows = simulator.requests(100)
        best, worst = (simulator.probability(rows.with_columns(banner=pl.lit(name))) for name in ("n3", "n0"))
        return np.log(best / worst).mean()

    assert (effect(0), effect(25)) == pytest.approx((0, -effect(75)), abs=0.1)
    assert effect(25) > 1


def test_a_shock_moves_a_whole_day_and_a_bot_never_clicks():
    def spread_of_days(**world):
        rows = at(START, **world).log(60_000)
        return rows.group_by(pl.col("timestamp") // DAY).agg(pl.mean("click"))["click"].std()

    assert spread_of_days(day_shock=0.4) > 3 * spread_of_days()
    bot = at(START, bot_share=0.1).log(10_000).filter(user=BOT)
    assert (bot.height, bot["click"].sum()) == (pytest.approx(1_000, rel=0.15), 0)
