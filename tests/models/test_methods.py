"""Every criterion with every method, below the export, which would take most of the time."""

import copy
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secateur import InputError
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.module.problem import tensor_problem
from secateur_compress.parents.module.wrappers import predict
from secateur_compress.pipeline.allocation import Allocator
from secateur_compress.recipes.prune import training
from secateur_compress.recipes.prune.criteria import choose, lowest
from secateur_compress.recipes.prune.evidence import Evidence
from secateur_compress.recipes.prune.groups import shrink
from secateur_compress.recipes.prune.plan import ALL_LAYERS
from secateur_compress.recipes.prune.subject import ModuleSubject
from secateur_core.settings import load_settings
from secateur_core.settings.pruning import CRITERIA_FOR
from tests.models import zoo

RESIDUAL_STREAM = {"transformer": ("embed",)}
PAIRS = [(method, criterion) for method, criteria in CRITERIA_FOR.items() for criterion in criteria]
each_model = pytest.mark.parametrize("architecture", zoo.ARCHITECTURES)


@cache
def problem_for(architecture):
    return tensor_problem(zoo.classifier(architecture), None)


def subject_for(architecture, rate=0.5, **prune):
    settings = load_settings(compress={"rate": rate}, prune={"allocation": "equal"} | prune)
    return ModuleSubject(problem_for(architecture), settings, Path())


def allocated(subject):
    layers = subject.layers()
    scan = {
        layer.name: {rate: subject.probe(layer.name, rate) for rate in layer.scan_rates[-2:]}
        for layer in layers
    }
    return Allocator(layers, scan, subject.cost).rates(subject.compress.rate)


def evidence_for(problem, wrapper):
    return Evidence(wrapper, problem.objective, list(islice(problem.train, 4)))


def accuracy(problem, wrapper):
    return float(
        (predict(wrapper, problem.valid.inputs, 2000).argmax(1) == problem.valid.target).float().mean()
    )


def parameters(model):
    return sum(weight.numel() for weight in model.parameters())


def zeros(model):
    return sum(int((weight == 0).sum()) for weight in model.parameters() if weight.ndim > 1)


@each_model
@pytest.mark.parametrize(("method", "criterion"), PAIRS)
def test_each_pairing_reaches_its_rate_and_keeps_working(architecture, method, criterion):
    subject = subject_for(architecture, method=method, criterion=criterion)
    problem, rates = subject.problem, allocated(subject)
    student, _ = subject.recovered(rates, 12)

    total = parameters(problem.wrapper)
    if method == "structured":
        reached = 1 - parameters(student) / total
        one_step_less = 1 - subject.cost({ALL_LAYERS: rates[ALL_LAYERS] - 1e-4})
        assert one_step_less < 0.5 <= reached
        assert reached == pytest.approx(1 - subject.cost(rates))
    else:
        assert abs(zeros(student) - subject.compress.rate * total) <= len(subject.plan.layers)
    assert accuracy(problem, student) > 0.9 * accuracy(problem, problem.wrapper)


@pytest.mark.parametrize(
    "prune",
    [
        *(
            {"method": method, "criterion": criterion}
            for method in CRITERIA_FOR
            for criterion in CRITERIA_FOR["structured"]
            if criterion not in CRITERIA_FOR[method]
        ),
        {"method": "structured", "pattern": "2:4"},
        {"method": "rigl", "pattern": "2:4"},
        {"method": "structured", "allocation": "global"},
        {"pattern": "4:4"},
    ],
    ids=str,
)
def test_a_senseless_pairing_is_refused_by_name(prune):
    with pytest.raises(InputError) as refusal:
        load_settings(prune=prune)
    assert all(repr(value) in str(refusal.value) for value in prune.values())


@each_model
def test_a_shrunk_model_equals_its_masked_form(architecture):
    # LayerNorm takes its mean over the units, so the stream that it normalises has no masked form.
    subject = subject_for(architecture, protect=RESIDUAL_STREAM.get(architecture, ()))
    problem, groups = subject.problem, subject.plan.groups
    shrunk, masked = copy.deepcopy(problem.wrapper), copy.deepcopy(problem.wrapper)
    kept = subject.plan.pruner(shrunk.model).choose({ALL_LAYERS: 0.5}, evidence_for(problem, shrunk))
    shrink(shrunk.model, groups, kept)
    for group in (group for group in groups if group.name in kept):
        for part in group.having("consumer"):
            gone = (part.unit_of >= 0) & ~torch.isin(part.unit_of, kept[group.name])
            masked.model.get_parameter(part.tensor).data.index_fill_(part.axis, gone.nonzero()[:, 0], 0)

    outputs = [predict(model, problem.valid.inputs, 2000) for model in (shrunk, masked, problem.wrapper)]
    assert len(kept) == {"mlp": 2, "cnn": 4, "transformer": 2}[architecture]
    assert parameters(shrunk) < 0.7 * parameters(masked)
    assert torch.allclose(outputs[0], outputs[1], atol=1e-4)
    assert not torch.allclose(outputs[0], outputs[2], atol=0.1)


