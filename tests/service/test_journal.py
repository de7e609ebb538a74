import json
import os
import shutil
import time
from collections import Counter

import msgspec
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secateur_core.clock import SteadyClock
from secateur_core.errors import InputError, StoreError
from secateur_core.features.schema import Column
from secateur_core.features.values import read_id, read_list, read_quantity
from secateur_core.journal import segments, spool, trimming
from secateur_core.journal.blocks import Feedback, block, encode, feedback_batch, intact_blocks
from secateur_core.journal.format_1 import read_format_1
from secateur_core.journal.reader import every_row, feedback_of, listed_rows, requests_of, scored_rows
from secateur_core.journal.sealed import join_batches, read_open
from secateur_core.journal.watermarks import Watermarks
from tests.support.journal import batch, kill, rows_in, started_writer, stored_indexes, stored_requests
from tests.support.models import SHOP

HOUR = 3_600


def sealed_ids(registry):
    return stored_requests(registry)["request_id"].to_list()


def test_rows_come_back_conformed_with_their_scores():
    whole = {"user": ["007", None], "item": [42.0, 2**70], "price": ["3", "?"]}
    ranked = {"price": [1, None, 2.5], "user": [5], "other": [{"a": [1]}], "item": [1, "2.0", True]}
    batches = [batch("a", whole, (0.25, 0.5)), batch("b", ranked, (0, 0.75, 1))]
    known, features = rows_in(batches, SHOP.columns)
    assert known["score"].to_list() == [0.25, 0.5, 0, 0.75, 1]
    assert features.rows() == [
        ("007", "42", 3.0),
        ("", str(2**70), None),
        ("5", "1", 1.0),
        ("5", "2", None),
        ("5", "true", 2.5),
    ]
    known, features = rows_in(batches, SHOP.columns, pl.DataFrame({"request": [1, 1], "row": [1, 2]}))
    assert known.select("request_id", "score").rows() == [("b", 0.75), ("b", 1)]
    assert features["item"].to_list() == ["2", "true"]


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**66), 2**66),
    st.sampled_from(
        [
            sign * 2**power + step
            for sign in (1, -1)
            for power in (5, 7, 8, 15, 16, 31, 32, 63)
            for step in (-1, 0)
        ]
    ),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text("a|1.0\0é", max_size=40),
    st.sampled_from(["x" * 300, "y" * 70_000]),
)


@given(
    st.lists(st.lists(SCALARS | st.lists(SCALARS, max_size=20), min_size=1, max_size=20), max_size=4),
    st.randoms(),
)
def test_any_value_of_any_row_reads_as_the_service_reads_it(requests, random):
    columns = [Column("a", "id"), Column("b", "quantity"), Column("c", "list")]
    readers = read_id, read_quantity, lambda column, value: "|".join(read_list(column, value))

    def expected(column, read, value):
        try:
            return read(column, value)
        except InputError:
            return None if column.kind == "quantity" else ""

    batches = [batch("r", dict.fromkeys("xcab", values), [0] * len(values)) for values in requests]
    picks = [
        (index, row)
        for index, values in enumerate(requests)
        for row in range(len(values))
        if random.random() < 0.6
    ]
    _, features = rows_in(batches, columns, pl.DataFrame(picks, {"request": int, "row": int}, orient="row"))
    assert features.rows() == [
        tuple(map(expected, columns, readers, [requests[index][row]] * 3)) for index, row in picks
    ]


def test_feedback_comes_back_with_its_rows():
    sent = [Feedback("a", [2, 9], [2**31 - 1]), Feedback("b\0", [], []), Feedback("c", [], [0])]
    feedback = feedback_of({7: join_batches([feedback_batch(sent)]).head})
    assert feedback.select("segment", "request_id", "shown").rows() == [
        (7, "a", 2),
        (7, "b\0", 0),
        (7, "c", 0),
    ]
    assert [each.tolist() for each in listed_rows(feedback)] == [[0, 0, 0, 2], [4, 18, 2**32 - 1, 1]]


