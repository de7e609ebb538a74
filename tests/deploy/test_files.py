"""The rules, the dashboards, the chart and the Compose file, each checked by its own tool."""

import json
import os
import re

import kubernetes_validate
import pytest
import yaml

from deploy.grafana.build import FOLDER, render
from deploy.grafana.panels import DASHBOARDS
from tests.deploy.programs import CHART_VALUES, DEPLOY, ROOT, helm, render_chart, run

RULES = DEPLOY / "prometheus" / "rules.yml"
ALERTS = [
    rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
]


@pytest.fixture(scope="module")
def chart():
    return render_chart({"settings.loop.approval": "true", "reprune.models": "{default,My_Model.2}"})


def test_each_alert_fires_and_stays_quiet():
    tests = RULES.with_name("rules.test.yml")
    assert [test["name"] for test in yaml.safe_load(tests.read_text())["tests"]] == [
        a["alert"] for a in ALERTS
    ]
    result = run("promtool", "test", "rules", tests)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_links_to_its_runbook_entry():
    entries = re.findall(r"^### (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE)
    assert entries == [alert["alert"] for alert in ALERTS]
    for alert in ALERTS:
        assert alert["annotations"]["runbook_url"] == f"docs/runbook.md#{alert['alert'].lower()}"


def test_prometheus_accepts_its_settings():
    result = run("promtool", "check", "config", RULES.with_name("prometheus.yml"))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_committed_dashboard_is_what_the_sdk_builds(name):
    assert (FOLDER / f"{name}.json").read_text() == render(name), "Run `make dashboards`."


def test_the_chart_passes_lint():
    result = helm("lint", "--strict", values=CHART_VALUES)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("missing", CHART_VALUES)
def test_the_chart_names_a_value_that_it_needs(missing):
    result = helm("template", values={key: value for key, value in CHART_VALUES.items() if key != missing})
    assert result.returncode != 0
    assert re.search(rf"{missing} (is required|has to be)", result.stderr)


def test_the_chart_passes_strict_schema_validation(chart):
    built_in = [resource for resource in chart if "coreos" not in resource["apiVersion"]]
    kinds = {
        "Deployment",
        "Service",
        "HorizontalPodAutoscaler",
        "PodDisruptionBudget",
        "CronJob",
        "ConfigMap",
    }
    assert {resource["kind"] for resource in built_in} == kinds
    for resource in built_in:
        kubernetes_validate.validate(resource, "1.34", strict=True)
        assert re.fullmatch(r"[a-z0-9-]{1,52}", resource["metadata"]["name"])
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(built_in[0] | {"misspelt": 1}, "1.34", strict=True)


def test_the_chart_carries_the_rules_and_dashboards_and_scrapes_both_services(chart):
    by_kind = {resource["kind"]: resource for resource in chart}
    assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load(RULES.read_text())
    assert by_kind["ConfigMap"]["data"] == {path.name: path.read_text() for path in FOLDER.glob("*.json")}
    monitor = by_kind["ServiceMonitor"]["spec"]
    services = [resource for resource in chart if resource["kind"] == "Service"]
    assert len(services) == 2
    for service in services:
        assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_no_pod_is_root(chart):
    specs = [resource["spec"] for resource in chart if resource["kind"] in ("Deployment", "CronJob")]
    pods = [spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"] for spec in specs]
    assert [pod["securityContext"]["runAsNonRoot"] for pod in pods] == [True] * 6


def compose(**variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    return run(
        "docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format=json", env=environment
    )


def test_compose_is_valid_not_root_and_published_on_loopback():
    result = compose(SECATEUR_TOKEN="a", GRAFANA_PASSWORD="b")
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    assert set(services) == {"service", "controller", "prometheus", "grafana"}
    for service in services.values():
        assert int(service["user"].partition(":")[0]) > 0
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]


def test_compose_has_no_default_password():
    assert "SECATEUR_TOKEN" in compose(GRAFANA_PASSWORD="b").stderr
    assert "GRAFANA_PASSWORD" in compose(SECATEUR_TOKEN="a").stderr
