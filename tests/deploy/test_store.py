"""A folder and a bucket behave alike."""

import gzip
import io
import pickle
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import polars as pl
import pytest

from secateur_core.errors import InputError, StoreError
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog, split
from secateur_core.home.store import Store
from secateur_core.logs.log import read_log
from secateur_core.settings.data import DataSettings
from secateur_core.settings.serving import ServeSettings
from secateur_service.engine import Engine
from tests.data.logs import as_text, clean_rows
from tests.deploy.relay import relaying
from tests.support.models import register_ranker


@pytest.fixture(params=["folder", "bucket"])
def store(request, minio, tmp_path):
    return Store(tmp_path / "home" if request.param == "folder" else f"s3://home/{secrets.token_hex(4)}")


def test_an_empty_home_reads_as_empty_and_is_not_made(store):
    assert (store.get("a/b"), store.sizes("a"), store.folders("a")) == (None, {}, [])
    store.delete("a/b")
    with pytest.raises(StoreError, match="a/b is missing"):
        store.path("a/b")
    assert not store.scratch.exists()


def test_keys_are_written_listed_and_deleted(store, tmp_path):
    large = tmp_path / "large"
    large.write_bytes(secrets.token_bytes(6 << 20))
    store.put("a/2/large", large)
    store.put("a/1/x", b"old")
    store.put("a/1/x", b"x")
    store.put("ab/other", b"")
    assert list(store.sizes("a").items()) == [("a/1/x", 1), ("a/2/large", 6 << 20)]
    assert list(store.sizes("a", after="a/1/x")) == ["a/2/large"]
    assert store.folders("a") == ["1", "2"]
    assert store.path("a/2/large").read_bytes() == large.read_bytes()
    store.delete("a/2/large")
    assert store.folders("a") == ["1"]
    assert pickle.loads(pickle.dumps(store)).get("a/1/x") == b"x"


def test_a_file_is_moved_in(store):
    store.scratch.mkdir(parents=True)
    (store.scratch / "segment").write_bytes(b"records")
    store.move_in("journal/segment", store.scratch / "segment")
    assert store.get("journal/segment") == b"records"
    assert not (store.scratch / "segment").exists()


def test_a_key_written_anew_is_not_read_from_the_cache(store):
    for content in (b"one", b"two"):
        store.put("key", content)
        assert store.path("key").read_bytes() == content


def test_of_racing_writers_exactly_one_wins(store):
    with ThreadPoolExecutor(8) as pool:
        for key in (f"race/{number}" for number in range(15)):
            won = list(pool.map(store.create, [key] * 8, [b"%d" % writer for writer in range(8)]))
            assert sum(won) == 1
            assert store.get(key) == b"%d" % won.index(True)


def test_a_version_is_registered_and_scores(store):
    registry = Registry(store)
    manifest = register_ranker(registry)
    scores = Scorer.from_registry(registry, "v1").score_rows(manifest.known_answers.rows)
    assert scores.tolist() == list(manifest.known_answers.outputs)


def test_without_keys_no_client_is_made(minio, monkeypatch):
    monkeypatch.setattr("secateur_core.home.s3.S3Store", None)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY"):
        Store("s3://home/x")


def test_a_wrong_key_or_bucket_is_an_error_and_not_an_empty_home(minio, monkeypatch):
    with pytest.raises(StoreError, match="s3://absent"):
        Store("s3://absent").folders("models")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(StoreError, match="403") as refusal:
        Store("s3://home/x").get("key")
    assert "not-the-secret" not in str(refusal.value)


def test_another_scheme_is_not_taken_for_a_folder():
    with pytest.raises(InputError, match="gs://bucket"):
        Store("gs://bucket")


def test_part_of_a_key_is_read(store):
    store.put("key", b"0123456789")
    parts = [store.get_part("key", *span) for span in [(0, 3), (7,), (8, 20), (15,)]]
    assert (parts, store.get_part("absent", 0, 1)) == ([b"012", b"789", b"89", b""], None)


@pytest.fixture
def relayed(minio, monkeypatch):
    with relaying(minio) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay, Store(f"s3://home/{secrets.token_hex(4)}")


@pytest.mark.parametrize("fault", ["refuse", "lose the answer"])
def test_a_503_to_a_conditional_write_changes_no_outcome(relayed, fault):
    relay, store = relayed
    for data, wins in [(b"mine", True), (b"another's", False)]:
        relay.faults.append(fault)
        assert store.create("key", data) == wins
    relay.faults.append(fault)
    assert (register_ranker(Registry(store)).version, store.get("key"), relay.faults) == ("v1", b"mine", [])


def test_a_slow_upload_is_waited_for(relayed):
    relay, store = relayed
    relay.faults.append("slow")
    store.put("key", bytes(900_000))
    assert (relay.counts["PUT"], store.sizes("")) == (1, {"key": 900_000})


def test_an_idle_worker_reads_and_does_not_list_yet_follows_each_change(relayed):
    relay, store = relayed
    registry = Registry(store)
    log, engine = RolloutLog(registry), Engine(store, ServeSettings())
    log.adopt_first(register_ranker(registry).version)
    with closing(engine):
        engine.refresh()
        relay.counts.clear()
        for _ in range(20):
            engine.refresh()
        assert relay.counts == {"GET": 24}
        log.change(lambda current: split(current, {register_ranker(registry).version: 100}, "A test."))
        engine.refresh()
        assert engine.deployment(None).incumbent.version == "v2"

        for key in store.sizes(registry.prefix):
            store.delete(key)
        RolloutLog(registry).adopt_first((anew := register_ranker(registry, seed=5)).version)
        for _ in range(5):
            engine.refresh()
        assert engine.deployment(None).incumbent.manifest == anew


def test_a_log_is_read_from_a_bucket_as_a_folder_a_glob_or_a_file(relayed, tmp_path):
    (_, store), rows = relayed, clean_rows()
    store.put("clicks/site=a/1.csv.gz", gzip.compress(as_text(rows[:300]).encode()))
    pl.read_csv(as_text(rows[300:]).encode()).write_parquet(buffer := io.BytesIO())
    store.put("clicks/site=b/2.parquet", buffer.getvalue())

    def sites(address):
        log = read_log(
            f"{store.home}/{address}", DataSettings(label="click", columns={"site": "id"}), tmp_path
        )
        return dict(log.rows.group_by("site").len().collect().rows())

    assert sites("clicks/") == sites("clicks/*/*") == {"a": 300, "b": 300}
    assert sites("clicks/**/*.parquet") == sites("clicks/site=b/2.parquet") == {"b": 300}
    with pytest.raises(InputError, match="nothing"):
        sites("nothing")