def test_an_empty_segment_gives_typed_empty_frames():
    known, features = rows_in([], SHOP.columns)
    assert (len(known), len(feedback_of({}))) == (0, 0)
    assert features.schema == {"user": pl.String, "item": pl.String, "price": pl.Float64}


def test_format_1_keeps_every_key_and_passes_over_a_body_that_cannot_be_parsed():
    bodies = [
        json.dumps({"rows": [{"user": "a", "item": 1, "price": 2, "note": "n"}, {"user": "b", "item": 2}]}),
        json.dumps({"context": {"user": "c"}, "items": {"item": [3, 4], "price": [1, 5], "note": ["short"]}}),
        '{"rows": [{"x": ' + "[" * 5_000,
    ]
    requests = [
        ("r", None, "v1", "v1", 1, 1.0, 0.0, None, "rows", body.encode(), bytes(8)) for body in bodies
    ]
    (index, values), damaged = read_format_1(block(encode([5.0, requests, [], 4.0]), 1) + b"torn")
    found = requests_of({0: index})
    _, features = scored_rows(
        found, every_row(found), [*SHOP.columns, Column("note", "id")], lambda _: values
    )
    assert features.rows()[:5] == [
        ("a", "1", 2, "n"),
        ("b", "2", None, ""),
        ("c", "3", 1, ""),
        ("c", "4", 5, ""),
        ("", "", None, ""),
    ]
    assert (index.outages, damaged) == ([(4, 5)], 4)


BLOCKS = [
    block(encode(msgspec.structs.replace(batch(str(number)), time=float(number)))) for number in range(5)
]


@given(st.integers(0, sum(map(len, BLOCKS))))
def test_a_torn_tail_loses_only_itself(length):
    whole, torn = divmod(length, len(BLOCKS[0]))
    found, damaged = read_open(b"".join(BLOCKS)[:length])
    assert ([each.time for each in found], damaged) == (list(range(whole)), torn)


