"""torch-rechub's DeepFM and WideDeep on Frappe, as a team that uses that library would hand them over."""

import os
from pathlib import Path

import polars as pl
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import secateur
from secateur_core.quality.metrics import auc

BATCH, EPOCHS = 4096, 20
MLP = {"dims": [400, 400, 400], "dropout": 0.2, "activation": "relu"}


def read(data: Path, split: str) -> pl.DataFrame:
    return pl.read_csv(data / "frappe" / f"{split}.csv.gz")


def task(architecture: str, data: Path, cache: Path) -> secateur.Task:
    from torch_rechub.basic.features import SparseFeature
    from torch_rechub.models.ranking import DeepFM, WideDeep

    frames = [
        read(data, split).sample(fraction=1, shuffle=True, seed=0) for split in ("train", "valid", "test")
    ]
    vocabularies = {
        name: {raw: index for index, raw in enumerate(frames[0][name].unique().sort(), 1)}
        for name in frames[0].drop("label").columns
    }
    train, valid, test = (batches(frame, vocabularies) for frame in frames)
    torch.manual_seed(0)
    features = [SparseFeature(name, len(ids) + 1, 10) for name, ids in vocabularies.items()]
    model = {"deepfm": DeepFM, "widedeep": WideDeep}[architecture](features, features, MLP)
    path = cache / f"rechub-{architecture}.safetensors"
    if not path.exists():
        _train(model, train, valid)
        save_file(model.state_dict(), path)
    model.load_state_dict(load_file(path))
    schema = [
        secateur.Feature(name, ids, table=f"embedding.embed_dict.{name}")
        for name, ids in vocabularies.items()
    ]
    return secateur.Task(model.eval(), train, valid, test, "auc", schema)


def deepfm() -> secateur.Task:
    """For `--task bench.models.rechub:deepfm`."""
    return task("deepfm", Path(os.environ["BENCH_DATA"]), Path(os.environ["BENCH_CACHE"]))


def batches(frame: pl.DataFrame, vocabularies: dict[str, dict[int, int]]) -> list:
    encoded = frame.with_columns(
        pl.col(name).replace_strict(ids, default=0) for name, ids in vocabularies.items()
    )
    return [
        (
            {name: torch.tensor(part[name].to_numpy()) for name in vocabularies},
            torch.tensor(part["label"].to_numpy()),
        )
        for part in encoded.iter_slices(BATCH)
    ]


def _train(model: nn.Module, train: list, valid: list) -> None:
    """The BARS settings, with one cycle of the learning rate."""
    tables = list(model.embedding.parameters())
    others = [weight for name, weight in model.named_parameters() if not name.startswith("embedding.")]
    optimiser = torch.optim.Adam([{"params": tables, "weight_decay": 0.05}, {"params": others}], fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=EPOCHS * len(train), pct_start=0.1, cycle_momentum=False
    )
    with model.mlp.register_forward_hook(lambda module, inputs, logits: logits.float()):
        for _ in range(EPOCHS):
            for index in torch.randperm(len(train)):
                inputs, labels = train[index]
                with torch.autocast("cpu", torch.bfloat16):
                    scores = model(inputs)
                optimiser.zero_grad()
                nn.functional.binary_cross_entropy(scores, labels.float()).backward()
                optimiser.step()
                cycle.step()
    with torch.no_grad():
        scores = torch.cat([model.eval()(inputs) for inputs, _ in valid])
    print(f"Validation AUC {auc(torch.cat([labels for _, labels in valid]).numpy(), scores.numpy()):.4f}")
