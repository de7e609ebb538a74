"""A user's own ranker, from `register` to serving and refreshing."""

import json
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit, logit
from typer.testing import CliRunner

import secateur
from secateur import Feature, InputError
from secateur.cli.main import app
from secateur.simulator import Simulator, World
from secateur_compress import jobs
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.kinds import retrained_parent
from secateur_compress.parents.module.features import vocabularies_in
from secateur_compress.parents.module.rankers import new_ranker
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import WEIGHTS
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.logs.splits import LABEL, UNIT, WEIGHT
from secateur_core.quality.metrics import auc
from secateur_core.settings import load_settings
from tests.models import zoo
from tests.support.refreshing import assert_follows_a_fall_in_clicks
from tests.support.servers import service

TASK = "tests.models.zoo:ranker"
QUICK = {"SECATEUR_COMPRESS__EFFORT": "0.2"}
RAW = [
    {"user": "u7", "item": 105, "history": [110, 121], "price": 0.25},
    {"user": "stranger", "item": "121", "history": "999", "price": None},
]
ENCODED = {
    "user": torch.tensor([7, 0]),
    "item": torch.tensor([5, 21]),
    "seen": torch.tensor([[10, 21], [1, 0]]),
    "price": torch.tensor([0.25, 0.0]),
}


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], env=QUICK, catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    assert command("register", "--task", TASK, "--home", home)["version"] == "v1"
    child = command(
        "compress", "--task", TASK, "--home", home, "--recipe", "prune", "--rate", "0.7", "--budget", "2%"
    )
    assert (child["version"], child["parent"], child["gate"]["passed"]) == ("v2", "v1", True)
    return Registry(Store(home))


def test_the_parent_scores_raw_rows_as_the_users_model_does(registry):
    expected = zoo.ranker().model(ENCODED).detach()
    assert np.allclose(Scorer.from_registry(registry, "v1").score_rows(RAW), expected, atol=1e-6)


def test_the_child_serves_raw_rows(registry):
    weights = registry.file(registry.manifest("v2"), WEIGHTS)
    slope, shift = Weights.read(weights).extras["calibration"].numpy()
    expected = expit(
        slope * logit(secateur.load(zoo.ClickModel(), weights)(ENCODED).detach().numpy()) + shift
    )
    with service(registry.store.home) as server:
        answer = httpx.post(f"{server.url}/v1/predict", json={"rows": RAW}, trust_env=False).json()
    assert answer["version"] == "v2"
    assert np.allclose(answer["scores"], expected, atol=1e-5)


def test_a_task_gets_the_compact_recipe_and_its_child_is_called_as_the_model_is():
    aliased = replace(zoo.FEATURES[0], vocabulary={"twin of u7": 7} | zoo.USERS)
    result = secateur.compress(
        replace(zoo.ranker(), schema=(aliased, *zoo.FEATURES[1:])),
        budget=0.01,
        effort=0.3,
        keep="*",
        teachers=0,
    )
    assert (result.recipe, result.gate.passed) == ("compact", True) and result.size_ratio > 8
    result.save("child.safetensors")
    scorer = secateur.Scorer(result.folder)
    rows = [RAW[0], RAW[1] | {"price": 0.0}]
    for model in (result.model, secateur.load(zoo.ClickModel(), "child.safetensors")):
        np.testing.assert_allclose(model(ENCODED).detach(), scorer.score(rows), atol=1e-5)
    assert np.ptp(scorer.score([RAW[0], RAW[0] | {"user": "twin of u7"}])) == 0
    scores, labels = zip(*((result.model(x).detach(), y) for x, y in zoo.ranker().test), strict=True)
    reached = auc(torch.cat(labels).numpy(), torch.cat(scores).numpy())
    assert reached == pytest.approx(result.gate.candidate["auc"], abs=1e-4)


def test_what_the_compact_form_cannot_express_falls_back_to_prune():
    result = secateur.compress(zoo.ordered_ranker(), budget=0.02, effort=0.1, trials=2)
    assert (result.recipe, result.gate.passed, type(result.model)) == ("prune", True, zoo.NewestItem)
    assert "so the recipe is prune" in result.outcome.notes[0]
    assert result.outcome.point.rate > 0


def test_a_tasks_units_and_weights_reach_the_stored_rows(tmp_path):
    def with_facts(loader):
        return [
            (x, y, {"w": 1 + 2 * y, "visit": [f"s{user // 2}" for user in x["user"].tolist()]})
            for x, y in loader
        ]

    task = replace(
        zoo.ranker(), **{name: with_facts(getattr(zoo.ranker(), name)) for name in ("train", "valid", "test")}
    )
    problem, splits = new_ranker(replace(task, unit="visit", weight="w"), tmp_path)
    test = splits.test.collect()
    assert (test[UNIT].n_unique(), len(set(problem.test.units))) == (16, 16)
    assert (test[WEIGHT] == 1 + 2 * test[LABEL]).all()
    by_column = new_ranker(replace(task, unit="user"), tmp_path)[1].test.collect()
    assert by_column[UNIT].drop_nulls().n_unique() == 30 and by_column[UNIT].has_nulls()
    for names, message in (({"unit": "device"}, "have no 'device'"), ({"weight": "visit"}, "finite numbers")):
        with pytest.raises(InputError, match=message):
            new_ranker(replace(task, **names), tmp_path)


