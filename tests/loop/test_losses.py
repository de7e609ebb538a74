"""Each way in which labels could go missing, or be wrong, by itself."""

from collections import Counter, defaultdict
from contextlib import ExitStack, closing

import polars as pl
import pytest

from secateur.labelling.labelled import list_labelled
from secateur.monitoring.metrics import exposition
from secateur.monitoring.overview import alarms, look
from secateur.status.text import as_text
from secateur_core.home.rollout import RolloutLog
from secateur_core.journal import segments
from secateur_core.journal.export import export_journal
from tests.loop.fleet import SHOWN, START, STEP, WINDOW, Fleet, Replica
from tests.loop.shop import secateur
from tests.support.journal import stored_requests

DAY = 86_400


@pytest.fixture
def open_fleet(tmp_path):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Fleet(tmp_path, **options)))


def reported(fleet):
    """What `status` and the controller's metrics say."""
    view = look(RolloutLog(fleet.registry), fleet.settings.loop)
    return as_text(view, alarms(view, fleet.settings.loop)) + exposition([view], {}).decode()


def test_a_cap_that_holds_less_than_a_window_samples_whole_units(open_fleet):
    cap = 400_000
    fleet = open_fleet(offsets=[0], serve={"journal_max_size": cap})
    for _ in range(25):
        fleet.step(300, visit=lambda: fleet.visit(unit=f"p{fleet.random.integers(400)}"))
        assert sum(segments.list_segments(fleet.registry).values()) <= cap
    assert "The journal keeps the requests of" in reported(fleet)
    assert (
        'secateur_journal_limited{model="default"} 1'
        in fleet.replicas[0].engine.metrics.exposition().decode()
    )
    recent = stored_requests(fleet.registry).filter(pl.col("time") > fleet.now - WINDOW)
    shares = recent.group_by("unit").agg(kept=(pl.col("probability") > 0).mean())["kept"]
    assert shares.is_in([0.0, 1.0]).mean() > 0.9
    totals, books = fleet.finish().totals["v1"], fleet.check()
    assert books.labelled + books.sampled_out == 25 * 300 * len(SHOWN)
    assert 0.05 < books.labelled / books.acknowledged < 0.6
    assert totals.impressions == pytest.approx(books.acknowledged, rel=0.25)


def test_what_expired_while_the_controller_was_off_is_reported(open_fleet):
    fleet = open_fleet(serve={"journal_days": 2 * WINDOW / DAY})
    fleet.run(10, 5)
    fleet.controller = None
    fleet.run(40, 5, control=False)
    fleet.run(3, 5)
    text = reported(fleet)
    assert "ALARM: The journal's records from 2027-01-15 08:0" in text
    assert 'secateur_journal_gaps{model="default",reason="deleted"} 1' in text
    fleet.run(12, 5)
    fleet.run(12)
    books = fleet.check()
    assert books.labelled + books.lost["deleted"] == books.acknowledged
    assert min(books.labelled, books.lost["deleted"]) > 200


def test_a_click_in_a_damaged_segment_does_not_become_a_non_click(open_fleet):
    fleet = open_fleet()
    first, second = fleet.replicas
    serial, request_id, _ = fleet.ask(first)
    fleet.tell(serial, request_id, SHOWN, replica=first)
    fleet.tell(serial, request_id, clicked=[1], replica=second)
    fleet.step(control=False)
    [key] = [each.key for each in segments.list_segments(fleet.registry) if not each.shown]
    fleet.registry.store.put(key, fleet.registry.store.get(key)[:20])
    fleet.finish()
    assert (fleet.check().lost["damaged"], "are damaged" in reported(fleet)) == (3, True)


def test_nothing_is_lost_when_the_controller_is_back_from_an_outage_first(open_fleet):
    fleet = open_fleet()
    fleet.run(3, 4)
    stores = [fleet.registry.store, *(replica.store for replica in fleet.replicas)]
    for store in stores:
        store.is_away = True
    fleet.run(20, 4)
    for store in stores:
        store.is_away = False
        for _ in range(15):
            fleet.step()
            if fleet.controller:
                fleet.check_labels()
    fleet.finish()
    assert fleet.check().labelled == 23 * 4 * len(SHOWN)
    assert "ALARM" not in reported(fleet)


def test_late_records_reach_the_figures_and_the_refresh(open_fleet):
    fleet = open_fleet(period=WINDOW, refresh=WINDOW)
    fleet.run(3, 10)
    fleet.replicas[0].store.is_away = True
    fleet.run(25, 10)
    assert "are with a replica that has gone silent" in reported(fleet)
    before = fleet.controller.catalogue.learners.get("v1").learner.new_rows
    fleet.replicas[0].store.is_away = False
    fleet.run(12)
    books, periods = fleet.check(), fleet.controller.periods.summaries.values()
    assert 0 < before < books.labelled == 28 * 10 * len(SHOWN)
    assert fleet.controller.catalogue.learners.get("v1").learner.new_rows == books.labelled
    assert (
        sum(each.tally("v1").rows for each in periods)
        == books.labelled
        == fleet.snapshot.totals["v1"].impressions
    )