@given(st.integers(0, sum(map(len, BLOCKS)) - 1), st.integers(1, 255), st.binary(max_size=40))
def test_damage_to_an_open_segment_loses_only_its_own_block(position, flip, noise):
    data = bytearray(b"".join(BLOCKS))
    data[position] ^= flip
    found, _ = read_open(noise + b"\xffSJ" + noise + bytes(data))
    assert [each.time for each in found] == [n for n in range(5) if n != position // len(BLOCKS[0])]


def test_a_newer_format_is_refused():
    with pytest.raises(StoreError, match="Upgrade"):
        intact_blocks(block(b"later", 3))


def test_a_watermark_counts_what_was_handed_in(registry):
    writer = started_writer(registry)
    for shown in ([0, 1], [2]):
        registry.clock.now += 10
        writer.append(feedback_batch([Feedback("a", shown, [0])]))
        writer.seal()
    [mark] = Watermarks(registry).read().values()
    assert (mark.since, mark.until, mark.segments, mark.shown, mark.closed) == (1000, 1020, 2, 3, False)
    assert [(each.number, each.shown_before, each.shown) for each in segments.list_segments(registry)] == [
        (0, 0, 2),
        (1, 2, 1),
    ]
    writer.close()
    assert all(mark.closed for mark in Watermarks(registry).read().values())


def test_only_a_dead_writers_segments_are_recovered(registry):
    dead, alive = started_writer(registry), started_writer(registry)
    dead.append(batch("dead"))
    alive.append(batch("alive"))
    assert spool.recover(registry) == 0
    kill(dead)
    assert spool.recover(registry) == 1
    assert sealed_ids(registry) == ["dead"]
    assert sorted(mark.closed for mark in Watermarks(registry).read().values()) == [False, True]


@pytest.mark.parametrize("machine", ["the same", "another"])
def test_a_lock_that_seems_free_is_not_taken_for_a_death(registry, monkeypatch, machine):
    """As over NFS, where each machine has locks of its own on a folder."""
    writer = started_writer(registry)
    writer.append(batch("a"))
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    if machine == "another":
        monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert spool.recover(registry) == 0
    [folder] = spool.spools_folder(registry).iterdir()
    long_ago = (time.time() - 2 * spool.DEAD_AFTER_SECONDS,) * 2
    os.utime(folder, long_ago)
    writer.sync()
    assert spool.recover(registry) == 0
    os.utime(folder, long_ago)
    assert (spool.recover(registry), sealed_ids(registry)) == (1, ["a"])


def test_nothing_is_lost_with_the_local_folder(registry):
    writer = started_writer(registry)
    for name in "abc":
        shutil.rmtree(registry.store.scratch)
        assert writer.append(batch(name))
        if name != "a":
            shutil.rmtree(registry.store.scratch, ignore_errors=True)
            writer.seal()
    assert sealed_ids(registry) == ["a", "b", "c"]


def test_a_writer_without_room_refuses_everything_and_records_the_outage(registry):
    writer = started_writer(registry, max_backlog=200)
    assert writer.append(batch("kept"))
    assert not writer.append(batch("dropped"))
    assert not writer.append(feedback_batch([Feedback("dropped", [0], [])]))
    registry.clock.now = 1005.0
    writer.seal()
    assert writer.append(batch("later"))
    writer.close()
    assert sealed_ids(registry) == ["kept", "later"]
    assert stored_indexes(registry)[0].outages == [(1000, 1005)]


def trim(registry, size, age, added=()):
    return trimming.trim(registry, trimming.load_usage(registry), size / trimming.FULL, age, added)


def test_trimming_drops_the_expired_and_then_the_oldest(registry):
    writer = started_writer(registry)
    for name in "abcd":
        registry.clock.now += 0.6 * HOUR
        writer.append(batch(name))
        writer.seal()
    sizes = list(segments.list_segments(registry).values())
    assert trim(registry, 10_000, 1.5 * HOUR) == 0
    assert sealed_ids(registry) == ["b", "c", "d"]
    assert trim(registry, sum(sizes[2:]) + 1, 1.5 * HOUR) == sizes[1]
    assert sealed_ids(registry) == ["c", "d"]


def test_segments_of_format_1_are_trimmed_first(registry):
    for hour in range(10):
        registry.store.put(
            segments.segment_key(registry, f"{segments.stamp(hour * HOUR)}-old-{hour:08d}.seg"), bytes(1_000)
        )
    registry.clock.now = 10 * HOUR
    writer = started_writer(registry)
    writer.append(batch("new"))
    writer.close()
    assert trim(registry, 20_000, 8.5 * HOUR) == 0
    assert trim(registry, 5_500, 8.5 * HOUR) == 3_000
    assert [each.number for each in segments.list_segments(registry)] == [5, 6, 7, 8, 9, 0]


def test_a_round_of_trimming_lists_no_more_in_an_old_journal(registry, monkeypatch):
    listed, sizes = Counter(), registry.store.sizes

    def counting(prefix, after=None):
        listed[hours] += len(found := sizes(prefix, after))
        return found

    monkeypatch.setattr(registry.store, "sizes", counting)
    for hours in range(1, 49):
        for number in range(5):
            name = segments.sealed_name(hours * HOUR + number, "writer", 5 * hours + number, 0, 0, 0, 1)
            registry.store.put(segments.segment_key(registry, name), b"x")
        registry.clock.now = hours * HOUR + 1_000
        trim(registry, 10_000, 24 * HOUR)
    assert max(listed.values()) <= 15
    assert trimming.load_usage(registry).size == len(segments.list_segments(registry)) == 24 * 5


def test_a_jump_of_the_clock_is_followed_only_once_it_has_lasted(monkeypatch):
    elapsed, jump = 1.0, 0.0
    monkeypatch.setattr(
        "secateur_core.clock.time",
        type("Time", (), {"time": lambda: 1e9 + elapsed + jump, "monotonic": lambda: elapsed}),
    )
    clock, read = SteadyClock(), []
    for elapsed, jump in [(15, 86_400), (30, 0), (45, 500), (90, 500), (106, 500), (107, 501)]:  # noqa: B007
        read.append(clock() - 1e9)
    assert read == [15, 30, 45, 90, 606, 608]
