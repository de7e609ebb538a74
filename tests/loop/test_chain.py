"""The whole chain with real processes: `secateur up`, its scheduled job, and Prometheus."""

import dataclasses
import shutil
import signal
import subprocess
import sys
import time

import httpx
import psutil
import yaml

from secateur.simulation.traffic import Traffic
from secateur.simulator import Simulator
from secateur.upkeep.runs import recent_runs
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from secateur_core.settings import load_settings
from secateur_service.process import free_port
from tests.loop.conftest import SMALL, WORLD
from tests.loop.shop import secateur
from tests.support.servers import metric, prometheus, wait_for


def test_drift_shows_in_prometheus_and_ends_in_a_promotion(trained_home, tmp_path):
    home = shutil.copytree(trained_home, tmp_path / "home")
    registry, port, control_port = Registry(Store(home)), free_port(), free_port()
    log, service, control = (
        RolloutLog(registry),
        f"http://127.0.0.1:{port}",
        f"http://127.0.0.1:{control_port}",
    )
    settings = SMALL | {
        "home": str(home),
        "serve": {"port": port, "workers": 1, "reload_seconds": 0.1, "journal_seal_seconds": 0.2},
        "loop": {
            "control_port": control_port,
            "tick": 0.2,
            "attribution_window": 0.5,
            "period": 1.5,
            "half_life": 3,
            "ctr_patience": 1,
            "ctr_floor": 0.4,
            "latency_ceiling_ms": 5_000,
            "deadline": 300,
            "cooldown": 5,
            "schedule": "0 0 29 2 *",
        },
    }
    (tmp_path / "secateur.yaml").write_text(yaml.safe_dump(settings))
    traffic = Traffic(Simulator(WORLD), 400)

    with prometheus(tmp_path / "prometheus", {"service": service, "controller": control}) as url:

        def query(expression):
            assert traffic.failure is None
            return httpx.get(f"{url}/api/v1/query", params={"query": expression}, trust_env=False).json()[
                "data"
            ]["result"]

        up = subprocess.Popen([sys.executable, "-m", "secateur", "up", "--prometheus", url], cwd=tmp_path)
        try:
            wait_for(lambda: httpx.get(f"{service}/readyz", trust_env=False).is_success)
            with traffic.flowing(service, load_settings()):
                wait_for(lambda: query('secateur_staleness{version="v2",bound="lower"} < 0.02'), 120)
                assert recent_runs(registry) == []
                traffic.simulator = Simulator(dataclasses.replace(WORLD, shift_at=time.time()))
                limit = 'on(model) group_left secateur_limit{name="staleness"}'
                wait_for(lambda: query(f'secateur_staleness{{bound="lower"}} > {limit}'), 120)
                traffic.requests_a_second = 150
                wait_for(
                    lambda: (
                        query('secateur_incumbent{version!="v2"}')
                        and log.latest().by == "controller"
                        and not log.latest().ramp
                    ),
                    300,
                )
            assert traffic.failure is None
            assert (
                metric(service, "secateur_refusals_total")
                == metric(control, "secateur_controller_errors_total")
                == 0
            )

            Simulator(WORLD).log(250).write_csv(tmp_path / "log.csv")
            sent = secateur("replay", tmp_path / "log.csv", "--url", service, home=home)
            assert sent["versions"] == {log.latest().incumbent: 250}
            children = psutil.Process(up.pid).children(recursive=True)
        finally:
            up.send_signal(signal.SIGINT)
            status = up.wait(60)
    assert status == 0
    assert psutil.wait_procs(children, 10)[1] == []

    promotion = log.latest()
    run = next(run for run in recent_runs(registry, 10) if run.version == promotion.incumbent)
    assert (promotion.action, promotion.by, run.unknown) == ("promote", "controller", False)
    assert "staleness" in run.reason
    assert run.source == "prometheus"
    assert run.parent != "v1"
