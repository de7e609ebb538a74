"""Accuracy, AUC and users' own metrics, each with the sampling error that the gate needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from secateur_compress.gate import verdicts
from secateur_compress.parents.module.batches import Rows
from secateur_compress.parents.module.objective import IGNORED, Objective
from secateur_compress.parents.module.task import Metric
from secateur_core.errors import InputError
from secateur_core.home.manifest import Verdict
from secateur_core.quality.metrics import Estimate, auc_estimate, mean_estimate

_JACKKNIFE_BLOCKS = 40


def metric_name(metric: Metric) -> str:
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", "")
    return name if name.isidentifier() else "metric"


def estimate(metric: Metric, objective: Objective, output: Tensor, rows: Rows) -> Estimate:
    if callable(metric):
        return _own_estimate(metric, output, rows)
    weights = np.ones(len(rows)) if rows.weight is None else rows.weight.numpy()
    if metric == "auc":
        return auc_estimate(*_binary(objective, output, rows), weights)
    logits = objective.logits(output)
    labels = objective.labels(logits, rows.target)
    guesses = logits.argmax(-1) if objective.kind == "classes" else logits > 0
    right, labelled = (each.reshape(len(rows), -1).sum(1) for each in (guesses == labels, labels != IGNORED))
    return mean_estimate((right / labelled.clamp(min=1)).double().numpy(), labelled.numpy() * weights)


def _binary(objective: Objective, output: Tensor, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """A label and a logit for each row."""
    logits = objective.logits(output)
    scores = logits.diff() if objective.kind == "classes" else logits
    return objective.labels(logits, rows.target).flatten().numpy(), scores.flatten().double().numpy()


def _own_estimate(metric: Callable[[Tensor, Tensor], Any], output: Tensor, rows: Rows) -> Estimate:
    target = rows.target
    values = np.asarray(metric(output, target), np.float64).ravel()
    if len(values) == len(target):
        return mean_estimate(values, rows.outcomes.weights)
    if len(values) != 1:
        raise InputError(f"The metric returned {len(values)} values. Return one, or one for each row.")
    if rows.weight is not None:
        raise InputError(
            "With weights, the metric has to return a value for each row, so that they can apply."
        )
    blocks = _blocks(rows)
    kept = (torch.from_numpy(blocks != block) for block in range(blocks.max() + 1))
    without = np.array([float(metric(output[some], target[some])) for some in kept])
    shares = (without.mean() - without) * (1 - 1 / len(without))
    return Estimate(float(values[0]), (shares / np.bincount(blocks))[blocks])


def _blocks(rows: Rows) -> np.ndarray:
    """A unit's rows share a block."""
    units = np.arange(len(rows)) if rows.units is None else np.unique(rows.units, return_inverse=True)[1]
    return np.random.default_rng(0).permutation(units.max() + 1)[units] % _JACKKNIFE_BLOCKS


def check_metric(metric: Metric, objective: Objective, output: Tensor, rows: Rows) -> None:
    """Refuse a metric that the gate could not use on this parent, or would read upside down."""
    if not callable(metric):
        if metric not in ("accuracy", "auc"):
            raise InputError(f"The metric is 'accuracy', 'auc' or a function. Got {metric!r}.")
        if objective.kind == "values":
            raise InputError(f"The metric {metric} needs classes as targets. Give a function as the metric.")
        if metric == "auc" and output.numel() != len(rows) * (2 if objective.kind == "classes" else 1):
            raise InputError("The metric auc needs two classes, and one label for each row.")
    if rows.units is not None and len(np.unique(rows.units)) < 2:
        raise InputError("All validation rows have the same unit, so no interval can be measured.")
    value = estimate(metric, objective, output, rows).value
    if not np.isfinite(value) or value == 0:
        raise InputError(
            f"The model's {metric_name(metric)} on the validation rows is {value}, so no relative loss can "
            "be measured. Check that the model is trained and that the rows hold every class."
        )
    if callable(metric):
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        shuffled = float(np.mean(np.asarray(metric(output[order], rows.target), np.float64)))
        if shuffled > value:
            raise InputError(
                f"Higher has to be better, but {metric_name(metric)} gives the model {value:.4g} and "
                f"shuffled outputs {shuffled:.4g}. If it is an error or a loss, return its negative."
            )


def judge(
    metric: Metric, objective: Objective, parent: Tensor, candidate: Tensor, rows: Rows, budget: float
) -> Verdict:
    if metric == "auc":
        (labels, ours), (_, theirs) = (_binary(objective, output, rows) for output in (parent, candidate))
        outcomes = replace(rows.outcomes, labels=labels)
        return verdicts.judge_order(outcomes, expit(ours), expit(theirs), budget)
    name = metric_name(metric)
    before, after = (estimate(metric, objective, output, rows) for output in (parent, candidate))
    figures = {"parent": {name: before.value}, "candidate": {name: after.value}}
    if before.value < 0:
        # For a negated error, 1 − candidate / parent has the wrong sign. Use (parent − candidate) / |parent|.
        after = Estimate(after.value - 2 * before.value, after.influence - 2 * before.influence)
        before = Estimate(-before.value, -before.influence)
    verdict = verdicts.judge(before, after, budget, name, _blocks(rows) if callable(metric) else rows.units)
    # By the rule of three, n rows that show no difference still allow a rate of 3 / n.
    draws = len(rows) if rows.units is None else len(np.unique(rows.units))
    floor = verdict.loss + 3 / draws
    if metric == "accuracy" and floor > verdict.upper_bound and not _same(parent, candidate):
        reason = (
            f"With {draws:,} {'rows' if rows.units is None else 'units'}, the loss of accuracy may be as "
            f"high as {floor:.3%}."
        )
        verdict = verdict.model_copy(
            update={"upper_bound": floor, "passed": floor <= budget, "reason": reason}
        )
    return verdict.model_copy(update=figures)


def _same(parent: Tensor, candidate: Tensor) -> bool:
    return bool((parent - candidate).abs().max() <= 1e-4 * parent.abs().max())