@pytest.mark.parametrize("criterion", CRITERIA_FOR["structured"])
@pytest.mark.parametrize(
    ("architecture", "layer", "useless", "incoming", "places", "reader"),
    [
        ("mlp", "3", [5, 17, 40], ["3"], [5, 17, 40], "5"),
        ("cnn", "inner.0", [2, 20], ["inner.0", "depthwise"], [2, 20], "outer"),
        ("transformer", "self_attn", [3], ["q_proj", "k_proj", "v_proj"], [12, 13, 14, 15], "out_proj"),
    ],
)
def test_each_criterion_finds_planted_units(
    criterion, architecture, layer, useless, incoming, places, reader
):
    subject = subject_for(architecture, criterion=criterion, round_to=1)
    planted = copy.deepcopy(subject.problem.wrapper)
    modules = {
        name.removeprefix("encoder.layers.0.self_attn."): each for name, each in planted.model.named_modules()
    }
    for name in incoming:
        modules[name].weight.data[places] *= 1e-4
    modules[reader].weight.data[:, places] *= 1e-4
    group = next(group for group in subject.plan.groups if group.name.endswith(layer))
    # Training may leave a unit dead by itself, so a few more than the planted ones may go.
    rate = (len(useless) + len(group.units) // 12) / len(group.units)

    kept = subject.plan.pruner(planted.model).choose(
        {group.name: rate}, evidence_for(subject.problem, planted)
    )
    assert not set(useless) & set(kept[group.name].tolist())


@pytest.mark.parametrize("criterion", CRITERIA_FOR["unstructured"])
def test_each_criterion_finds_planted_weights(criterion):
    subject = subject_for("mlp", method="unstructured", criterion=criterion)
    planted = copy.deepcopy(subject.problem.wrapper)
    planted.model[0].weight.data[7] *= 1e-6
    pruner = subject.plan.pruner(planted.model)
    pruner.cut({"0": 1 / 64}, evidence_for(subject.problem, planted))
    assert (pruner.masks["0.weight"] == 0).nonzero()[:, 0].tolist() == [7] * 16


def test_a_copied_neuron_is_absorbed_by_its_twin():
    subject = subject_for("mlp", criterion="magnitude", round_to=1)
    twinned = copy.deepcopy(subject.problem.wrapper)
    hidden, head = twinned.model[3], twinned.model[5]
    busiest = int(evidence_for(subject.problem, twinned).activations["5"].std(0).argmax())
    twin = (busiest + 1) % 48
    hidden.weight.data[twin], hidden.bias.data[twin] = (
        0.2 * hidden.weight[busiest],
        0.2 * hidden.bias[busiest],
    )
    head.weight.data[:, twin] = 0.1
    before = predict(twinned, subject.problem.valid.inputs, 2000)
    subject.plan.pruner(twinned.model).cut({"3": 1 / 48}, evidence_for(subject.problem, twinned))
    assert hidden.out_features == 47
    assert torch.allclose(predict(twinned, subject.problem.valid.inputs, 2000), before, atol=0.01)


def masks_by_step(subject, monkeypatch):
    seen, kind = [], type(subject.plan.pruner(subject.problem.wrapper.model))
    after_step = kind.after_step

    def recorded(pruner):
        after_step(pruner)
        assert all(not pruner._weights[name][mask == 0].any() for name, mask in pruner.masks.items())
        seen.append(torch.cat([mask.flatten() for mask in pruner.masks.values()]))

    monkeypatch.setattr(kind, "after_step", recorded)
    student, _ = subject.recovered(allocated(subject), 20)
    return student, torch.stack(seen)


@each_model
@pytest.mark.parametrize("method", ["unstructured", "rigl", "sr-ste"])
def test_only_rigl_and_sr_ste_move_their_masks_and_sparsity_stays(architecture, method, monkeypatch):
    subject = subject_for(architecture, method=method, schedule="one-shot", learning_rate=0.01)
    _, masks = masks_by_step(subject, monkeypatch)
    assert len(masks.sum(1).unique()) == 1
    moved = float((masks[0] != masks[-1]).float().mean())
    assert moved == 0 if method == "unstructured" else moved > 0.01


def test_a_gradual_schedule_cuts_in_steps_and_never_takes_a_cut_back(monkeypatch):
    _, masks = masks_by_step(subject_for("mlp", method="unstructured"), monkeypatch)
    assert len(masks.sum(1).unique()) == 6
    assert (masks.diff(dim=0) <= 0).all()


@each_model
@pytest.mark.parametrize(
    "prune", [{"pattern": "2:4"}, {"pattern": "1:4", "criterion": "combined"}, {"method": "sr-ste"}], ids=str
)
def test_a_pattern_holds_in_every_block_along_the_inputs(architecture, prune):
    subject = subject_for(architecture, rate=None, **prune)
    student, _ = subject.recovered(allocated(subject), 6)
    for name, layer in subject.plan.layer_of.items():
        weight = student.model.get_parameter(name)
        if weight.shape[1] % 4:
            assert "no multiple of 4" in layer.note and weight.all()
        else:
            assert ((weight.unflatten(1, (-1, 4)) != 0).sum(2) == int(prune.get("pattern", "2")[0])).all()


@pytest.mark.parametrize(
    ("method", "allocation"),
    [
        ("structured", "sensitivity"),
        ("structured", "equal"),
        ("unstructured", "sensitivity"),
        ("unstructured", "equal"),
        ("unstructured", "global"),
    ],
)
def test_protection_and_limits_hold_under_every_allocation(method, allocation):
    limits = {"protect": ["stem"], "limits": {"inn*": 0.25}}
    subject = subject_for("cnn", rate=0.4, method=method, allocation=allocation, **limits)
    student, pruner = subject.recovered(allocated(subject), 0)
    assert torch.equal(student.model.stem[0].weight, subject.problem.wrapper.model.stem[0].weight)
    assert pruner.reached().get("inner.0", 0) <= 0.25
    assert (
        0.4
        <= pruner.removed() / parameters(subject.problem.wrapper)
        < (0.5 if method == "structured" else 0.401)
    )


def test_one_threshold_cuts_the_smallest_weights_of_the_whole_model():
    subject = subject_for("mlp", method="unstructured", criterion="magnitude", allocation="global")
    student, _ = subject.recovered(allocated(subject), 0)
    before, after = (
        torch.cat([each.detach().abs().flatten() for each in model.parameters() if each.ndim > 1])
        for model in (subject.problem.wrapper, student)
    )
    assert before[after == 0].max() <= before[after != 0].min()


def test_a_misspelt_layer_or_a_rate_out_of_reach_is_refused():
    with pytest.raises(InputError, match=r"named 'stme'.*stem\.0"):
        subject_for("cnn", protect=["stme"])
    with pytest.raises(InputError, match="out of reach"):
        allocated(subject_for("cnn", rate=0.9, protect=["merge", "stem"]))


@pytest.mark.parametrize("method", CRITERIA_FOR)
def test_an_interrupted_recovery_goes_on_from_its_checkpoint(method, tmp_path, monkeypatch):
    subject = subject_for("cnn", method=method, checkpoint_seconds=0, recovery="finetune")
    rates, path, loss, steps = allocated(subject), tmp_path / "checkpoint", training._loss, []

    def interrupted_once(*arguments):
        steps.append(None)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(training, "_loss", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        subject.recovered(rates, 16, checkpoint=path)
    assert int(Weights.read(path).extras["step"]) == 3
    student, pruner = subject.recovered(rates, 16, checkpoint=path)
    assert len(steps) == 16 + 1
    assert pruner.removed() / parameters(subject.problem.wrapper) == pytest.approx(1 - subject.cost(rates))
    assert accuracy(subject.problem, student) > 0.9
    path.write_bytes(path.read_bytes()[:100])
    subject.recovered(rates, 2, checkpoint=path)
    assert len(steps) == 16 + 1 + 2


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0]), min_size=1, max_size=40), st.data())
def test_ties_do_not_change_how_many_go(values, data):
    scores, count = np.array(values), data.draw(st.integers(0, len(values)))
    gone = lowest(scores, count)
    assert gone.sum() == count
    assert scores[gone].max(initial=0) <= scores[~gone].min(initial=2)


def test_combined_cuts_by_magnitude_then_gradient_and_entropy_vetoes():
    scores = {
        "magnitude": np.array([0.0, 1, 2, 3, 4, 5, 6, 7]),
        "gradient": np.array([0.0, 7, 6, 5, 4, 3, 2, 1]),
        "entropy": np.array([9.0, 0, 0, 9, 0, 0, 0, 0]),
    }
    assert choose("combined", scores.__getitem__, 4, units=True).nonzero()[0].tolist() == [1, 2, 6, 7]
