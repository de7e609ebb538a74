"""The programs that `make tools` installs, and a real S3-compatible server on loopback."""

import os
import secrets
import shutil
import subprocess
from pathlib import Path

import httpx
import yaml

from secateur_service.process import free_port
from tests.support.servers import wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "secateur"
CHART_VALUES = {
    "home": "s3://home/secateur",
    "s3.secret": "s3-keys",
    "tokenSecret": "client-token",
    "service.image": "secateur-service:test",
    "controller.image": "secateur:test",
    "reprune.prometheus": "http://127.0.0.1:9090",
}


def program(name):
    path = shutil.which(name, path=ROOT / ".tools" / "bin") or shutil.which(name)
    assert path, f"{name} is missing. Run `make tools`."
    return path


def run(name, *arguments, **options):
    return subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)


def helm(*arguments, values):
    return run("helm", *arguments, CHART, *(f"--set={key}={value}" for key, value in values.items()))


def render_chart(values=None):
    rendered = helm("template", "shop", values=CHART_VALUES | (values or {}))
    assert rendered.returncode == 0, rendered.stderr
    return [resource for resource in yaml.safe_load_all(rendered.stdout) if resource]


class Minio:
    """Has the bucket `home`, which outlasts a stop."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "data" / "home").mkdir(parents=True)
        self._port = free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_REGION": "us-east-1",
        }

    def start(self):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [program("minio"), "server", "--quiet", f"--address=127.0.0.1:{self._port}", "data"]
        self.process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=subprocess.DEVNULL)
        health = f"{self.environment['AWS_ENDPOINT_URL']}/minio/health/cluster"
        wait_for(lambda: httpx.get(health, trust_env=False).is_success)

    def stop(self):
        self.process.kill()
        self.process.wait()
