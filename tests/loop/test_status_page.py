import shutil
import subprocess
from contextlib import contextmanager

import httpx
import msgspec
import pytest
from playwright.sync_api import sync_playwright

from secateur.monitoring.figures import load_snapshot, save_snapshot
from secateur.rollouts import transitions
from secateur.status.server import serving_status
from secateur_core.home.manifest import MODEL, REPORT, SCHEMA
from secateur_core.home.store import Store
from secateur_core.settings import load_settings
from secateur_service.process import free_port
from tests.loop.shop import PERIOD, TRUTH, blurred
from tests.support.models import SHOP, linear_ranker, register_files
from tests.support.servers import metric

HOSTILE = '<img src=x onerror="document.title=1">"\\\n'


@contextmanager
def status_site(home, token=None):
    settings = load_settings(token=token, loop={"control_port": free_port(), "reading_max_age": "9999d"})
    with serving_status(Store(home), settings, dict, lambda: True) as url:
        yield url


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1100, "height": 900})
        browser.close()


def test_an_empty_home(page, tmp_path):
    with status_site(tmp_path / "none") as url:
        page.goto(url)
        assert "Nothing is being served" in page.inner_text(".verdict.warn")
        page.screenshot(path=tmp_path / "empty.png")
    assert not (tmp_path / "none").exists()


def test_a_healthy_and_then_an_alarmed_home(page, shop, tmp_path):
    files = {MODEL: linear_ranker(SHOP, TRUTH), SCHEMA: SHOP.to_json(), REPORT: b"<h1>The report</h1>"}
    register_files(shop.registry, "ranker", files, parent="v1")
    for _ in range(9):
        shop.visit(120, PERIOD)
    shop.change(transitions.shadow, "v3")
    shop.visit()
    shop.mature()
    with status_site(shop.registry.store.home) as url:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        page.screenshot(path=tmp_path / "healthy.png", full_page=True)
        assert "v2 is the incumbent" in page.inner_text(".verdict.good")
        assert "100.00%" in page.inner_text("#split")
        assert "v3" in page.inner_text("#comparisons")
        assert page.locator("figure svg").count() == 6
        assert page.locator("figure", has_text="Staleness").get_by_text("limit").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.click("#versions a")
        assert page.inner_text("h1") == "The report"
        assert all(each.startswith((url, "data:")) for each in fetched)

        shop.truth = blurred(1.0) / 1.5 - 0.1
        for _ in range(12):
            shop.visit(300, PERIOD)
        shop.change(lambda current: transitions.pause(current, 0).model_copy(update={"reason": HOSTILE}))
        snapshot = load_snapshot(shop.registry)
        renamed = msgspec.structs.replace(snapshot.qualities[0], unseen_rate={HOSTILE: 0.5})
        save_snapshot(shop.registry, msgspec.structs.replace(snapshot, qualities=(renamed,)))
        page.goto(url)
        page.screenshot(path=tmp_path / "alarmed.png", full_page=True)
        assert "The staleness of v2 is past its limit" in page.inner_text(".verdict.bad")
        assert "<img src=x" in page.inner_text("#decisions")
        assert "<img src=x" in page.inner_text("#features")
        assert page.locator("img").count() == 0
        assert metric(url, "secateur_unseen_rate", feature=HOSTILE) == 0.5
        assert metric(url, "secateur_staleness", bound="lower") > 0.02
        subprocess.run(
            ["promtool", "check", "metrics"],
            input=httpx.get(f"{url}/metrics", trust_env=False).content,
            check=True,
        )


def test_the_page_is_read_only_and_behind_the_token(shop):
    with (
        status_site(shop.registry.store.home, "s3cret\n") as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        assert [client.get(path).status_code for path in ("/", "/metrics", "/livez")] == [401, 200, 200]
        client.auth = ("anyone", "s3cret")
        paths = ("/", "/models/default", "/models/other", "/models/default/v9", "/models/default/v1")
        assert [client.get(path).status_code for path in paths] == [200, 200, 404, 404, 404]
        assert client.post("/").status_code == 501
