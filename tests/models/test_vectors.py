"""Dense vectors: in a user's own ranker, and too long to be read value by value."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit, logit
from torch import nn

import secateur
from secateur_compress.parents.built_in.parent import train_built_in
from secateur_core.logs.splitting import load_splits
from secateur_core.settings import load_settings

QUICK = {"effort": 0.1, "teachers": 0, "rate": 0.8, "budget": 0.05}


class Looks(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.users, self.out = nn.Embedding(6, 1), nn.Linear(width, 1)
        self.deep = nn.Sequential(
            nn.Linear(width, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)
        )
        nn.init.normal_(self.out.weight, std=2 / width**0.5)

    def forward(self, batch):
        return (self.users(batch["user"]) + self.out(batch["emb"]) + self.deep(batch["emb"]))[:, 0]


@pytest.mark.parametrize(("width", "recipe"), [(5, "compact"), (130, "compact"), (5, "prune")])
def test_a_task_with_a_vector_is_served_from_raw_rows(width, recipe, tmp_path):
    torch.manual_seed(0)
    model, inputs = Looks(width), {"user": torch.randint(1, 6, (12_000,)), "emb": torch.randn(12_000, width)}
    labels = torch.bernoulli(model(inputs).detach().sigmoid())
    parts = (slice(9_000), slice(9_000, 10_500), slice(10_500, None))
    loaders = [[({name: each[part] for name, each in inputs.items()}, labels[part])] for part in parts]
    schema = [
        secateur.Feature("emb", width=width),
        secateur.Feature("user", {f"u{n}": n for n in range(1, 6)}),
    ]
    result = secateur.compress(
        secateur.Task(model, *loaders, "auc", schema), recipe=recipe, out=tmp_path, **QUICK
    )
    assert result.gate.passed and result.outcome.point.rate > 0
    some = {name: each[:200] for name, each in inputs.items()}
    rows = [
        {"user": f"u{user}", "emb": emb}
        for user, emb in zip(*(each.tolist() for each in some.values()), strict=True)
    ]
    scorer, own = secateur.Scorer(result.folder), result.model(some).detach().numpy()
    scores = scorer.score(rows)
    assert scorer.score(pl.DataFrame(rows)) == pytest.approx(scores, abs=1e-6)
    # A model that is pruned in place keeps its class, so only the graph has its calibration.
    slope, shift = np.polyfit(own, logit(scores), 1) if recipe == "prune" else (1, 0)
    assert scores == pytest.approx(expit(slope * own + shift), abs=1e-4)


def test_a_vector_and_an_age_teach_as_much_as_plain_columns_do(tmp_path):
    random = np.random.default_rng(0)
    looks, ages, now = (
        random.normal(size=(6_000, 3)),
        random.integers(900, size=6_000),
        1_770_000_000 + 9_000 * np.arange(6_000),
    )
    clicks = random.random(6_000) < expit(looks @ [1.5, -1, 0] + 2 - ages / 200)
    logs = (
        {"ts": now, "emb": looks.tolist(), "release_date": now - 86_400 * ages},
        {"ts": now, "age": ages} | dict(zip("abc", looks.T, strict=True)),
    )
    settings = load_settings(data={"label": "click"}, train={"hidden": [16], "max_epochs": 8})
    found = []
    for number, columns in enumerate(logs):
        splits = load_splits(pl.DataFrame(columns | {"click": clicks}), settings.data, tmp_path / str(number))
        found.append(train_built_in(splits, settings.train, tmp_path / str(number)).description.test["auc"])
    assert found[0] > 0.85 and found[0] == pytest.approx(found[1], abs=0.01)
