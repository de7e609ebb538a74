import numpy as np
import pytest

from secateur.monitoring.figures import Comparison, Interval, Paired
from secateur.rollouts import transitions
from secateur.rollouts.policy import decide
from secateur.status.text import notes
from secateur_core.home.rollout import split
from secateur_core.settings.loop import DAY, LoopSettings
from tests.loop.shop import ITEM, PERIOD, TRUTH, WINDOW, blurred


def test_a_good_candidate_goes_through_every_stage(shop):
    shop.start(blurred(0.05, seed=2))
    assert shop.run_ramp().shares == {"v3": 1}
    _, started, *stages, promoted = list(shop.log.history())[::-1]
    assert [each.shares["v3"] for each in stages] == [0.05, 0.25, 0.5]
    assert {each.salt for each in stages} == {started.salt}
    assert np.diff([each.time for each in (started, *stages, promoted)]).min() > WINDOW
    assert promoted.evidence["balanced"]["auc"]["upper"] < 0.01
    assert "v3 takes all traffic" in promoted.reason


def test_a_worse_candidate_never_leaves_the_shadow(shop):
    shop.start(blurred(0.6))
    ended = shop.run_ramp()
    assert (shop.actions(), ended.sent_back) == (["adopt", "start", "rollback"], ("v3",))
    assert "of AUC" in ended.reason


def test_a_candidate_with_the_same_order_and_wrong_probabilities_is_sent_back(shop):
    shop.start(blurred(0.05) + 0.4)
    assert "log loss" in shop.run_ramp().reason


def test_a_fall_in_ctr_sends_a_candidate_back_and_is_no_broken_feed(shop):
    shop.start(blurred(0.05))
    ended = shop.run_ramp(appeal={"v3": 0.3})
    assert (ended.incumbent, ended.action) == ("v2", "rollback")
    assert "changed CTR" in ended.reason


def on_half_the_traffic(shop, table):
    shop.start(table)
    for _ in range(3):
        shop.change(transitions.advance, "", shop.clock.now)


