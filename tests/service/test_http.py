"""One real service, with two workers and a token."""

import json
import random
import shutil
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import parse_headers

import httpx
import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from secateur.cli.main import app
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from tests.support.models import register_ranker, register_tensor_model
from tests.support.servers import metric, prometheus, service, wait_for

ROW = {"user": "u1", "item": 42, "price": 9.5}
WEIGHT = np.arange(6).reshape(3, 2)


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    ranker = Registry(Store(tmp_path_factory.mktemp("home")))
    pictures = Registry(ranker.store, "pictures")
    RolloutLog(ranker).adopt_first(register_ranker(ranker).version)
    RolloutLog(pictures).adopt_first(register_tensor_model(pictures, WEIGHT).version)
    return ranker


@pytest.fixture(scope="module")
def url(ranker):
    with service(ranker.store.home, token="secret", workers=2, max_body="1MiB") as running:
        yield running.url


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(
        base_url=url, headers={"authorization": "Bearer secret"}, trust_env=False, timeout=30
    ) as client:
        yield client


def test_concurrent_requests_get_their_own_scores_and_are_all_counted(client, url, ranker):
    rows = [ROW | {"item": item} for item in range(120)]
    before = metric(url, "secateur_requests_total", route="predict")

    def score(row):
        # A new connection each time, so that both workers answer.
        return client.post("/v1/predict", json={"rows": [row]}, headers={"connection": "close"}).json()[
            "scores"
        ][0]

    with ThreadPoolExecutor(16) as pool:
        scores = list(pool.map(score, rows))
    np.testing.assert_allclose(scores, Scorer.from_registry(ranker, "v1").score_rows(rows), atol=1e-6)
    assert metric(url, "secateur_requests_total", route="predict") == before + 120
    wait_for(lambda: metric(url, "secateur_unseen_values_total", feature="item") >= 20)


def post(path, document, *headers):
    body = json.dumps(document).encode()
    lines = [f"POST {path} HTTP/1.1", "Host: x", "Authorization: Bearer secret", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


def read_response(stream):
    status = int(stream.readline().split()[1])
    return status, json.loads(stream.read(int(parse_headers(stream).get("content-length", 0))) or "{}")


def test_answers_keep_their_order_however_the_bytes_of_a_connection_are_cut(url):
    kinds = [
        lambda name: (post("/v1/predict", {"request_id": name, "rows": [ROW]}), 200, name),
        lambda name: (post("/v1/feedback", {"request_id": name}), 200, name),
        lambda name: (post("/v1/predict?slow", {"request_id": name, "rows": [ROW]}), 200, name),
        lambda name: (post("/v1/rank", {"request_id": name, "items": {}}), 422, None),
        lambda name: (post("/v1/feedback", {"request_id": name}).replace(b"secret", b"guess"), 401, None),
        lambda name: (b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n", 200, None),
    ]
    chance = random.Random(0)
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream = connection.makefile("rb")
        for turn in range(150):
            sent = [chance.choice(kinds)(f"cut-{turn}-{index}") for index in range(chance.randint(1, 3))]
            for request, _, _ in sent:
                cut = chance.choice([0, chance.randrange(len(request))])
                for piece in (request[:cut], request[cut:]):
                    connection.sendall(piece)
                    time.sleep(chance.choice([0, 0.001]))
            answers = [read_response(stream) for _ in sent]
            assert [(status, body.get("request_id")) for status, body in answers] == [
                each[1:] for each in sent
            ]

        head, _, body = post("/v1/predict", {"rows": [ROW]}, "Expect: 100-continue").partition(b"\r\n\r\n")
        connection.sendall(head + b"\r\n\r\n")
        assert read_response(stream)[0] == 100
        connection.sendall(body)
        assert read_response(stream)[0] == 200
        connection.sendall(post("/v1/predict", {"rows": [ROW]}, "Content-Length: 1"))
        assert stream.readline().startswith(b"HTTP/1.1 400")


def test_a_large_request_is_answered_like_a_small_one(client):
    rows = [ROW | {"item": number % 100} for number in range(10_000)]
    scores = client.post("/v1/predict", json={"rows": rows}).json()["scores"]
    assert scores == pytest.approx(
        client.post("/v1/predict", json={"rows": rows[:100]}).json()["scores"] * 100
    )


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("POST", "/v1/predict", {"json": {"rows": [ROW]}, "headers": {"authorization": "Bearer no"}}, 401),
        ("POST", "/v1/predict", {"content": b"{"}, 400),
        ("POST", "/v1/predict", {"json": {"rows": [{"user": 1}]}}, 422),
        ("POST", "/v1/predict", {"json": {"model": "pictures", "rows": [ROW]}}, 422),
        ("POST", "/v1/predict", {"content": b" " * (2**20 + 1)}, 413),
        ("POST", "/v1/predict", {"content": [b" " * 2**19] * 3}, 413),
        ("POST", "/v1/predict", {"content": b"x", "headers": {"content-encoding": "gzip"}}, 415),
        ("GET", "/v1/predict", {}, 405),
        ("GET", "/made-up", {}, 404),
        ("GET", "/v2/models/made-up/ready", {}, 404),
        ("POST", "/v2/models/default/versions/v9/infer", {"json": {"inputs": []}}, 404),
        ("POST", "/v2/models/pictures/infer", {"json": {"inputs": []}}, 422),
    ],
)
def test_an_error_is_one_json_message_and_adds_no_label(client, method, path, options, status):
    response = client.request(method, path, **options)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert "made-up" not in client.get("/metrics").text


