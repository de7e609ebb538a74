"""Real services that are reloaded, killed, stopped and started by BentoML."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from importlib.metadata import packages_distributions
from pathlib import Path

import httpx
import psutil
import pytest

from loadtest.endurance import change_rollouts, kill_workers, lost_clicks, traffic
from secateur_core.errors import InputError
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.settings import load_settings
from secateur_service.app import App
from secateur_service.loaded import TensorModel
from secateur_service.process import free_port, running_service
from tests.support.models import register_ranker, register_tensor_model
from tests.support.servers import service, wait_for

ROOT = Path(__file__).parents[2]
BODY = {"rows": [{"user": "u1", "item": 42, "price": 9.5}]}


@pytest.fixture
def registry(tmp_path):
    registry = Registry(Store(tmp_path / "home"))
    RolloutLog(registry).adopt_first(register_ranker(registry).version)
    return registry


def test_reloads_fail_no_request_and_kills_lose_no_acknowledged_click(registry):
    register_ranker(registry, seed=1)
    with service(registry.store.home, journal_seal_seconds=60, drain_seconds=1) as running:
        with traffic(running.url, [json.dumps(BODY).encode()], clients=2) as seen:
            change_rollouts(running, registry, ["v1", "v2"], 6)
            assert (seen.failures, seen.versions) == ([], {"v1", "v2"})
            kill_workers(running, seen, 2)
        with httpx.Client(base_url=running.url) as client:
            running.process.terminate()
            wait_for(lambda: client.get("/readyz").status_code == 503)
            assert client.post("/v1/predict", json=BODY).status_code == 200
    assert running.process.returncode == 0
    assert seen.acknowledged and not lost_clicks(registry, seen)


def test_an_empty_home_becomes_ready_and_workers_do_not_outlive_their_supervisor(tmp_path):
    settings = load_settings(
        home=str(tmp_path), serve={"port": free_port(), "workers": 1, "reload_seconds": 0.1}
    )
    with running_service(settings, ready=False) as running:
        assert httpx.get(f"{running.url}/readyz").status_code == 503
        assert httpx.post(f"{running.url}/v1/predict", json=BODY).status_code == 503
        with pytest.raises(InputError, match="Cannot listen"), running_service(settings):
            pass
        registry = Registry(Store(tmp_path))
        RolloutLog(registry).adopt_first(register_ranker(registry).version)
        wait_for(lambda: httpx.get(f"{running.url}/readyz").is_success)
        [worker] = psutil.Process(running.process.pid).children()
        running.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_built_bento_serves_without_the_checkout_or_training_libraries(registry, tmp_path):
    variables = os.environ | {"BENTOML_HOME": str(tmp_path / "bentoml"), "SECATEUR_HOME": registry.store.home}
    bentoml = [sys.executable, "-m", "bentoml"]
    subprocess.run([*bentoml, "build", ROOT], env=variables, check=True)
    [source] = (tmp_path / "bentoml" / "bentos").glob("secateur-service/*/src")
    assert not list(source.glob("**/secateur_compress"))
    port = free_port()
    command = [*bentoml, "serve", "secateur-service:latest", "--host=127.0.0.1", f"--port={port}"]
    log = tmp_path / "imports.log"
    verbose = variables | {"PYTHONVERBOSE": "1", "SECATEUR_SERVE__WORKERS": "1"}
    with log.open("wb") as file, subprocess.Popen(command, env=verbose, cwd=tmp_path, stderr=file) as process:
        try:
            url = f"http://127.0.0.1:{port}/v1/predict"
            wait_for(lambda: httpx.post(url, json=BODY, timeout=60).json()["version"] == "v1")
        finally:
            process.terminate()
    imports = log.read_text()
    assert str(source / "core" / "secateur_core" / "features" / "encoder.py") in imports
    assert str(ROOT / "core" / "secateur_core") not in imports
    assert "import 'torch'" not in imports and "import 'polars'" not in imports
    # Everything is installed here, so check that the bento asks for whatever its loaded modules import.
    listed = set(re.findall(r"^[\w-]+", (source.parent / "env/python/requirements.txt").read_text(), re.M))
    loaded = "".join(path.read_text() for path in source.rglob("*.py") if str(path) in imports)
    wanted = set(re.findall(r"^(?:from|import) (?!secateur)(\w+)", loaded, re.M)) - sys.stdlib_module_names
    providers = packages_distributions()
    assert {providers[name][0].lower().replace("_", "-") for name in wanted} <= listed


@asynccontextmanager
async def in_process(registry, **serve):
    app, events, replies = (
        App(load_settings(home=registry.store.home, serve=serve)),
        asyncio.Queue(),
        asyncio.Queue(),
    )
    life = asyncio.create_task(app({"type": "lifespan"}, events.get, replies.put))
    await events.put({"type": "lifespan.startup"})
    await replies.get()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
        yield client
    await events.put({"type": "lifespan.shutdown"})
    await life


def test_a_stuck_model_holds_up_nothing_else_until_the_limit_in_flight(registry, monkeypatch):
    pictures = Registry(registry.store, "pictures")
    RolloutLog(pictures).adopt_first(register_tensor_model(pictures, [[1.0]]).version)
    entered, release, score = threading.Semaphore(0), threading.Event(), TensorModel.score

    def stuck(self, inputs):
        entered.release()
        release.wait(30)
        return score(self, inputs)

    monkeypatch.setattr(TensorModel, "score", stuck)
    tensor = {"inputs": [{"name": "image", "datatype": "FP32", "shape": [1, 1], "data": [2]}]}

    async def scenario():
        async with in_process(registry, max_in_flight=2) as client:
            slow = []
            for expected in (200, 503):
                slow.append(asyncio.create_task(client.post("/v2/models/pictures/infer", json=tensor)))
                await asyncio.to_thread(entered.acquire)
                assert (await client.post("/v1/predict", json=BODY)).status_code == expected
                assert (await client.get("/readyz")).status_code == 200
            release.set()
            assert [(await each).json()["outputs"][0]["data"] for each in slow] == [[2], [2]]
            assert (await client.post("/v1/predict", json=BODY)).status_code == 200

    asyncio.run(scenario())
