"""The job's decision table, what it reads, and when it runs."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from secateur.controller.lease import JOB, LAPSES_AFTER, Busy, Holder, Lease
from secateur.controller.supervisor import Supervisor
from secateur.monitoring.figures import Drift, Interval, load_snapshot
from secateur.rollouts import transitions
from secateur.upkeep.plan import Plan, make_plan
from secateur.upkeep.reading import Reading, read_drift
from secateur.upkeep.reprune import plan_if_due, reprune
from secateur.upkeep.runs import Run, save_run
from secateur_core.errors import StoreError
from secateur_core.home.manifest import Figures, Manifest, Point, Verdict
from secateur_core.settings.loop import DAY, HOUR, LoopSettings
from secateur_service.process import free_port
from tests.loop.shop import START, TRUTH

LIMITS = {"compression_gap": 0.001, "staleness": 0.02, "calibration": 0.1, "latency_seconds": 0.05}
FINE = Interval(0, -0.0005, 0.0005)
HEALTHY = Reading(Drift(FINE, FINE, FINE))


def reading(**figures):
    return Reading(msgspec.structs.replace(HEALTHY.drift, **figures))


STALE, GAP = reading(staleness=Interval(0.05, 0.03, 0.07)), reading(gap=Interval(0.03, 0.02, 0.04))
TOO_WIDE = reading(staleness=Interval(0.05, 0.01, 0.09))
MISCALIBRATED = reading(calibration=Interval(-0.3, -0.4, -0.2))


def incumbent(sibling_ms=1.0):
    def point(rate, passed):
        figures = Figures(onnx_bytes=1, latency_ms=sibling_ms, cpu="test")
        return Point(
            rate=rate,
            parameter_rate=rate,
            figures=figures,
            valid_loss=0,
            gate=Verdict.model_construct(passed=passed),
        )

    frontier = point(0.5, True), point(0.8, True), point(0.9, True), point(0.95, False)
    return Manifest.model_construct(version="v2", rate=0.9, frontier=frontier)


@pytest.mark.parametrize(
    ("read", "due", "expected"),
    [
        (HEALTHY, False, {}),
        (HEALTHY, True, {"retrain": True}),
        (STALE, False, {"retrain": True, "stale": True}),
        (TOO_WIDE, False, {}),
        (GAP, False, {"search": True, "gap": True, "sibling": 1, "max_rate": pytest.approx(0.85)}),
        (
            GAP,
            True,
            {"retrain": True, "search": True, "gap": True, "sibling": 1, "max_rate": pytest.approx(0.85)},
        ),
        (MISCALIBRATED, False, {}),
        (MISCALIBRATED, True, {"retrain": True}),
        (Reading(unknown="no answer"), False, {}),
        (Reading(unknown="no answer"), True, {"retrain": True, "max_rate": 0.9}),
    ],
)
def test_the_decision_table(read, due, expected):
    plan = make_plan(read, incumbent(), LIMITS, due=due, asked=False)
    assert dataclasses.replace(plan, reason="") == Plan("", **expected)
    assert ("healthy" in plan.reason) == (read is HEALTHY)


def test_a_sibling_over_the_latency_ceiling_is_not_taken():
    plan = make_plan(GAP, incumbent(sibling_ms=80), LIMITS, due=False, asked=False)
    assert (plan.sibling, plan.search) == (None, True)


def series(*, age=0, gap="0.0001", instance="a", broken="0"):
    values = {
        ("controller_last_tick_timestamp_seconds", None): START - age,
        ("controller_lag_seconds", None): 1,
    }
    values["feed_broken", None] = broken
    for name in ("compression_gap", "staleness", "calibration"):
        values |= {
            (name, bound): gap if name == "compression_gap" else 0 for bound in Interval.__struct_fields__
        }
    return [
        {
            "metric": {"__name__": f"secateur_{name}", "instance": instance}
            | ({"bound": bound, "version": "v2"} if bound else {}),
            "value": [START, str(value)],
        }
        for (name, bound), value in values.items()
    ]


def read_answer(shop, status, answer):
    """What the job makes of a server on loopback that gives one canned answer."""

    class Canned(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(
                answer if isinstance(answer, bytes) else json.dumps({"data": {"result": answer}}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Canned) as server:
        threading.Thread(target=server.handle_request).start()
        return read_drift(
            shop.registry, "v2", LoopSettings(prometheus=f"http://127.0.0.1:{server.server_port}")
        )


@pytest.mark.parametrize(
    ("status", "answer", "why"),
    [
        (200, [], "no figures"),
        (200, series(age=HOUR), "3,600 s old"),
        (200, series(gap="NaN"), "no figure for the compression gap"),
        (200, series(broken="1"), "feed looks broken"),
        (200, b"<html>", "cannot be read"),
        (503, series(), "status 503"),
    ],
)
def test_a_poor_answer_is_unknown(shop, status, answer, why):
    found = read_answer(shop, status, answer)
    assert why in found.unknown
    assert found.drift.gap is None


def test_no_prometheus_and_no_controller_are_unknown(shop):
    settings = LoopSettings(prometheus=f"http://someone:secret@127.0.0.1:{free_port()}")
    assert read_drift(shop.registry, "v2", settings).unknown == "Prometheus cannot be reached (ConnectError)"
    assert "measured nothing" in read_drift(shop.registry, "v2", LoopSettings()).unknown


def test_the_newest_controller_is_believed(shop):
    found = read_answer(shop, 200, series(age=200, gap="0.5") + series(instance="b"))
    assert (found.unknown, found.drift.gap.lower) == (None, 0.0001)


def test_the_schedule_the_cooldown_and_missed_runs(shop):
    def wanted(read, days):
        shop.clock.now = february + days * DAY
        plan = plan_if_due(shop.log, shop.log.latest(), read, shop.settings)
        return bool(plan and plan.does_something)

    def record(number, outcome):
        finished = None if outcome == "running" else shop.clock.now
        save_run(
            shop.registry, Run(number, shop.clock.now, "", refresh=True, outcome=outcome, finished=finished)
        )

    february = datetime(2027, 2, 1, tzinfo=UTC).timestamp()
    assert not wanted(HEALTHY, -1)
    assert wanted(STALE, -1)
    assert wanted(HEALTHY, 10), "a missed run is made up"
    record(1, "running")
    assert wanted(HEALTHY, 10), "a killed run is repeated"
    record(2, "failed")
    assert not wanted(HEALTHY, 10.01)
    assert wanted(HEALTHY, 25)
    record(3, "done")
    assert not wanted(STALE, 27), "the cooldown holds drift back"
    assert wanted(HEALTHY, 28), "but not the first of March"


def test_the_schedule_lets_the_jobs_own_ramp_finish_until_its_deadline(open_shop):
    def due_after(days):
        shop.clock.now = started + days * DAY
        return plan_if_due(shop.log, shop.log.latest(), HEALTHY, shop.settings) is not None

    shop = open_shop(schedule="0 0 * * *", deadline="14d")
    started = shop.clock.now
    shop.change(transitions.start, shop.add(TRUTH), "job", "A refresh.", shop.settings.loop, started)
    assert (due_after(13), due_after(15)) == (False, True)
    shop.change(transitions.promote, "v3", "controller", "It is as good.")
    assert due_after(3)


def test_a_ramp_that_drift_began_does_not_delay_the_schedule(open_shop):
    shop = open_shop(schedule="0 0 * * *", deadline="14d")
    now = shop.clock.now
    shop.change(transitions.start, shop.add(TRUTH), "job", "Stale.", shop.settings.loop, now)
    save_run(
        shop.registry, Run(1, now, "", refresh=True, early=True, outcome="done", finished=now, version="v3")
    )
    shop.clock.now += DAY
    assert plan_if_due(shop.log, shop.log.latest(), HEALTHY, shop.settings).retrain


def test_a_gap_does_not_wait_for_the_cooldown_unless_it_has_been_worked_on(shop):
    for gap_of, wanted in ((None, True), ("v2", False)):
        now = shop.clock.now
        save_run(shop.registry, Run(1, now, "", refresh=True, gap_of=gap_of, outcome="done", finished=now))
        assert bool(plan_if_due(shop.log, shop.log.latest(), GAP, shop.settings)) == wanted


def test_two_runs_never_overlap(shop):
    with Lease(shop.registry, JOB).held(), pytest.raises(Busy, match=f"process {os.getpid()}"):
        reprune(shop.registry, shop.settings)
    assert not Lease(shop.registry, JOB).is_taken()


def test_a_dead_or_silent_holder_loses_its_lease(shop):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    first = Lease(shop.registry, JOB)
    with first.held():
        (key,) = shop.registry.store.sizes(f"{shop.registry.prefix}/loop/leases")
        mine = msgspec.json.decode(shop.registry.store.get(key), type=Holder)
        elsewhere = msgspec.structs.replace(mine, host="elsewhere", pid=dead.pid)
        assert elsewhere.is_alive
        assert not msgspec.structs.replace(elsewhere, renewed=mine.renewed - LAPSES_AFTER - 1).is_alive
        shop.registry.store.put(key, msgspec.json.encode(msgspec.structs.replace(mine, pid=dead.pid)))
        with Lease(shop.registry, JOB).held(), pytest.raises(Busy, match="taken over"):
            first.check()


def test_a_controller_goes_on_at_once_after_the_store_was_away(shop, monkeypatch):
    def away(*_):
        raise StoreError("The store is away.")

    supervisor = Supervisor(shop.registry, shop.settings)
    supervisor.tick()
    with monkeypatch.context() as patch:
        for method in ("get", "put", "sizes"):
            patch.setattr(shop.registry.store, method, away)
        supervisor.tick()
    shop.clock.now += 5
    supervisor.tick()
    supervisor.close()
    assert (supervisor.errors, load_snapshot(shop.registry).time) == (1, shop.clock.now)
