"""Rankers from DeepCTR-Torch and torch-rechub, as a team that uses those libraries would hand them over.

Each function is a task for `--task`. BENCH_DATA names the data, and BENCH_CACHE keeps the trained weights.
"""

import copy
import os
import sys
import types
from pathlib import Path

import torch
from torch import nn

import secateur
from bench.parents import logs
from secateur_core.quality.metrics import auc

BATCH = 2048


def frames(name: str) -> logs.Frames:
    return (logs.movie_histories if name == "din" else logs.frappe)(Path(os.environ["BENCH_DATA"]))


def xdeepfm() -> secateur.Task:
    return _deepctr("xdeepfm", "xDeepFM", epochs=6)


def autoint() -> secateur.Task:
    return _deepctr("autoint", "AutoInt", epochs=10)


def _deepctr(name: str, architecture: str, epochs: int) -> secateur.Task:
    """The library's default layers, with vectors of 10."""
    # Importing the library would otherwise ask PyPI for its newest version.
    sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch import inputs, models

    rows = frames(name)
    vocabularies = {column.name: logs.vocabulary(column) for column in rows[0].drop("label")}
    loaders = [
        logs.batches(each, vocabularies, 0, BATCH, lambda x: torch.stack(list(x.values()), 1).float())
        for each in rows[:3]
    ]
    columns = [inputs.SparseFeat(column, len(ids) + 1, 10) for column, ids in vocabularies.items()]
    model = getattr(models, architecture)(columns, columns, dnn_dropout=0.2, dnn_use_bn=True)
    schema = [
        secateur.Feature(
            column, ids, table=[f"embedding_dict.{column}", f"linear_model.embedding_dict.{column}"]
        )
        for column, ids in vocabularies.items()
    ]
    return secateur.Task(_trained(name, model, loaders, epochs, 0.05), *loaders, "auc", schema)


def deepfm() -> secateur.Task:
    """With the sizes of the BARS benchmark."""
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.ranking import DeepFM

    rows = frames("deepfm")
    vocabularies = {column.name: logs.vocabulary(column) for column in rows[0].drop("label")}
    loaders = [logs.batches(each, vocabularies, 0, BATCH, dict) for each in rows[:3]]
    torch.manual_seed(0)
    features = [SparseFeature(column, len(ids) + 1, 10) for column, ids in vocabularies.items()]
    model = DeepFM(features, features, {"dims": [400, 400, 400], "dropout": 0.2, "activation": "relu"})
    schema = [
        secateur.Feature(column, ids, table=f"embedding.embed_dict.{column}")
        for column, ids in vocabularies.items()
    ]
    return secateur.Task(_trained("deepfm", model, loaders, 12, 0.05), *loaders, "auc", schema)


def din() -> secateur.Task:
    """Vectors of 8, and layers of 256 and 128 in both the attention and the last MLP."""
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIN

    rows = frames("din")
    # Ids seen once share the unknown index, which trains its row.
    vocabularies = {
        name: logs.vocabulary(rows[0][name], 2, least=2) for name in ("user_id", "genre", "movie_id")
    }
    torch.manual_seed(0)
    *profile, target = (SparseFeature(column, len(ids) + 2, 8) for column, ids in vocabularies.items())
    history = SequenceFeature("history", target.vocab_size, 8, pooling="concat", shared_with="movie_id")
    model = DIN(profile, [history], [target], {"dims": [256, 128]}, {"dims": [256, 128]})
    schema = [
        secateur.Feature(column, ids, unknown=1, table=f"embedding.embed_dict.{column}")
        for column, ids in vocabularies.items()
    ]
    films = vocabularies["history"] = vocabularies["movie_id"]
    schema.append(secateur.Feature("history", films, unknown=1, table=schema[-1].table, width=logs.HISTORY))
    loaders = [logs.batches(each, vocabularies, 1, 512, dict) for each in rows[:3]]
    return secateur.Task(_trained("din", model, loaders, 2, 1e-3), *loaders, "auc", schema)


def _trained(name: str, model: nn.Module, loaders: list, epochs: int, table_decay: float) -> nn.Module:
    """One cycle of the learning rate, keeping the epoch that validates best."""
    path = Path(os.environ["BENCH_CACHE"], f"{name}.safetensors")
    if path.exists():
        return secateur.load(model, path)
    train, valid, _ = loaders
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    groups = [
        {
            "params": [each for each in model.parameters() if (id(each) in tables) == is_table],
            "weight_decay": table_decay * is_table,
        }
        for is_table in (True, False)
    ]
    optimiser = torch.optim.Adam(groups, fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=epochs * len(train), pct_start=0.1, cycle_momentum=False
    )
    best, best_auc = model, 0.0
    for _ in range(epochs):
        model.train()
        for index in torch.randperm(len(train)):
            inputs, labels = train[index]
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy(model(inputs).flatten(), labels.float()).backward()
            optimiser.step()
            cycle.step()
        with torch.no_grad():
            scores = torch.cat([model.eval()(inputs).flatten() for inputs, _ in valid])
        found = auc(torch.cat([labels for _, labels in valid]).numpy(), scores.numpy())
        print(f"{name}: validation AUC {found:.4f}", file=sys.stderr)
        if found > best_auc:
            best, best_auc = copy.deepcopy(model), found
    secateur.save(best, path)
    return best
