import numpy as np
import pytest
import torch

from secateur_compress.parents.module.batches import Rows
from secateur_compress.parents.module.metrics import estimate, judge
from secateur_compress.parents.module.objective import Objective, infer_objective

CLASSES = Objective("classes")


def noisy(rows):
    torch.manual_seed(0)
    labels = torch.randint(2, (rows,))
    parent = torch.eye(2)[labels] + 0.6 * torch.randn(rows, 2)
    return parent, parent + 0.2 * torch.randn(rows, 2), Rows((), labels)


def test_the_bound_of_a_users_metric_matches_that_of_the_same_built_in_one():
    parent, candidate, rows = noisy(20_000)
    built_in, own = (
        judge(metric, CLASSES, parent, candidate, rows, 0.01)
        for metric in ("accuracy", lambda outputs, targets: (outputs.argmax(1) == targets).double().mean())
    )
    assert own.loss == pytest.approx(built_in.loss)
    assert own.upper_bound - own.loss == pytest.approx(built_in.upper_bound - built_in.loss, rel=0.3)


def test_a_few_rows_without_a_difference_certify_only_the_parent_itself():
    parent, _, rows = noisy(100)
    assert judge("accuracy", CLASSES, parent, parent, rows, 0.01).passed
    assert not judge("accuracy", CLASSES, parent, 1.1 * parent, rows, 0.01).passed


@pytest.mark.parametrize("metric", ["accuracy", "auc"])
def test_every_way_to_write_two_classes_gives_the_same_figure(metric):
    logits, _, rows = noisy(500)
    labels, margin = rows.target, logits.diff()
    forms = [
        (logits, labels),
        (logits.softmax(1), labels[:, None]),
        (logits.log_softmax(1), torch.eye(2)[labels]),
        (margin, labels),
        (margin.sigmoid()[:, 0], labels.float()),
    ]
    figures = []
    for output, target in forms:
        objective, rows = infer_objective(output, target, None, None), Rows((), target)
        figures.append((estimate(metric, objective, output, rows).value, float(objective.loss(output, rows))))
    np.testing.assert_allclose(figures, [figures[0]] * len(forms), rtol=1e-4)


def test_positions_without_a_label_do_not_count():
    labels = torch.tensor([[0, 1, -100], [2, -100, -100]])
    output = torch.eye(4)[torch.tensor([[0, 0, 0], [2, 1, 1]])] * 3
    for form in (output, output.transpose(1, 2)):
        objective = infer_objective(form, labels, None, None)
        assert estimate("accuracy", objective, form, Rows((), labels)).value == pytest.approx(2 / 3)


@pytest.mark.parametrize("metric", ["accuracy", "auc", lambda outputs, targets: outputs.argmax(1) == targets])
def test_a_units_repeated_rows_count_once_and_a_weight_counts_as_repeats(metric):
    parent, candidate, rows = noisy(4000)
    repeats = torch.arange(4000).repeat_interleave(9)
    once = judge(metric, CLASSES, parent, candidate, rows, 0.01)
    independent, clustered = (
        judge(
            metric,
            CLASSES,
            parent[repeats],
            candidate[repeats],
            Rows((), rows.target[repeats], units=units),
            0.01,
        )
        for units in (None, repeats.numpy())
    )
    margins = [each.upper_bound - each.loss for each in (once, clustered, independent)]
    assert margins[0] == pytest.approx(margins[1], rel=0.3) and margins[1] > 2 * margins[2]
    weight = 1 + 2 * (parent[:, 0] > 0)
    repeats = torch.arange(4000).repeat_interleave(weight)
    weighted = estimate(metric, CLASSES, parent, Rows((), rows.target, weight.float()))
    assert weighted.value == pytest.approx(estimate(metric, CLASSES, parent[repeats], rows[repeats]).value)
