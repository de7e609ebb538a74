"""A real service and a real Prometheus on free loopback ports."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from secateur_core.settings import load_settings
from secateur_service.process import free_port, running_service


def wait_for(condition, seconds=60):
    """Poll until `condition()` is true, and return its value. A refused connection counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
        except httpx.TransportError:
            pass
        assert time.monotonic() < deadline, f"Still not true after {seconds} s."
        time.sleep(0.05)


@contextmanager
def service(home, *, name=None, token=None, **serve):
    """Yields a ready `ServiceProcess`, with `url` and `process`. `serve` overrides the serving settings."""
    quick = {"port": free_port(), "workers": 1, "reload_seconds": 0.1, "journal_seal_seconds": 0.3}
    settings = load_settings(home=str(home), name=name, token=token, serve=quick | serve)
    with running_service(settings) as running:
        yield running


def metric(url, name, **labels):
    """The sum of the samples at `url`/metrics that have this name and these labels."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


@contextmanager
def prometheus(folder, targets, *, rules=(), interval="200ms"):
    """Yields the URL of a Prometheus that scrapes `targets`, a mapping of job names to base URLs."""
    folder, address = Path(folder), f"127.0.0.1:{free_port()}"
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "rule_files": [str(Path(path).resolve()) for path in rules],
        "scrape_configs": [
            {"job_name": job, "static_configs": [{"targets": [url.removeprefix("http://")]}]}
            for job, url in targets.items()
        ],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    program = shutil.which("prometheus", path=Path(__file__).parents[2] / ".tools/bin") or "prometheus"
    command = [
        program,
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
        "--scrape.discovery-reload-interval=100ms",
        "--log.level=error",
    ]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: httpx.get(f"http://{address}/-/ready", trust_env=False).is_success)
            yield f"http://{address}"
        finally:
            process.terminate()