def test_compare_ranks_every_criterion_and_registers_nothing(registry):
    before = len(registry.manifests())
    answer = command("compress", "--task", TASK, "--parent", "v1", "--compare", "--home", registry.store.home)
    assert {each["criterion"] for each in answer["criteria"]} == {
        "magnitude",
        "gradient",
        "l1",
        "l2",
        "entropy",
        "combined",
    }
    assert len({each["loss_after_cut"] for each in answer["criteria"]}) > 3
    assert len(registry.manifests()) == before


def test_a_manifest_alone_imports_nothing(registry):
    with pytest.raises(InputError, match=f"task: {TASK}"):
        jobs.compress(registry, registry.manifest("v1"), load_settings())


def test_retraining_learns_new_ids_and_drops_dead_ones_and_can_be_compressed(registry, tmp_path):
    parent = registry.manifest("v1")
    old = registry.splits(parent)
    renamed = (
        pl.col("user").replace({"u1": "ann", "u2": "bo"}),
        pl.col("item").replace({"102": "900", "<unknown>": "901"}),
        pl.col("history").str.replace_all("102", "900"),
    )
    new = replace(
        old, **{name: getattr(old, name).with_columns(renamed) for name in ("train", "valid", "test")}
    )
    settings = load_settings(task=TASK, compress={"rate": 0.5, "budget": 0.02, "effort": 0.2})
    (folder := tmp_path / "retrained").mkdir()
    fresh = registry.register(retrained_parent(registry, parent, settings, folder, new).description, folder)

    ids = vocabularies_in(
        registry.schema(fresh), Weights.read(registry.file(fresh, WEIGHTS)).extras["indices"]
    )
    assert (ids["user"]["ann"], ids["user"]["bo"], ids["user"]["u3"]) == (1, 2, 3) and "u1" not in ids["user"]
    assert ids["item"] == ids["history"] and (ids["item"]["900"], ids["item"]["901"]) == (2, 22)
    test = new.test.collect()
    stale = auc(test[LABEL].to_numpy(), Scorer.from_registry(registry, "v1").score_frame(test))
    assert fresh.parent is None and fresh.test["auc"] > stale

    child = jobs.compress(registry, fresh, settings, splits=new)
    assert child.gate.passed and child.parent == fresh.version and child.figures.size_ratio > 1.3


def test_a_modules_child_and_its_parent_are_refreshed(registry):
    rows = registry.splits(registry.manifest("v2")).train.collect()
    assert_follows_a_fall_in_clicks(registry, "v2", rows)


@pytest.mark.parametrize(
    ("user", "message"),
    [
        (Feature("user", ["u0", *zoo.USERS]), "Say which index an unseen id gets"),
        (Feature("user", {"u1": 1}), "index 2, which no id has"),
        (Feature("user", zoo.USERS | {"late": 31}), "no row for the highest"),
        (Feature("user", zoo.USERS, table="items"), "'items' is no nn.Embedding that looks up"),
        (Feature("visitor", zoo.USERS), "tied to 'visitor'"),
        (Feature("user", {**zoo.USERS, 1: 1, "1": 2}), "two indices"),
        (Feature("item", zoo.USERS, input="user"), "twice"),
    ],
)
def test_a_schema_that_does_not_fit_is_refused(user, message, tmp_path):
    with pytest.raises(InputError, match=message):
        new_ranker(replace(zoo.ranker(), schema=(user, *zoo.FEATURES[1:])), tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("zoo", "module:function"),
        ("nowhere:task", "cannot be imported"),
        ("tests.models.zoo:nothing", "no function"),
        ("tests.models.zoo:mlp", "returned a Sequential"),
    ],
)
def test_a_bad_task_name_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        command("register", "--task", name)


def test_a_built_in_ranker_takes_the_same_methods():
    Simulator(World(seed=0)).log(6000).write_parquet("clicks.parquet")
    Path("secateur.yaml").write_text("train: {hidden: [32, 16], max_epochs: 2}")
    command("train", "clicks.parquet", "--label", "click", "--arch", "dcnv2")
    child = command(
        "compress", "--method", "rigl", "--rate", "0.6", "--allocation", "equal", "--budget", "20%"
    )
    assert (
        child["size_ratio"] > 1.5
        and child["recipe"] == "prune"
        and "Method: rigl" in " ".join(child["notes"])
    )
    assert child["gate"]["candidate"]["auc"] > 0.9 * child["gate"]["parent"]["auc"]
    assert len(command("compress", "--compare", "--rate", "0.02", "--epochs", "0")["criteria"]) == 6