def test_every_example_is_accepted_and_every_documented_route_exists(client):
    examples = [
        pair for model in client.get("/v1/models").json()["models"] for pair in model["examples"].items()
    ]
    assert [client.post(path, json=body).status_code for path, body in examples] == [200] * 4
    for path, operations in client.get("/docs.json").json()["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            sent = body.get("example", {"request_id": "r"})
            assert (
                client.request(method, path.format(model="default", version="v1"), json=sent).status_code
                == 200
            )


def test_binary_tensors_reach_a_tensor_model_and_a_ranker(client):
    def infer(model, tensors):
        inputs = [
            {
                "name": name,
                "datatype": datatype,
                "shape": shape,
                "parameters": {"binary_data_size": len(data)},
            }
            for name, datatype, shape, data in tensors
        ]
        head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        response = client.post(
            f"/v2/models/{model}/infer",
            content=head + b"".join(tensor[3] for tensor in tensors),
            headers={"inference-header-content-length": str(len(head))},
        )
        return np.frombuffer(
            response.content[int(response.headers["inference-header-content-length"]) :], "<f4"
        )

    images = np.arange(6, dtype="<f4").reshape(2, 3)
    assert (
        infer("pictures", [("image", "FP32", [2, 3], images.tobytes())]).tolist()
        == (images @ WEIGHT).ravel().tolist()
    )
    columns = [
        ("user", "BYTES", [1], struct.pack("<I", 2) + b"u1"),
        ("item", "INT64", [2], struct.pack("<2q", 42, 7)),
        ("price", "FP32", [2, 1], struct.pack("<2f", 9.5, np.nan)),
    ]
    rows = [ROW, ROW | {"item": 7, "price": None}]
    assert (
        infer("default", columns).tolist() == client.post("/v1/predict", json={"rows": rows}).json()["scores"]
    )


def test_the_journal_command_shows_what_was_just_served(client, ranker, tmp_path):
    answer = client.post("/v1/predict", json={"rows": [ROW], "request_id": "=mine", "unit": 17}).json()
    assert client.post("/v1/feedback", json={"request_id": "=mine", "clicked": [0]}).status_code == 200
    out = tmp_path / "journal.parquet"
    result = CliRunner().invoke(app, ["journal", "--home", ranker.store.home, "--out", str(out), "--json"])
    assert json.loads(result.stdout)["clicked"] == 1
    row = pl.read_parquet(out).filter(request_id="=mine").select("unit", "score", "shown", "item")
    assert row.rows() == [("17", answer["scores"][0], True, "42")]


def test_prometheus_scrapes_it_without_the_token(url, tmp_path):
    with prometheus(tmp_path, {"service": url}) as address:
        query = {"query": 'secateur_served_share{model="default"}'}
        result = wait_for(lambda: httpx.get(f"{address}/api/v1/query", params=query).json()["data"]["result"])
    assert [(each["metric"]["version"], each["value"][1]) for each in result] == [("v1", "1")]


def test_a_request_can_be_tried_from_the_page(url):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(http_credentials={"username": "", "password": "secret"})
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".auth-container input").fill("secret")
        page.locator(".auth-btn-wrapper .authorize").click()
        page.locator(".btn-done").click()
        page.get_by_text("Score whole rows").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"scores"', timeout=30_000)
    assert all(address.startswith(url) for address in fetched)
