"""`secateur.compress`, from a user's model to the exported file."""

import copy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import secateur
from secateur import InputError
from secateur_compress.parents.module.problem import tensor_problem
from secateur_compress.pipeline.latency import read_sample
from secateur_compress.recipes.prune import subject
from secateur_core.home.registry import Registry
from secateur_core.home.store import Store
from secateur_core.runtime import open_session
from secateur_core.settings import load_settings
from tests.models import zoo


def agrees_with_torch(result):
    sample = read_sample(result.onnx_path.parent)
    with torch.no_grad():
        expected = result.model(torch.from_numpy(sample["input"]))
    return np.allclose(open_session(result.onnx_path).run(None, sample)[0], expected, atol=1e-4)


def test_importing_secateur_loads_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import secateur, sys; assert 'torch' not in sys.modules"], check=True
    )


def test_a_search_resumes_and_its_result_can_be_copied_saved_and_registered(monkeypatch):
    task, trial, tried = zoo.classifier(), subject.ModuleSubject.trial, []
    model = copy.deepcopy(task.model).train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def interrupted_once(self, rates, start, folder, final):
        tried.append(folder.name)
        if len(tried) == 3:
            raise KeyboardInterrupt
        return trial(self, rates, start, folder, final)

    def run():
        return secateur.compress(
            model, train=task.train, valid=task.valid, test=task.test, budget=0.02, trials=1, effort=0.2
        )

    monkeypatch.setattr(subject.ModuleSubject, "trial", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run()
    result = copy.deepcopy(run())
    assert tried[3] == tried[2]
    assert len(set(tried)) == len(tried) - 1

    assert model.training and all(map(torch.equal, before.values(), model.state_dict().values()))
    assert torch.equal(random_state, torch.get_rng_state())
    assert result.gate.passed and result.size_ratio > 2 and agrees_with_torch(result)
    result.save("pruned.safetensors")
    loaded, inputs = secateur.load(zoo.mlp(), "pruned.safetensors"), task.test[0][0]
    assert repr(loaded) == repr(result.model) != repr(model)
    assert torch.equal(loaded(inputs), result.model(inputs))

    versions = [result.register("home", "blobs") for _ in range(2)]
    assert [(each.version, each.parent, each.kind) for each in versions] == [
        ("v2", "v1", "tensor"),
        ("v3", "v1", "tensor"),
    ]
    assert (
        Registry(Store("home"), "blobs").file(versions[0], "model.onnx").read_bytes()
        == result.onnx_path.read_bytes()
    )


def test_a_transformer_loses_heads_and_exports():
    result = secateur.compress(
        zoo.classifier("transformer"), rate=0.5, allocation="equal", protect=["embed"], effort=0.05
    )
    assert result.model.encoder.layers[0].self_attn.num_heads < 6
    assert agrees_with_torch(result)
    assert result.outcome.rates["embed"] == 0


def test_sparse_files_really_shrink_and_small_maps_become_products():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 96, 3, 2, 1), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(96, 768), nn.ReLU(), nn.Linear(768, zoo.CLASSES))
    task = zoo.classifier()
    task = replace(task, model=zoo.fit(model, task.train, nn.functional.cross_entropy, 1))
    result = secateur.compress(task, method="unstructured", allocation="global", rate=0.9, effort=0.05)
    folder = result.onnx_path.parent
    dense, sparse = (
        (each / "weights.safetensors").stat().st_size for each in (folder.with_name("parent"), folder)
    )
    assert dense / sparse > 5 and result.size_ratio > 5
    assert agrees_with_torch(result) and b"Conv" not in result.onnx_path.read_bytes()
    assert "do not make it faster" in result.report_path.read_text()


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, left, right):
        return {"hidden": left, "logits": self.layers(torch.cat([left, right], 1))}


def regression(form):
    def batches(seed):
        return [
            (form(x[:, :6], x[:, 6:]), x[:, :9].sum(1) + torch.randn(len(x))) for x, _ in zoo.blobs(600, seed)
        ]

    torch.manual_seed(0)
    model, rows = TwoInputs(), [(x, x[:, :9].sum(1, keepdim=True)) for x, _ in zoo.blobs(2000, 0)]
    zoo.fit(model.layers, rows, nn.functional.mse_loss, 4)
    return secateur.Task(model, batches(1), batches(2), batches(3), negative_error)


def negative_error(outputs, targets):
    return -(outputs[:, 0] - targets).square().mean()


@pytest.mark.parametrize(
    ("form", "names"),
    [
        (lambda left, right: (left, right), ["input_0", "input_1"]),
        (lambda left, right: {"right": right, "left": left}, ["right", "left"]),
    ],
)
def test_tuple_and_dict_inputs_with_a_metric_of_ones_own(form, names):
    result = secateur.compress(regression(form), rate=0.95, round_to=1, criterion="magnitude", epochs=0)
    assert [each.name for each in open_session(result.onnx_path).get_inputs()] == names
    parent, candidate = result.gate.parent["negative_error"], result.gate.candidate["negative_error"]
    assert candidate < parent < 0
    assert result.gate.loss == pytest.approx((parent - candidate) / -parent) and not result.gate.passed
    assert "Not certified" in result.report_path.read_text()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(16, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


def branching(x):
    return x if x.sum() > 0 else -x


class Unread:
    def __iter__(self):
        raise AssertionError("The training rows were read.")


@pytest.mark.parametrize(
    ("function", "named"),
    [(torch.special.i0e, "i0e"), (branching, r"x\.sum\(\) > 0")],
)
def test_a_model_that_cannot_be_exported_fails_before_any_training(function, named):
    with pytest.raises(InputError, match=f"cannot be exported.*{named}"):
        secateur.compress(replace(zoo.classifier(), model=Calling(function), train=Unread()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": iter(zoo.blobs(200, 0))}, "more than once"),
        ({"test": []}, "no batches"),
        ({"test": zoo.blobs(20, 0)}, "has 20 rows"),
        ({"valid": [x for x, _ in zoo.blobs(200, 0)]}, "pairs of"),
        ({"valid": [(x[:, :3], y) for x, y in zoo.blobs(200, 0)]}, "fails on the first validation batch"),
        ({"valid": [(x, y + 1) for x, y in zoo.blobs(200, 0)]}, "Number them from 0"),
        ({"valid": [({"x": ["a"]}, torch.ones(1))]}, "input 'x' is a list"),
        ({"metric": "f1"}, "Got 'f1'"),
        ({"metric": "auc"}, "two classes"),
        ({"metric": nn.functional.cross_entropy}, "return its negative"),
        ({"model": zoo.mlp().half()}, "float16"),
        ({"model": "model.pt"}, "has to be a torch.nn.Module"),
    ],
)
def test_a_bad_task_is_refused_with_its_cause(changes, message):
    with pytest.raises(InputError, match=message):
        tensor_problem(replace(zoo.classifier(), **changes), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"critrion": "l2"}, "no option 'critrion'"),
        ({"rate": 50}, "compress.rate"),
        ({"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        secateur.compress(zoo.classifier(), **options)


def test_a_model_with_no_units_to_lose_is_pointed_to_another_method():
    task = replace(zoo.classifier(), model=Calling(torch.tanh))
    with pytest.raises(InputError, match=r"'unstructured'\. layer: Its units make up the model's output"):
        subject.ModuleSubject(tensor_problem(task, None), load_settings(), Path())