def test_errors_send_a_candidate_back_before_any_label_has_matured(shop):
    on_half_the_traffic(shop, np.where(np.arange(len(TRUTH)) // 5 == (ITEM + 50) // 5, np.nan, TRUTH))
    shop.visit(400, WINDOW / 4)
    assert "it failed on" in shop.log.latest().reason


def test_a_slow_candidate_is_sent_back(shop, monkeypatch):
    on_half_the_traffic(shop, TRUTH)
    run = shop.engine.run

    def slowly(jobs):
        for job in jobs:
            job.started -= 10 * (job.assigned == "v3")
        run(jobs)

    monkeypatch.setattr(shop.engine, "run", slowly)
    shop.visit(400, WINDOW / 4)
    assert "took over 5000 ms" in shop.log.latest().reason


def test_a_sample_ratio_mismatch_sends_a_candidate_back(shop):
    on_half_the_traffic(shop, TRUTH)
    shop.visit(2_000, appeal={"v3": 0.1}, shown=lambda answer: answer.version == "v2")
    shop.mature()
    assert "do not match their shares" in shop.log.latest().reason


def test_without_data_a_ramp_waits_and_then_expires(shop):
    shop.start(TRUTH)
    assert "too few to judge" in shop.tick(shop.clock.now + 13 * PERIOD).outlook
    shop.tick(shop.clock.now + 2 * PERIOD)
    assert (shop.log.latest().action, shop.log.latest().sent_back) == ("expire", ())


def test_a_pause_stops_the_ramp_and_its_deadline(shop):
    shop.start(blurred(0.05))
    shop.change(transitions.pause, shop.clock.now)
    assert shop.run_ramp(4).ramp.stage == 0
    shop.tick(shop.clock.now + 15 * PERIOD)
    shop.change(transitions.resume, shop.clock.now)
    shop.mature()
    assert shop.log.latest().ramp.stage == 1


def test_approval_is_asked_before_live_traffic_and_before_all_of_it(open_shop):
    shop = open_shop(approval=True, stages=[0.5])
    shop.start(blurred(0.05))
    for stage in (0, 1):
        assert shop.run_ramp(8).ramp.stage == stage
        assert shop.tick(shop.clock.now).awaiting_approval
        shop.change(transitions.approve, shop.settings.loop, shop.clock.now)
    assert shop.run_ramp(2).incumbent == "v3"


def test_a_manual_split_and_a_shadow_are_analysed_and_left_alone(shop):
    bad, shadow = shop.add(blurred(0.6)), shop.add(TRUTH)
    shop.change(split, {"v2": 50, bad: 50}, "")
    shop.change(transitions.shadow, shadow)
    shop.visit(800)
    split_seen, shadow_seen = shop.mature().comparisons
    assert split_seen.balanced.auc.lower > 0.01 > shadow_seen.pooled.auc.upper
    assert shop.actions() == ["adopt", "split", "shadow"]


def test_the_dense_holdback_stands_through_a_ramp(open_shop):
    shop = open_shop(holdback=0.1)
    shop.visit(0)
    shop.start(blurred(0.05, seed=2))
    shop.run_ramp()
    assert shop.log.revision(shop.log.latest().revision - 1).shares == {"v2": 0.4, "v3": 0.5, "v1": 0.1}
    shop.visit(0)
    shop.visit(1_500)
    (seen,) = shop.mature().comparisons
    assert shop.log.latest().shares == {"v3": 0.9, "v1": 0.1}
    assert seen.version == "v1"
    assert seen.ctr_change.lower < 0 < seen.ctr_change.upper


@pytest.mark.parametrize(
    ("auc", "ctr", "day", "action", "words"),
    [
        (Interval(0, -0.002, 0.002), Interval(0, -0.01, 0.01), 0, "wait", "about 300,000 more impressions"),
        (Interval(0.002, 0, 0.004), Interval(0, -0.01, 0.01), 0, "wait", "no amount of traffic"),
        (Interval(0, -0.0005, 0.0005), Interval(0, -0.1, 0.1), 0, "wait", "a fall of 5%"),
        (Interval(0, -0.0005, 0.0005), Interval(0, -0.1, 0.1), 2, "promote", "all traffic"),
        (Interval(0, -0.0005, 0.0005), Interval(0, -0.3, 0.3), 2, "wait", "a fall of 20%"),
        (Interval(0, -0.0005, 0.0005), None, 15, "expire", "too few clicks"),
    ],
)
def test_the_last_stage_needs_evidence_and_says_how_much(auc, ctr, day, action, words):
    settings = LoopSettings(stages=(0.5,))
    rollout = transitions.advance(
        transitions.start(split(None, {"v1": 100}, ""), "v2", "job", "", settings, 0), "", 0
    )
    paired = Paired(auc, Interval(0, -0.001, 0.001))
    seen = Comparison("v2", 100_000, 5_000, 50, pooled=paired, balanced=paired, ctr_change=ctr)
    decision = decide(rollout, seen, settings, 0.001, day * DAY)
    assert decision.action == action
    assert words in decision.reason


@pytest.mark.parametrize(
    ("auc", "ctr", "action"),
    [
        (Interval(-0.07, -0.09, -0.05), Interval(0, -0.3, 0.3), "promote"),
        (Interval(-0.07, -0.09, -0.05), Interval(-0.4, -0.6, -0.2), "rollback"),
        (Interval(-0.01, -0.03, 0.0005), Interval(0, -0.3, 0.3), "expire"),
        (Interval(-0.01, -0.03, 0.0005), Interval(0, -0.1, 0.1), "promote"),
        (Interval(-0.01, -0.03, 0.002), Interval(0, -0.1, 0.1), "expire"),
    ],
)
def test_a_last_look_promotes_a_candidate_that_is_better_or_shown_to_be_as_good(auc, ctr, action):
    settings = LoopSettings(stages=(0.5,))
    rollout = transitions.advance(
        transitions.start(split(None, {"v1": 100}, ""), "v2", "job", "", settings, 0), "", 0
    )
    paired = Paired(Interval(auc.estimate, -0.1, 0.01), Interval(0, -0.005, 0.005), 14, auc)
    seen = Comparison("v2", 8_000, 1_500, 50, pooled=paired, balanced=paired, ctr_change=ctr)
    assert decide(rollout, seen, settings, 0.001, 15 * DAY).action == action
    assert decide(rollout, seen, settings, 0.001, 13 * DAY).action == (
        "rollback" if action == "rollback" else "wait"
    )


def test_a_bot_with_a_tenth_of_the_requests_is_named_and_blocks_no_ramp(shop):
    shop.start(blurred(0.05, seed=2))
    for _ in range(12):
        for _ in range(34):
            shop.tell(shop.ask(range(8), unit="crawler").request_id, shown=list(range(8)))
        snapshot = shop.visit()
    assert shop.log.latest().incumbent == "v3"
    assert snapshot.heavy_units == {"crawler": pytest.approx(0.1, abs=0.01)}
    assert "'crawler' has 10% of the recent impressions" in notes(snapshot)[0]
