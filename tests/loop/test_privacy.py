import shutil
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx
import msgspec
import numpy as np
import polars as pl
import pytest

from secateur.erasure.forget import forget
from secateur.erasure.units import stand_ins
from secateur.labelling.labelled import list_labelled, read_rows
from secateur.simulation.backtest import Rehearsal
from secateur.simulation.traffic import as_rows
from secateur.simulator import FEATURES, Simulator, World
from secateur.upkeep.training_rows import ingest
from secateur_core.errors import InputError, SecateurError, StoreError
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.journal.segments import list_segments
from secateur_core.settings import load_settings
from secateur_service.engine import Engine
from tests.formats.contents import SETTINGS
from tests.loop.fleet import FlakyStore
from tests.loop.shop import WINDOW, secateur
from tests.support.servers import service
from tests.support.traces import traces

PERSON = "zelda-7731"
ADDRESS = "zelda@example.com"


@pytest.mark.parametrize("listed", [(), ("mail", "extra")])
def test_only_the_models_columns_and_listed_keys_are_stored(open_shop, tmp_path, monkeypatch, listed):
    shop = open_shop(serve={"journal_columns": listed})
    row = {"user": "u1", "item": 1, "price": 2, "mail": ADDRESS, "extra": {"a": [1]}}
    shop.engine.predict(msgspec.json.encode({"rows": [row]}))
    shop.engine.predict(msgspec.json.encode({"rows": [row, {"user": True, "item": 1, "price": 2}]}))
    shop.engine.rank(
        msgspec.json.encode(
            {"context": {"user": "u", "price": 1, "extra": 5}, "items": {"item": [1, 2], "mail": [ADDRESS]}}
        )
    )
    home = shop.registry.store.home
    assert bool(traces(home, ADDRESS)) == bool(listed)
    shop.mature()
    assert bool(traces(home, ADDRESS)) == bool(listed)
    monkeypatch.setenv("SECATEUR_SERVE__JOURNAL_COLUMNS", '["mail", "extra"]')
    secateur("journal", "--out", tmp_path / "out.parquet", home=home)
    kept = [(ADDRESS, '{"a":[1]}')] * 2 + [("", "")] + [(ADDRESS, "5")] * 2
    assert pl.read_parquet(tmp_path / "out.parquet")["mail", "extra"].rows() == (
        kept if listed else [("", "")] * 5
    )


@pytest.mark.parametrize(
    ("given", "folders", "files"), [(None, 0o700, 0o600), (0o755, 0o700, 0o600), (0o2770, 0o2770, 0o660)]
)
def test_files_are_for_their_owner_or_for_a_group_that_may_write_to_the_home(
    open_shop, tmp_path, given, folders, files
):
    home = tmp_path / "home-0"
    if given:
        home.mkdir()
        home.chmod(given)
    shop = open_shop()
    shop.visit(20, 3 * WINDOW)
    shop.ask()
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in home.rglob("*")}
    assert modes == {(True, folders), (False, files)}
    assert stat.S_IMODE(home.stat().st_mode) == (given or folders)


@pytest.fixture(scope="module")
def lived_in(tmp_path_factory):
    """A trained home in which PERSON, the busiest user, is in every kind of file."""
    home = tmp_path_factory.mktemp("lived-in")
    rehearsal = Rehearsal(
        home, load_settings(**SETTINGS | {"loop": SETTINGS["loop"] | {"refresh": 1000}}), 1.7e9
    )
    simulator = Simulator(World(users=300, items=20, click_rate=0.3), rehearsal.clock)

    def log(rows):
        found = simulator.log(rows, over=1.0)
        return found.with_columns(
            user=pl.when(pl.int_range(pl.len()) % 4 == 0).then(pl.lit(PERSON)).otherwise("user")
        )

    rehearsal.go_live(as_rows(log(3000)))
    ingest(rehearsal.registry, as_rows(log(50)).frame)
    for _ in range(3):
        for number, row in enumerate(log(200).iter_rows(named=True)):
            rehearsal.clock.now += 5
            request = {
                "rows": [{name: row[name] for name in FEATURES}],
                "request_id": f"{row['user']}/{rehearsal.clock.now}",
            }
            answer = rehearsal.engine.predict(
                msgspec.json.encode(request | ({"unit": row["user"]} if number else {}))
            )
            feedback = {"request_id": answer.request_id, "shown": [0], "clicked": [0] * row["click"]}
            rehearsal.engine.feedback(msgspec.json.encode(feedback))
        rehearsal.tick(rehearsal.clock.now)
    rehearsal.engine.close()
    return home


@pytest.fixture
def home(lived_in, tmp_path):
    return shutil.copytree(lived_in, tmp_path / "home")


