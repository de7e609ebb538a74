"""A log with positions, requests, a vector, an age and a tenth of its non-clicks, all through the loop."""

import shutil
import time
from types import SimpleNamespace

import msgspec
import numpy as np
import polars as pl
import pytest

from bench.certificate.shop import ITEMS, SHOWN, Shop, top_pick_rate
from secateur import Scorer
from secateur.labelling.labelled import list_labelled, read_rows
from secateur.simulation.backtest import Rehearsal
from secateur.upkeep.refresh.job import refresh_now
from secateur.upkeep.reprune import reprune
from secateur_core.features.conform import conform
from secateur_core.home.manifest import REPORT
from secateur_core.journal.export import export_journal
from secateur_core.logs.splits import POSITION
from secateur_core.settings import load_settings
from secateur_service.catalogue import describe
from secateur_service.inference_protocol import Inference
from tests.loop.shop import secateur

DAY, NOW = 86_400, time.time()
SHOP = Shop(3, "by popularity")
SMALL = {"train": {"hidden": [32], "max_epochs": 8}, "compress": {"trials": 1, "effort": 0.1, "teachers": 0}}
LOOKS = np.random.default_rng(0).normal(size=(ITEMS, 4)).round(3)


def dressed(rows, start, seconds):
    item, pages = rows["item"].str.slice(1).cast(int).to_numpy(), rows["request_id"].to_numpy()
    return rows.with_columns(
        ts=(start + seconds * pages / (pages.max() + 1)).round(),
        look=pl.Series(LOOKS[item].tolist()),
        launched=pl.from_epoch(pl.Series(1_700_000_000 + DAY * item)).dt.date(),
        region=pl.Series(np.array(["north", "south"])[pages % 2]),
    )


def sampled(rows, random):
    return rows.filter(pl.col("click") | pl.Series(random.random(len(rows)) < 0.1))


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("ads"), np.random.default_rng(0)
    log = dressed(SHOP.log(random, 30_000), NOW - 1.5 * DAY, DAY)
    sampled(log, random).write_parquet(folder / "log.parquet")
    options = "--label click --negative-rate 10% --metric GAUC --budget 3%"
    options += " --slice region --slice segment --drop region"
    with pytest.MonkeyPatch.context() as patch:
        for name, values in SMALL.items():
            patch.setenv(f"SECATEUR_{name.upper()}", msgspec.json.encode(values).decode())
        result = secateur("compress", folder / "log.parquet", *options.split(), home=folder / "home")
    return SimpleNamespace(home=folder / "home", result=result, log=log)


@pytest.fixture
def site(compressed, tmp_path):
    loop = {"attribution_window": 60, "run_schedule": False, "latency_ceiling_ms": 5_000}
    home = shutil.copytree(compressed.home, tmp_path / "home")
    site = Rehearsal(home, load_settings(**SMALL, loop=loop), time.time() + 60)
    site.engine.refresh()
    yield site
    site.engine.close()


def scores_of(site, version, rows, refresh=0):
    scorer = site.controller.catalogue.refreshed(version, refresh)
    return scorer.score_frame(conform(rows, scorer.schema.columns))


def test_the_certificate_is_by_requests_and_slices_and_scores_are_true_probabilities(compressed, site):
    gate, child = compressed.result["gate"], site.registry.manifest("v2")
    assert gate["passed"] and gate["metric"] == "gauc" and child.rate > 0 and gate["top_pick_changes"] > 0
    assert {"region: north", "segment: s3"} <= {each["name"] for each in gate["slices"]}
    report = site.registry.file(child, REPORT).read_text()
    assert all(text in report for text in ("Test GAUC", "Test NDCG@10", "top pick changes", "region: south"))
    names = [column.name for column in site.registry.schema(child).columns]
    assert names == ["user", "segment", "item", "category", "ts", "look", "launched"]
    assert child.position_bias[0] > child.position_bias[-1] + 0.5
    assert scores_of(site, "v2", compressed.log).mean() == pytest.approx(
        compressed.log["click"].mean(), rel=0.05
    )


