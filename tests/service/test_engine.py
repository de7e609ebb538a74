import hashlib
import json

import numpy as np
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

from secateur_core.errors import InputError, StoreError
from secateur_core.features.schema import Column, Field, Schema
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog, split
from secateur_core.journal.export import export_journal
from secateur_core.settings.serving import ServeSettings
from secateur_service.cpus import usable_cpus
from secateur_service.engine import Engine, answer
from secateur_service.limits import Refusal
from tests.support.journal import stored_requests
from tests.support.models import SHOP, register_ranker

ROW = {"user": "u1", "item": 42, "price": 9.5}


def body(**fields):
    return json.dumps(fields).encode()


def roll_out(registry, **percents):
    return RolloutLog(registry).change(lambda current: split(current, percents, "test"))


def started(registry, **settings):
    engine = Engine(registry.store, ServeSettings(**settings), clock=registry.clock)
    engine.refresh()
    return engine


def total(engine, name, **labels):
    families = text_string_to_metric_families(engine.metrics.exposition().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def journaled(engine, registry):
    engine.seal()
    return stored_requests(registry).filter(pl.col("probability") > 0)


@pytest.fixture
def engine(registry):
    register_ranker(registry, seed=1)
    register_ranker(registry, seed=2)
    roll_out(registry, v1=70, v2=30)
    return started(registry, max_rows=5)


def test_a_unit_gets_the_arm_of_its_documented_bucket(engine, registry):
    rollout = RolloutLog(registry).latest()
    expected = {
        version: Scorer.from_registry(registry, version).score_rows([ROW]) for version in ("v1", "v2")
    }
    for unit in range(200):
        bucket = int(hashlib.sha256(f"{rollout.salt}:{unit}".encode()).hexdigest()[:8], 16) % 10_000
        for spelling in (unit, str(unit), float(unit)):
            answered = engine.predict(body(unit=spelling, rows=[ROW]))
            assert answered.version == ("v1" if bucket < 7000 else "v2")
            assert answered.scores == expected[answered.version].tolist()


def test_without_a_unit_each_request_is_drawn_and_a_repeat_keeps_its_arm(engine):
    assert {engine.predict(body(rows=[ROW])).version for _ in range(100)} == {"v1", "v2"}
    assert len({engine.predict(body(rows=[ROW], request_id="r")).version for _ in range(30)}) == 1


def test_rank_orders_what_predict_scores(engine):
    items = {"item": [42, 7, 3, 7], "price": [9.5, 3, None, 3]}
    rows = [{"user": "u1", "item": item, "price": price} for item, price in zip(*items.values(), strict=True)]
    ranked = engine.rank(body(unit="u", context={"user": "u1"}, items=items))
    assert ranked.scores == engine.predict(body(unit="u", rows=rows)).scores
    assert ranked.order == sorted(range(4), key=lambda index: -ranked.scores[index])
    assert engine.rank(body(unit="u", context={"user": "u1"}, items=items, top_k=2)).order == ranked.order[:2]


def test_requests_that_run_together_get_what_they_would_get_alone(engine):
    bodies = []
    for unit in range(30):
        size, user = unit % 4 + 1, f"u{unit}"
        items = {"item": [*range(unit, unit + size)], "price": [unit] * size}
        shared = {"user": user} | ({"price": items.pop("price")[0]} if unit % 3 else {})
        bodies.append((engine.admit_rank, engine.rank, body(unit=unit, context=shared, items=items)))
        bodies.append((engine.admit_predict, engine.predict, body(unit=unit, rows=[ROW | shared] * size)))
    jobs = [admit(sent) for admit, _, sent in bodies]
    engine.run(jobs)
    assert total(engine, "secateur_request_seconds_count") == total(engine, "secateur_requests_total") == 60
    assert len({job.request_id for job in jobs}) == 60
    for job, (_, alone, sent) in zip(jobs, bodies, strict=True):
        assert answer(job).scores == pytest.approx(alone(sent).scores, abs=1e-6)


@pytest.mark.parametrize(
    ("route", "sent", "status", "message"),
    [
        ("predict", b'{"rows": [', 400, "not JSON"),
        ("predict", b'{"rows": [{"user": "\xff"}]}', 400, "not JSON"),
        ("predict", b'{"rows": [{"user": ' + b"[" * 100_000, 422, "nested"),
        ("predict", body(rows=[]), 422, "no rows"),
        ("predict", body(rows=[ROW] * 6), 413, "limit is 5"),
        ("predict", body(rows=[ROW, {"user": 1}]), 422, "Row 1 lacks the column 'item', 'price'"),
        ("predict", body(rows=[ROW | {"price": "cheap"}]), 422, "'price' needs a number"),
        ("predict", body(rows=[ROW | {"user": {"a": 1}}]), 422, "'user' needs an id"),
        ("predict", body(rows=[ROW | {"user": "x" * 20_000}]), 422, "'user' is longer"),
        ("predict", body(rows=[ROW], units="u"), 422, "unknown field `units`"),
        ("predict", body(rows=[{}], model="other"), 404, "No model 'other'"),
        ("predict", body(rows=[ROW], model="other"), 404, "No model 'other'"),
        ("rank", body(items={"item": [1], "price": [1]}), 422, "Neither .* 'user'"),
        ("rank", body(context=ROW, items={"item": [1]}), 422, "Both .* 'item'"),
        ("rank", body(context={"user": 1}, items={"item": [1], "price": []}), 422, "differ in length"),
        ("rank", body(context={"user": 1}, items={"item": [], "price": []}), 422, "no rows"),
        ("feedback", body(request_id="r", shown=[-1]), 422, "shown"),
        ("feedback", body(shown=[1]), 422, "request_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(engine, route, sent, status, message):
    with pytest.raises((InputError, Refusal), match=message) as refusal:
        getattr(engine, route)(sent)
    assert getattr(refusal.value, "status", 422) == status


def test_the_incumbent_answers_only_the_request_that_a_candidate_fails_on(registry):
    table = np.zeros(SHOP.offsets[-1])
    table[SHOP.offsets[1] + 1 + 99] = np.nan
    register_ranker(registry)
    register_ranker(registry, table=table)
    roll_out(registry, v1=50, v2=50)
    engine = started(registry)
    unit = next(unit for unit in map(str, range(99)) if engine.deployment(None).assign(unit) == "v2")
    jobs = [engine.admit_predict(body(unit=unit, rows=[ROW | {"item": item}])) for item in (1, 99, 2)]
    engine.run(jobs)
    assert [answer(job).version for job in jobs] == ["v2", "v1", "v2"]
    assert total(engine, "secateur_fallbacks_total", version="v2") == 1
    assert total(engine, "secateur_requests_total") == 3
    assert journaled(engine, registry).select("assigned", "version", pl.col("error").is_null()).rows() == [
        ("v2", "v2", True),
        ("v2", "v1", False),
        ("v2", "v2", True),
    ]
    roll_out(registry, v2=100)
    engine.refresh()
    with pytest.raises(Refusal, match="not finite"):
        engine.predict(body(rows=[ROW | {"item": 99}]))


def damage_model(path):
    (path / "model.onnx").write_bytes(b"not a model")


def damage_answers(path):
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["known_answers"]["outputs"][0] += 0.01
    (path / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("damage", [damage_model, damage_answers])
@pytest.mark.parametrize("percents", [{"v3": 100}, {"v1": 50, "v3": 50}])
def test_a_version_that_fails_its_checks_never_answers(engine, registry, damage, percents):
    register_ranker(registry, seed=3)
    damage(registry.store.path(registry.key("v3", "model.onnx")).parent)
    roll_out(registry, **percents)
    engine.refresh()
    for each in (engine, started(registry)):
        assert {each.predict(body(rows=[ROW])).version for _ in range(40)} <= {"v1", "v2"}
        assert total(each, "secateur_reload_failing") == total(each, "secateur_reload_failures_total") == 1
    roll_out(registry, v2=100)
    engine.refresh()
    assert engine.predict(body(rows=[ROW])).version == "v2"
    assert total(engine, "secateur_reload_failing") == 0


def test_a_store_outage_stops_neither_answers_nor_feedback(engine, registry, monkeypatch):
    def fail(*arguments):
        raise StoreError("away")

    with monkeypatch.context() as patch:
        patch.setattr(registry.store, "_doing", fail)
        for chore in (engine.refresh, engine.seal):
            engine.feedback(body(request_id=engine.predict(body(rows=[ROW])).request_id, clicked=[0]))
            with pytest.raises(StoreError):
                chore()
    assert len(journaled(engine, registry)) == 2


def test_without_room_predictions_go_on_and_feedback_is_refused(engine, registry):
    engine = started(registry, journal_max_size=1000, workers=1)
    answers = [engine.predict(body(rows=[ROW])) for _ in range(20)]
    with pytest.raises(Refusal, match="no room") as refusal:
        engine.feedback(body(request_id=answers[-1].request_id, shown=[0]))
    assert refusal.value.status == 503
    assert total(engine, "secateur_journal_failing") == 1
    engine.seal()
    assert 0 < total(engine, "secateur_journal_dropped_total") == 20 - len(stored_requests(registry))
    engine.feedback(body(request_id="r", shown=[0]))
    engine.seal()
    assert total(engine, "secateur_journal_failing") == 0


def test_sampling_keeps_whole_units_and_other_ones_the_next_day(engine, registry):
    engine = started(registry, journal_sample="25%")
    for _ in range(2):
        for unit in [*range(400)] * 2:
            engine.predict(body(unit=unit, rows=[ROW]))
        registry.clock.now += 86_400
    kept = journaled(engine, registry)
    assert set(kept["probability"]) == {0.25} and set(kept["version"]) == {"v1", "v2"}
    assert set(kept.group_by("time", "unit").len()["len"]) == {2}
    first, second = (set(day["unit"]) for day in kept.partition_by("time"))
    assert 70 < len(first) < 130 and len(first & second) < 50


def test_arms_with_different_columns_need_the_columns_of_both(registry, tmp_path):
    odd = Schema(
        (Column('say "<b>"', "id"), Column("item", "quantity")),
        (Field('say "<b>"', "id", ("hi",)), Field("item", "bucket", edges=(10.0,))),
    )
    register_ranker(registry)
    register_ranker(registry, odd)
    roll_out(registry, v1=50, v2=50)
    engine, row = started(registry), ROW | {'say "<b>"': "hi"}
    for unit in range(20):
        with pytest.raises(InputError, match="say"):
            engine.predict(body(unit=unit, rows=[ROW]))
        ranked = engine.rank(body(unit=unit, context=ROW, items={'say "<b>"': ["hi"]}))
        assert ranked.scores == Scorer.from_registry(registry, ranked.version).score_rows([row]).tolist()
        assert engine.predict(body(unit=unit, rows=[row])).scores == ranked.scores
    engine.predict(body(rows=[row | {'say "<b>"': "new", "user": "new"}]))
    engine.flush_tallies()
    assert total(engine, "secateur_unseen_values_total") == 1
    export_journal(registry, tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet")['say "<b>"'].to_list() == ["hi"] * 40 + ["new"]


def test_feedback_finds_the_model_that_answered(engine, registry, tmp_path):
    other = Registry(registry.store, "other", registry.clock)
    register_ranker(other)
    roll_out(other, v1=100)
    engine.refresh()
    engine.feedback(body(request_id=engine.predict(body(model="other", rows=[ROW])).request_id, clicked=[0]))
    export_journal(other, tmp_path / "other.parquet")
    assert pl.read_parquet(tmp_path / "other.parquet")["clicked"].to_list() == [True]


def test_the_export_joins_feedback_in_parts_and_counts_a_repeat_once(engine, registry, tmp_path):
    sent = body(
        request_id="r", unit="u", context={"user": "007"}, items={"item": [1, 2, 3], "price": [1, 2, None]}
    )
    engine.feedback(body(request_id="r", clicked=[2]))
    ranked = engine.rank(sent)
    engine.seal()
    registry.clock.now += 1
    engine.rank(sent)
    engine.feedback(body(request_id="r", shown=[0, 2, 4]))
    export_journal(registry, tmp_path / "out.parquet")
    table = pl.read_parquet(tmp_path / "out.parquet")
    assert table["score"].to_list() == ranked.scores
    assert table.select("row", "shown", "clicked", "user", "item", "price").rows() == [
        (0, True, False, "007", "1", 1),
        (1, False, False, "007", "2", 2),
        (2, True, True, "007", "3", None),
    ]


def test_a_cgroup_quota_limits_the_cpus(tmp_path):
    cores = usable_cpus(tmp_path)
    for text, expected in [("max 100000", cores), ("50000 100000", 1), ("90000000 100000", cores)]:
        (tmp_path / "cpu.max").write_text(text)
        assert usable_cpus(tmp_path) == expected
