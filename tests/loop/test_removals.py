"""Revisions, models and folders that are damaged or removed while they are in use."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from secateur.monitoring.figures import load_snapshot
from secateur.rollouts import transitions
from secateur_core.errors import DamagedFile, InputError
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry, model_names
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.journal import trimming
from secateur_core.journal.segments import list_segments
from secateur_service.process import free_port
from tests.loop.shop import WINDOW, blurred, secateur
from tests.support.models import register_ranker
from tests.support.servers import service, wait_for

ROW = {"user": "u1", "item": 42, "price": 9.5}


def revision_file(shop, number):
    return Path(shop.registry.store.home, shop.registry.prefix, "rollout", f"{number:08d}.json")


@pytest.mark.parametrize("fate", ["damaged", "deleted"])
def test_a_lost_revision_is_repaired_and_its_rows_are_labelled(shop, tmp_path, fate):
    home = shop.registry.store.home
    assert not secateur("rollout", "repair", home=home)["repaired"]
    shop.change(transitions.promote, shop.add(blurred(0.1)), "operator", "A test.")
    shop.visit(50, WINDOW / 2)
    if fate == "damaged":
        revision_file(shop, 2).write_text('{"form')
        with pytest.raises(DamagedFile, match="secateur rollout repair"):
            shop.mature()
        secateur("journal", "--out", tmp_path / "served.parquet", home=home)
    else:
        revision_file(shop, 2).unlink()
    shop.engine.refresh()
    assert shop.ask().version == ("v3" if fate == "damaged" else "v2")
    repaired = secateur("rollout", "repair", home=home)
    assert (repaired["revision"], repaired["incumbent"], repaired["repaired"]) == (3, "v2", True)
    shop.engine.refresh()
    shop.restart()
    shop.visit(50)
    assert (shop.ask().version, shop.mature().books.labelled) == ("v2", 800)


def test_a_deleted_revision_needs_no_repair_for_the_loop_to_go_on(shop):
    shop.change(transitions.promote, shop.add(blurred(0.1)), "operator", "A test.")
    shop.visit(50, WINDOW / 2)
    revision_file(shop, 2).unlink()
    shop.engine.refresh()
    assert shop.visit(50).incumbent == shop.ask().version == "v2"
    shop.change(transitions.promote, shop.add(blurred(0.1)), "operator", "The number is used again.")
    assert shop.visit(50).incumbent == shop.ask().version == "v4"
    assert shop.mature().books.labelled == 1_200


def test_without_any_readable_revision_the_repair_takes_a_version(shop):
    revision_file(shop, 1).write_text("")
    with pytest.raises(InputError, match="repair VERSION"):
        secateur("rollout", "repair", home=shop.registry.store.home)
    assert secateur("rollout", "repair", "v1", home=shop.registry.store.home)["shares"] == {"v1": 1}


def test_clean_applies_the_age_of_the_journal(open_shop, monkeypatch):
    shop = open_shop(start=1e9)
    shop.visit(5)
    assert secateur("clean", "--dry-run", home=shop.registry.store.home)["journal_segments"] == 1
    trimming.trim(shop.registry, trimming.Usage(), 1e9, 1e10, ())
    secateur("clean", home=shop.registry.store.home)
    assert list_segments(shop.registry), "The service keeps it for longer."
    monkeypatch.setenv("SECATEUR_SERVE__JOURNAL_DAYS", "14")
    secateur("clean", home=shop.registry.store.home)
    assert not list_segments(shop.registry)


def test_running_processes_follow_removals(tmp_path):
    """One service and one controller, since starting them takes longer than all the rest."""
    registry = Registry(Store(tmp_path / "home"))
    home = Path(registry.store.home)

    def go_live(seed):
        RolloutLog(registry).adopt_first(register_ranker(registry, seed=seed).version)
        expected = Scorer.from_registry(registry, "v1").score_rows([ROW]).tolist()
        wait_for(lambda: predict().json().get("scores") == expected)

    def predict():
        return client.post("/v1/predict", json={"rows": [ROW]})

    def visit(count):
        for _ in range(count):
            feedback = {"request_id": predict().json()["request_id"], "shown": [0], "clicked": [0]}
            client.post("/v1/feedback", json=feedback).raise_for_status()

    def wait_for_labels(count):
        wait_for(lambda: (snapshot := load_snapshot(registry)) and snapshot.books.labelled >= count)
        assert load_snapshot(registry).books.acknowledged == count

    RolloutLog(other := Registry(registry.store, "other")).adopt_first(register_ranker(other).version)
    loop = {"attribution_window": 0.5, "tick": 0.1, "control_port": free_port(), "run_schedule": False}
    variables = os.environ | {"SECATEUR_LOOP": json.dumps(loop)}
    with (
        subprocess.Popen(
            [sys.executable, "-m", "secateur", "control", "--home", home], env=variables
        ) as control,
        service(home) as running,
        httpx.Client(base_url=running.url, trust_env=False) as client,
    ):
        try:
            go_live(seed=1)
            visit(5)
            wait_for_labels(5)
            for _ in range(3):
                visit(2)
                shutil.rmtree(home / "local", ignore_errors=True)
            wait_for_labels(11)

            visit(3)
            (home / registry.prefix).rename(tmp_path / "removed")
            go_live(seed=2)
            visit(4)
            wait_for_labels(4)

            assert secateur("delete", home=home)["size"] > 0
            assert predict().status_code == 404
            wait_for(
                lambda: "default" not in httpx.get(f"http://127.0.0.1:{loop['control_port']}/metrics").text
            )
            assert model_names(registry.store) == ["other"]
            with pytest.raises(InputError, match="no model 'default'"):
                secateur("delete", home=home)
            go_live(seed=3)
            visit(2)
            wait_for_labels(2)
        finally:
            control.terminate()