def test_a_vector_and_an_age_score_the_same_through_every_interface(compressed, site, tmp_path):
    columns = [column.name for column in site.controller.catalogue.schema("v1").columns]
    rows = compressed.log.head(SHOWN).select(columns).with_columns(pl.col("launched").cast(str))
    secateur("rollout", "split", "v1=100", home=site.registry.store.home)
    site.engine.refresh()
    secateur("export", "v1", tmp_path / "v1", home=site.registry.store.home)
    expected, values = Scorer(tmp_path / "v1").score(rows), rows.to_dict(as_series=False)
    context = {name: values.pop(name)[0] for name in ("user", "ts")}
    tensors = [
        {
            "name": name,
            "datatype": "FP32" if name == "look" else "BYTES",
            "shape": np.shape(cells),
            "data": cells,
        }
        for name, cells in (values | {name: [str(value)] for name, value in context.items()}).items()
    ]
    job = Inference(site.engine, {}, None, None).admit(msgspec.json.encode({"inputs": tensors}))
    site.engine.run([job])
    answers = (
        site.engine.predict(msgspec.json.encode({"rows": rows.to_dicts()})).scores,
        site.engine.rank(msgspec.json.encode({"context": context, "items": values})).scores,
        job.result,
    )
    assert all(list(answer) == pytest.approx(expected, abs=1e-6) for answer in answers)
    site.engine.predict(msgspec.json.encode(describe(site.engine.deployment(None)).examples["/v1/predict"]))
    export_journal(site.registry, tmp_path / "served.parquet")
    served = pl.read_parquet(tmp_path / "served.parquet")["look"].to_numpy()
    assert served[: 3 * SHOWN] == pytest.approx(np.tile(rows["look"].to_list(), (3, 1)))


def test_live_rows_take_their_positions_from_shown_and_a_re_prune_keeps_scores_true(
    compressed, site, tmp_path
):
    random, start, names = np.random.default_rng(1), site.clock.now, ["item", "category", "look", "launched"]
    live = dressed(SHOP.log(random, 2_500), start, 600)
    for page in live.with_columns(pl.col("launched").cast(str)).partition_by("request_id"):
        site.clock.now, order = page["ts"][0], page["position"].arg_sort().to_list()
        body = {
            "context": page.select("user", "segment", "ts").row(0, named=True),
            "items": page[names].to_dict(as_series=False),
        }
        request_id = site.engine.rank(msgspec.json.encode(body)).request_id
        for told in ({"shown": order[:3]}, {"clicked": page["click"].arg_true().to_list()}, {"shown": order}):
            site.engine.feedback(msgspec.json.encode({"request_id": request_id} | told))
    snapshot = site.tick(start + 3_000)
    labelled = pl.concat(read_rows(site.registry, file.key) for file in list_labelled(site.registry))
    assert (labelled[POSITION] + 1).to_list() == live["position"].to_list()
    pages = labelled.select(
        "__request__", "__label__", rank=pl.col("__score_v2__").rank().over("__request__")
    )
    clicks = pl.sum("__label__")
    gauc = (
        ((pl.col("rank") * pl.col("__label__")).sum() - clicks * (clicks + 1) / 2) / clicks / (SHOWN - clicks)
    )
    by_hand = pages.group_by("__request__").agg(gauc=gauc)["gauc"].drop_nans().mean()
    assert snapshot.metric == "GAUC" and snapshot.qualities[0].auc == pytest.approx(by_hand, abs=0.005)

    later = dressed(SHOP.log(random, 8_000), start + 700, 600).with_columns(pl.col("request_id") + 10**6)
    sampled(later[:32_000], random).write_parquet(tmp_path / "sampled.parquet")
    later[32_000:].write_ndjson(tmp_path / "whole.jsonl")
    secateur("ingest", tmp_path / "sampled.parquet", tmp_path / "whole.jsonl", home=site.registry.store.home)
    refresh = refresh_now(site.registry, site.settings.loop)
    reprune(site.registry, site.settings)
    newest, offered = site.registry.manifests()[-1], dressed(SHOP.candidates(random, 3_000), start, 600)
    assert newest.version != "v2" and newest.target.metric == "gauc" and newest.target.slices == ("segment",)
    first = top_pick_rate(offered, scores_of(site, "v2", offered))
    for version, number in (("v2", refresh.number), (newest.version, 0)):
        assert scores_of(site, version, later, number).mean() == pytest.approx(
            later["click"].mean(), rel=0.05
        )
        assert top_pick_rate(offered, scores_of(site, version, offered, number)) > 0.97 * first
