"""The rendered chart's commands and environment, as plain processes on loopback that share an S3 server."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import polars as pl
import psutil
import pytest

from secateur.labelling.labelled import REQUEST, list_labelled, read_rows
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog, bucket, split
from secateur_core.home.store import Store
from secateur_core.logs.splits import LABEL
from secateur_service.process import free_port
from tests.deploy.programs import CHART_VALUES, render_chart
from tests.support.models import register_ranker
from tests.support.servers import metric, wait_for

TOKEN = "a-token-for-this-test"
OUTAGE_SECONDS = float(os.environ.get("STORE_OUTAGE_SECONDS", "5"))


@dataclass
class Cluster:
    registry: Registry
    replicas: list[httpx.Client]
    controller: str
    workers: list[psutil.Process]


def containers(minio, kind, component, port=0):
    """The chart's containers of one kind, pointed at the test's store and port."""
    values = {
        "s3.endpoint": minio.environment["AWS_ENDPOINT_URL"],
        "reprune.prometheus": f"http://127.0.0.1:{free_port()}",
        f"{component}.port": port,
        "service.workers": 1,
        "settings.serve.journal_seal_seconds": 0.5,
        "settings.serve.drain_seconds": 0.1,
        "settings.loop.tick": 0.5,
        "settings.loop.attribution_window": "3s",
        "settings.loop.replica_patience": "2s",
    }
    specs = [resource["spec"] for resource in render_chart(values) if resource["kind"] == kind]
    pods = [spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"] for spec in specs]
    return [pod["containers"][0] for pod in pods if pod["containers"][0]["name"] == component]


def launch(container, minio, disk):
    """What the kubelet would do, but with a folder for the pod's volume, and on loopback."""
    secrets = {"client-token": {"token": TOKEN}, "s3-keys": minio.environment}
    environment = {"PATH": str(Path(sys.executable).parent) + os.pathsep + os.defpath}
    for variable in container["env"]:
        if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
            environment[variable["name"]] = secrets[secret["name"]][secret["key"]]
        else:
            value = variable["value"].replace("0.0.0.0", "127.0.0.1")
            environment[variable["name"]] = f"{disk}{value[6:]}" if value.startswith("/state") else value
    return subprocess.Popen(container["command"], env=environment, cwd=disk)


@contextmanager
def pod(minio, component, disk):
    """Yields the URL of a Deployment's pod, once it passes its probes."""
    port = free_port()
    [container] = containers(minio, "Deployment", component, port)
    url = f"http://127.0.0.1:{container['ports'][0]['containerPort']}"
    with launch(container, minio, disk) as process:
        try:
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                target = url + container[probe]["httpGet"]["path"]
                wait_for(lambda target=target: httpx.get(target, trust_env=False).is_success)
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def cluster(minio, tmp_path_factory):
    registry = Registry(Store(CHART_VALUES["home"]))
    register_ranker(registry)
    register_ranker(registry, seed=1, parent="v1")
    RolloutLog(registry).change(lambda current: split(current, {"v1": 50, "v2": 50}, "A test."))
    with ExitStack() as stack:
        *urls, controller = (
            stack.enter_context(pod(minio, component, tmp_path_factory.mktemp(component)))
            for component in ("service", "service", "controller")
        )
        headers = {"Authorization": f"Bearer {TOKEN}"}
        clients = [
            stack.enter_context(httpx.Client(base_url=url, headers=headers, trust_env=False)) for url in urls
        ]
        children = psutil.Process().children(recursive=True)
        workers = [each for each in children if "SECATEUR_SUPERVISOR_PID" in each.environ()]
        yield Cluster(registry, clients, controller, workers)


def predict(replica, unit):
    request = {"unit": unit, "rows": [{"user": unit, "item": 3, "price": 2.5}]}
    return replica.post("/v1/predict", json=request).raise_for_status().json()


def exchange(cluster, number):
    """A prediction from one replica, and its feedback to the other. Returns the request's id and label."""
    first, second = cluster.replicas[:: 1 if number % 2 else -1]
    request_id, clicked = predict(first, f"u{number}")["request_id"], number % 3 == 0
    feedback = {"request_id": request_id, "shown": [0], "clicked": [0] * clicked}
    second.post("/v1/feedback", json=feedback).raise_for_status()
    return request_id, int(clicked)


def labelled(cluster, requests):
    files = [
        read_rows(cluster.registry, file.key, [REQUEST, LABEL]) for file in list_labelled(cluster.registry)
    ]
    return sorted(pl.concat(files).filter(pl.col(REQUEST).is_in(list(requests))).rows()) if files else []


def test_the_token_comes_from_the_secret(cluster):
    assert cluster.replicas[0].post("/v1/predict", headers={"Authorization": ""}).status_code == 401
    assert httpx.get(cluster.controller, trust_env=False).status_code == 401


def test_a_unit_gets_the_same_arm_from_both_replicas(cluster):
    rollout, units = RolloutLog(cluster.registry).latest(), [f"u{number}" for number in range(40)]
    expected = [rollout.bucket_versions()[bucket(rollout.salt, unit)] for unit in units]
    assert set(expected) == {"v1", "v2"}
    for replica in cluster.replicas:
        assert [predict(replica, unit)["version"] for unit in units] == expected


def test_feedback_sent_to_the_other_replica_is_joined(cluster):
    sent = dict(exchange(cluster, number) for number in range(30))
    wait_for(lambda: metric(cluster.controller, "secateur_impressions_total") >= len(sent))
    assert labelled(cluster, sent) == sorted(sent.items())


def test_of_two_racing_changes_one_wins_and_reaches_both_replicas(cluster):
    log = RolloutLog(cluster.registry)
    current = log.latest()
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda v: log.commit(split(current, {v: 100}, "A race."), current), ("v1", "v2"))
    [winner] = filter(None, results)
    started = time.monotonic()
    for replica in cluster.replicas:
        wait_for(
            lambda replica=replica: (
                {predict(replica, f"u{n}")["version"] for n in range(12)} == {winner.incumbent}
            )
        )
    print(f"The change reached both replicas in {time.monotonic() - started:.1f} s.")


def test_an_outage_of_the_store_fails_no_prediction_and_loses_no_feedback(cluster, minio):
    sent, until = {}, time.monotonic() + OUTAGE_SECONDS
    minio.stop()
    try:
        while time.monotonic() < until:
            sent.update([exchange(cluster, len(sent))])
            time.sleep(0.05)
        assert all(replica.get("/readyz").is_success for replica in cluster.replicas)
        wait_for(lambda: metric(str(cluster.replicas[0].base_url), "secateur_store_failing"))
        # The outage outlasts the patience, and the controller is back first.
        assert len(cluster.workers) == 2
        for worker in cluster.workers:
            worker.suspend()
    finally:
        minio.start()
    try:
        back = time.time()
        wait_for(
            lambda: metric(cluster.controller, "secateur_controller_last_tick_timestamp_seconds") > back + 1
        )
    finally:
        for worker in cluster.workers:
            worker.resume()
    wait_for(lambda: len(labelled(cluster, sent)) >= len(sent))
    assert labelled(cluster, sent) == sorted(sent.items())
    print(f"{len(sent)} predictions and their feedback outlasted {OUTAGE_SECONDS:g} s without the store.")


def test_the_cron_jobs_run_against_the_shared_home(cluster, minio, tmp_path):
    check, monthly = containers(minio, "CronJob", "reprune")
    assert check["command"] == [*monthly["command"], "--if-due"]
    assert launch(check, minio, tmp_path).wait() == 0