def test_records_that_come_when_the_rest_is_gone_have_their_time_excluded(open_fleet):
    fleet = open_fleet()
    fleet.run(3, 4)
    fleet.replicas[0].store.is_away = True
    fleet.run(30, 4)
    for segment in list(segments.list_segments(fleet.registry))[:12]:
        fleet.registry.store.delete(segment.key)
    fleet.replicas[0].store.is_away = False
    fleet.finish()
    books = fleet.check()
    assert min(books.excluded, books.lost["overdue"]) > 0


@pytest.mark.parametrize("whose", ["the controller's, with no service", "everyone's"])
def test_labelling_recovers_from_a_clock_that_was_a_day_ahead(open_fleet, whose):
    fleet = open_fleet(offsets=[0], period=WINDOW)
    fleet.run(10, 4)
    if whose == "everyone's":
        fleet.replicas[0].offset = DAY
        fleet.replicas[0].upkeep()
    else:
        fleet.replicas[0].engine.close()
    fleet.offset = DAY
    fleet.control()
    fleet.offset = fleet.replicas[0].offset = 0
    if whose != "everyone's":
        fleet.replicas[0].start()
    snapshot = fleet.run(12, 4)
    assert fleet.now - 1.3 * WINDOW < snapshot.labelled_until <= fleet.now - WINDOW
    assert snapshot.quality("v1").impressions == snapshot.books.labelled > 0
    fleet.finish()
    assert fleet.check().labelled == 22 * 4 * len(SHOWN)


@pytest.mark.parametrize("offset", [-90, 90, -290])
def test_minutes_of_skew_are_harmless(open_fleet, offset):
    fleet = open_fleet(offsets=[0, offset])
    fleet.run(15, 6)
    assert "ALARM" not in reported(fleet)
    fleet.finish()
    assert fleet.check().labelled == 15 * 6 * len(SHOWN)


def test_more_skew_raises_an_alarm_and_makes_no_wrong_label(open_fleet):
    fleet = open_fleet(offsets=[0, -1_500])
    fleet.run(2)
    fleet.run(15, 6)
    assert "clocks differ by at least 1,400 s" in reported(fleet)
    fleet.finish()
    assert fleet.check().lost["clock"] > 0


@pytest.mark.parametrize("steps_between", [0, 3, 12])
@pytest.mark.parametrize("sample", [1, 0.5])
def test_nobody_gets_the_click_under_an_id_that_two_users_sent(open_fleet, tmp_path, steps_between, sample):
    fleet = open_fleet(serve={"journal_sample": sample})
    for turn in ("first", "second"):
        for number in range(20):
            serial, request_id, _ = fleet.ask(request_id=f"page-{number}", unit=f"{turn}-{number}")
            fleet.tell(serial, request_id, SHOWN, [0] * (turn == "second"))
        fleet.run(steps_between)
        fleet.controller = None
    fleet.run(9)
    assert 'secateur_reused_id_share{model="default"} 0.0\n' not in reported(fleet)
    fleet.finish()
    assert fleet.check().lost["reused_id"] == (120 if steps_between < 12 else 60)
    export_journal(fleet.registry, tmp_path / "out.parquet")
    assert set(pl.read_parquet(tmp_path / "out.parquet")["clicked"]) == {None}


def test_ids_counted_for_each_session_raise_an_alarm(open_fleet):
    fleet, pages = open_fleet(), defaultdict(int)

    def visit():
        pages[unit := f"p{fleet.random.integers(30)}"] += 1
        fleet.visit(str(pages[unit]), unit)

    fleet.run(12, 30, visit=visit)
    assert "share their `request_id` with a different request" in reported(fleet)
    fleet.finish()
    assert fleet.check().lost["reused_id"] > 1_000


def test_the_controller_reads_each_byte_of_the_journal_once(open_fleet, monkeypatch):
    fleet, read = open_fleet(), Counter()
    get_part = fleet.registry.store.get_part

    def counting(key, *span):
        read[key] += len(data := get_part(key, *span))
        return data

    monkeypatch.setattr(fleet.registry.store, "get_part", counting)
    fleet.run(10, 6)
    fleet.finish()
    sizes = {segment.key: size for segment, size in segments.list_segments(fleet.registry).items()}
    assert read.keys() == sizes.keys() and all(read[key] <= size for key, size in sizes.items())


def test_the_books_follow_an_impression_from_waiting_to_excluded(open_fleet):
    fleet = open_fleet()
    assert fleet.run(4, 5).books.states["waiting"] == fleet.acknowledged == 60
    fleet.finish()
    assert list_labelled(fleet.registry)
    secateur("exclude", "--from", START + STEP, "--to", START + 2 * STEP, home=fleet.home)
    fleet.step()
    assert "Feedback has reported 60 impressions: 45 labelled, 15 excluded." in (text := reported(fleet))
    assert 'secateur_acknowledged_impressions{model="default",state="excluded"} 15' in text


def test_a_new_replica_needs_no_introduction(open_fleet):
    fleet = open_fleet(offsets=[0])
    fleet.run(10, 3)
    fleet.replicas.append(Replica(fleet, -200))
    fleet.run(3, 6)
    fleet.finish()
    assert fleet.check().labelled == fleet.acknowledged