def labelled_rows(registry):
    return pl.concat((read_rows(registry, file.key) for file in list_labelled(registry)), how="diagonal")


def assert_serves(home):
    with closing(Engine(Store(home), load_settings().serve)) as engine:
        engine.refresh()
        assert engine.deployment(None).incumbent.refresh


def test_forget_leaves_no_trace_and_all_else_as_it_was(home):
    registry = Registry(Store(home))
    kinds = {name.split("/")[2] for name in traces(home, PERSON)} | {
        Path(name).name for name in traces(home, PERSON)
    }
    assert kinds >= {
        "journal",
        "labelled",
        "ingested",
        "refreshes",
        "train.parquet",
        "schema.json",
        "manifest.json",
        "snapshot.json",
        "v2.npz",
    }
    rows = labelled_rows(registry)
    others = rows.filter(pl.col("user") != PERSON)
    scores = Scorer.from_registry(registry, "v1").score_frame(others)

    done = secateur("forget", PERSON, home=home)["models"]["default"]
    assert (done["requests"], done["columns"], done["elsewhere"]) == (150, ["user"], [])
    assert traces(home, PERSON) == []
    assert labelled_rows(registry).equals(others)
    np.testing.assert_array_equal(Scorer.from_registry(registry, "v1").score_frame(others), scores)
    assert secateur("forget", PERSON, home=home)["models"]["default"]["rows"] == 0

    rehearsal = Rehearsal(home, load_settings(**SETTINGS), 1.7e9 + 5_000)
    snapshot = rehearsal.tick(rehearsal.clock.now)
    rehearsal.engine.close()
    assert snapshot.books.acknowledged == 600 and snapshot.books.forgotten > 0
    assert (snapshot.quality("v2").impressions, snapshot.problems, snapshot.refresh_problem) == (
        450,
        (),
        None,
    )
    assert traces(home, PERSON) == []


def test_forget_can_be_cut_off_at_any_write_and_repeated(home):
    store, loop, cuts = FlakyStore(home, "disk"), load_settings(**SETTINGS).loop, 0
    while True:
        # Each run gets a little further than the last, after the three writes that take the leases.
        store.writes_left = 5 + cuts % 2
        try:
            forget(Registry(store), stand_ins([PERSON]), (), loop)
            break
        except StoreError:
            cuts += 1
            assert cuts < 200
            shutil.rmtree(home / "models/default/loop/leases")
            assert_serves(home)
    assert (cuts > 10, traces(home, PERSON)) == (True, [])


def test_forget_beside_a_running_service_and_after_a_kill(home):
    registry, command = (
        Registry(Store(home)),
        [sys.executable, "-m", "secateur", "forget", PERSON, "--home", home],
    )
    row = labelled_rows(registry).filter(user=PERSON).row(0, named=True)
    with service(home, journal_seal_seconds=1, journal_days=10_000) as running:
        httpx.post(
            f"{running.url}/v1/predict", json={"unit": PERSON, "rows": [row]}, trust_env=False
        ).raise_for_status()
        manifest = home / "models/default/versions/v1/manifest.json"
        written = manifest.stat().st_mtime_ns
        with subprocess.Popen(command) as killed:
            while manifest.stat().st_mtime_ns == written and killed.poll() is None:
                time.sleep(0.002)
            killed.kill()
        assert traces(home, PERSON)
        httpx.post(
            f"{running.url}/v1/predict", json={"unit": PERSON, "rows": [row]}, trust_env=False
        ).raise_for_status()
        secateur("forget", PERSON, home=home)
        assert traces(home, PERSON) == []


def test_the_same_text_in_another_column_stays_unless_that_is_named(shop):
    for number in range(10):
        shop.tell(shop.ask([7, 8], number, unit=f"u{number}").request_id, shown=[0, 1])
    shop.tell(shop.ask([1], 0, unit=7).request_id, shown=[0])
    shop.mature()
    shop.engine.close()
    home = shop.registry.store.home
    done = secateur("forget", "7.0", home=home)["models"]["default"]
    assert (done["rows"], done["columns"], done["elsewhere"], shop.labelled().height) == (
        1,
        ["user"],
        ["item"],
        20,
    )
    with pytest.raises(InputError, match="No model has the id column 'price'"):
        secateur("forget", "7", "--column", "price", home=home)
    assert secateur("forget", "7", "--column", "item", home=home)["models"]["default"]["rows"] == 10


def test_forget_fails_if_a_damaged_file_may_hold_a_trace(home):
    registry = Registry(Store(home))
    key = next(iter(list_segments(registry))).key
    registry.store.put(key, registry.store.get(key)[:-5])
    with pytest.raises(SecateurError, match=f"A trace may be left. {key} is damaged"):
        secateur("forget", PERSON, home=home)
    assert set(traces(home, PERSON)) <= {key}
