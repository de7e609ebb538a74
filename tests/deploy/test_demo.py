"""One full demo, under strace and scraped by a real Prometheus."""

import ipaddress
import json
import os
import re
import sys
import time
from dataclasses import dataclass

import httpx
import psutil
import pytest

from secateur_service.process import free_port
from tests.deploy.programs import DEPLOY, program
from tests.support.servers import prometheus

RULES = DEPLOY / "prometheus" / "rules.yml"
DASHBOARDS = {
    path.stem: json.loads(path.read_text()) for path in (DEPLOY / "grafana" / "dashboards").glob("*.json")
}


@dataclass
class Demo:
    trace: str
    prometheus: str
    start: float
    end: float

    def series(self, query):
        """The series in which a query, with Grafana's variables filled in, had a number during the demo."""
        query = query.replace("$model", "default").replace("$__rate_interval", "5s")
        window = {"query": query, "start": self.start, "end": self.end, "step": 0.5}
        answer = httpx.get(f"{self.prometheus}/api/v1/query_range", params=window, trust_env=False).json()
        assert answer["status"] == "success", (query, answer)
        return [
            found for found in answer["data"]["result"] if any(value != "NaN" for _, value in found["values"])
        ]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder, port, control_port = tmp_path_factory.mktemp("demo"), free_port(), free_port()
    targets = {"service": f"http://127.0.0.1:{port}", "controller": f"http://127.0.0.1:{control_port}"}
    with prometheus(folder / "prometheus", targets, rules=[RULES], interval="500ms") as url:
        # Unlike an audit hook, strace also sees child processes and compiled libraries.
        # Tracing each send as well would slow the traffic several times over.
        calls = "--trace=bind,connect"
        traced = [program("strace"), "-f", "-qq", "--seccomp-bpf", "-s0", calls, "-o", folder / "trace"]
        options = [f"--port={port}", f"--control-port={control_port}", f"--prometheus={url}"]
        start = time.time()
        # Secateur has to switch telemetry off by itself, so it does not inherit this process's switches.
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "OMP_NUM_THREADS": "1"}
        command = [*traced, sys.executable, "-m", "secateur", "demo", "--exit", *options]
        with psutil.Popen(command, cwd=folder, env=environment) as tracer:
            try:
                assert tracer.wait() == 0
            finally:
                # On a timeout: killing strace would leave the demo running.
                for child in tracer.children() if tracer.is_running() else ():
                    child.terminate()
        yield Demo((folder / "trace").read_text(), url, start, time.time())


def endpoints(trace):
    found = re.findall(r'sin6?_port=htons\((\d+)\)[^}]*?"([0-9a-f.:]+)"', trace)
    return {(ipaddress.ip_address(address.removeprefix("::ffff:")), int(port)) for port, address in found}


def beyond_loopback(trace):
    """A question to a resolver counts, wherever the resolver is."""
    return {
        (str(address), port) for address, port in endpoints(trace) if not address.is_loopback or port == 53
    }


def test_outside_addresses_are_found_in_a_trace():
    trace = (
        'connect(3, {sa_family=AF_INET, sin_port=htons(443), sin_addr=inet_addr("192.0.2.1")}, 16)\n'
        'connect(3, {sin6_port=htons(80), inet_pton(AF_INET6, "2001:db8::1", &a)}, 28)\n'
        'connect(3, {sa_family=AF_INET, sin_port=htons(3000), sin_addr=inet_addr("127.0.0.1")}, 16)\n'
    )
    assert beyond_loopback(trace) == {("192.0.2.1", 443), ("2001:db8::1", 80)}


def test_the_demo_opens_no_connection_beyond_loopback(demo):
    assert httpx.URL(demo.prometheus).port in {port for _, port in endpoints(demo.trace)}
    assert not beyond_loopback(demo.trace)


@pytest.mark.parametrize("name", sorted(DASHBOARDS))
def test_every_dashboard_query_returns_data(demo, name):
    board = DASHBOARDS[name]
    queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    queries += [annotation["expr"] for annotation in board["annotations"]["list"]]
    assert [query for query in queries if not demo.series(query)] == []
    [selector] = (
        variable["query"] for variable in board["templating"]["list"] if variable["name"] == "model"
    )
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", selector).groups()
    assert {found["metric"][label] for found in demo.series(metric)} == {"default"}


def test_the_rules_name_only_what_is_exported(demo):
    """promtool's tests make up their own series, and would not notice a metric being renamed."""
    text = RULES.read_text()
    named = {re.sub("_bucket$", "", name) for name in re.findall(r"(?<![:\w])secateur_\w+", text)}
    found = demo.series('count by (__name__) ({__name__=~"secateur_.+"})')
    exported = {re.sub("_bucket$", "", series["metric"]["__name__"]) for series in found}
    assert named - exported == set()
    limits = {series["metric"]["name"] for series in demo.series("model:secateur_limit:max")}
    assert set(re.findall(r'name="(\w+)', text)) <= limits
