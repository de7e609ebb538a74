import json
import os

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secateur_core.errors import StoreError
from secateur_core.journal import blocks, segments
from secateur_core.journal.blocks import Block, Feedback, Request, pack, unpack
from secateur_core.journal.reader import read_bytes, read_segment, scored_rows
from secateur_core.journal.writer import JournalWriter
from tests.support.models import SHOP


def request(name, body=None, scores=(0.5,)):
    body = body or {"rows": [{"user": "u1", "item": 1, "price": 1}]}
    layout = "rows" if "rows" in body else "items"
    packed = np.array(scores, "<f4").tobytes()
    return Request(name, "u1", "v1", "v1", 1, 1.0, 0.001, None, layout, json.dumps(body).encode(), packed)


def started(registry, **options):
    writer = JournalWriter(registry, **options)
    writer.seal()
    return writer


def sealed_ids(registry, *period):
    found = (read_segment(registry, segment) for segment in segments.list_segments(registry, *period))
    return [name for records in found for name in records.requests["request_id"]]


def test_rows_come_back_conformed_with_their_scores():
    rows = [{"user": "007", "item": 42.0, "price": "3"}, {"user": None, "item": 2**70, "price": "?"}]
    ranked = {"context": {"user": 5}, "items": {"item": [1, "2.0", True], "price": [1, None, 2.5]}}
    sent = [request("a", {"rows": rows}, (0.25, 0.5)), request("b", ranked, (0, 0.75, 1)), request("a")]
    records = read_bytes(bytes(pack(Block(5.0, sent, [Feedback("b", [2, 9], [1]), Feedback("x", [0], [])]))))

    known, features = scored_rows(records.requests, SHOP.columns)
    assert known["score"].to_list() == [0.25, 0.5, 0, 0.75, 1]
    assert features.rows() == [
        ("007", "42", 3.0),
        ("", str(2**70), None),
        ("5", "1", 1.0),
        ("5", "2", None),
        ("5", "true", 2.5),
    ]
    known, features = scored_rows(records.requests, SHOP.columns, records.feedback.drop("time"))
    assert known.select("row", "clicked", "score").rows() == [(2, False, 1), (1, True, 0.75)]
    assert features["item"].to_list() == ["true", "2"]


def test_an_empty_segment_gives_typed_empty_frames():
    records = read_bytes(b"")
    known, features = scored_rows(records.requests, SHOP.columns)
    assert (len(known), len(records.feedback)) == (0, 0)
    assert features.schema == {"user": pl.String, "item": pl.String, "price": pl.Float64}


BLOCKS = [bytes(pack(Block(float(number), [request(str(number))], []))) for number in range(5)]


@given(st.integers(0, sum(map(len, BLOCKS))))
def test_a_torn_tail_loses_only_itself(length):
    whole, torn = divmod(length, len(BLOCKS[0]))
    found, damaged = unpack(b"".join(BLOCKS)[:length])
    assert ([block.time for block in found], damaged) == (list(range(whole)), torn)


@given(st.integers(0, sum(map(len, BLOCKS)) - 1), st.integers(1, 255), st.binary(max_size=40))
def test_damage_loses_only_its_own_block(position, flip, noise):
    data = bytearray(b"".join(BLOCKS))
    data[position] ^= flip
    records = read_bytes(noise + b"\xffSJ" + noise + bytes(data))
    assert records.requests["time"].to_list() == [n for n in range(5) if n != position // len(BLOCKS[0])]


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "FORMAT", 2)
        data = bytes(pack(Block(1.0, [], [])))
    with pytest.raises(StoreError, match="Upgrade"):
        unpack(data)


def test_the_slowest_writer_holds_the_watermark(registry):
    busy, idle = started(registry), started(registry)
    registry.clock.now = 1010.0
    busy.append([request("a")])
    registry.clock.now = 1020.0
    busy.seal()
    assert segments.completeness(registry).until == 1000
    idle.seal()
    registry.clock.now = 1030.0
    assert segments.completeness(registry).until == 1020
    assert len(segments.completeness(registry, patience=5).abandoned) == 2
    busy.close()
    idle.close()
    assert segments.completeness(registry) == segments.Completeness(1030, 0, ())
    assert sealed_ids(registry) == ["a"]


def test_a_cursor_of_watermarks_sees_each_record_once_whatever_the_clock_does(registry):
    random = np.random.default_rng(0)
    registry.clock.now = 1.8e9
    writers, cursor, seen = [started(registry), started(registry)], 0.0, []
    for number in range(150):
        registry.clock.now += random.choice([0, 2e-7, 1e-6, 1, -0.5])
        writers[random.integers(2)].append([request(str(number))])
        writers[random.integers(2)].seal()
        until = max(cursor, segments.completeness(registry).until)
        seen += sealed_ids(registry, cursor, until)
        cursor = until
    for writer in writers:
        writer.close()
    assert sorted(map(int, seen + sealed_ids(registry, cursor))) == list(range(150))


def test_only_a_dead_writers_segments_are_recovered(registry):
    dead, alive = started(registry), started(registry)
    dead.append([request("dead")])
    alive.append([request("alive")])
    assert segments.recover(registry) == 0
    os.close(dead._folder_lock)
    assert segments.recover(registry) == 1
    assert sealed_ids(registry) == ["dead"]
    assert segments.completeness(registry).writers == 1


def test_a_writer_without_room_refuses_everything_and_records_the_outage(registry):
    writer = started(registry, max_backlog=200)
    assert writer.append([request("kept")])
    assert not writer.append([request("dropped")])
    assert not writer.append(feedback=[Feedback("dropped", [0], [])])
    registry.clock.now = 1005.0
    writer.seal()
    assert writer.append([request("later")])
    writer.close()
    assert sealed_ids(registry) == ["kept", "later"]
    assert read_segment(registry, segments.list_segments(registry)[-1]).outages == ((1000, 1005),)


def test_trimming_drops_the_expired_and_then_the_oldest(registry):
    writer = started(registry)
    for name in "abcd":
        registry.clock.now += 10
        writer.append([request(name)])
        size = writer.seal()
    assert segments.trim(registry, 10 * size, max_age=25) == 0
    assert sealed_ids(registry) == ["b", "c", "d"]
    assert segments.trim(registry, 2 * size, max_age=25) == size
    assert sealed_ids(registry) == ["c", "d"]
