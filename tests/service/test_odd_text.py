"""Column names and values that hold markup, quotes or formulas."""

import httpx
import polars as pl

from secateur_core.features.schema import Column, Field, Schema
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from tests.loop.shop import secateur
from tests.support.models import register_ranker
from tests.support.servers import metric, prometheus, service, wait_for

TEXTS = ("<script>alert(1)</script>", 'a"} 1\nsecateur_rows_total{b="\\', "=HYPERLINK(A1)", "{0} %s ${x}'")


def test_they_stay_text_in_answers_metrics_queries_and_files(tmp_path):
    home = tmp_path / "home"
    registry = Registry(Store(home))
    columns, fields = zip(*((Column(text, "id"), Field(text, "id", TEXTS)) for text in TEXTS), strict=True)
    RolloutLog(registry).adopt_first(register_ranker(registry, Schema(columns, fields)).version)
    rows = [dict.fromkeys(TEXTS, text) for text in (*TEXTS, "@unseen")]
    with service(home) as running, httpx.Client(base_url=running.url, trust_env=False) as client:
        scores = client.post("/v1/predict", json={"unit": TEXTS[0], "rows": rows}).json()["scores"]
        assert len(set(scores)) == len(rows)
        refusal = client.post("/v1/predict", json={"rows": [{}]})
        assert refusal.headers["content-type"] == "application/json"
        assert TEXTS[0] in refusal.json()["error"]
        assert metric(running.url, "secateur_rows_total") == len(rows)
        with prometheus(tmp_path / "prometheus", {"service": running.url}) as url:
            query = f"{url}/api/v1/query?query=secateur_unseen_values_total==1"
            series = wait_for(lambda: httpx.get(query, trust_env=False).json()["data"]["result"])
        assert {each["metric"]["feature"] for each in series} == set(TEXTS)

    secateur("journal", "--out", tmp_path / "served.parquet", home=home)
    served = pl.read_parquet(tmp_path / "served.parquet")
    assert (served[list(TEXTS)].to_dicts(), served["unit"][0]) == (rows, TEXTS[0])
    pl.DataFrame(rows).write_csv(tmp_path / "rows.csv")
    secateur("score", tmp_path / "rows.csv", "--out", tmp_path / "scores.csv", home=home)
    written = pl.read_csv(tmp_path / "scores.csv", schema={"score": pl.Float32})
    assert written["score"].to_list() == scores
