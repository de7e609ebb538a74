"""Group metrics against their definitions, and the gate on few clicks, heavy users and slices."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn import metrics

from bench.certificate.gate import CASES, Case, slice_failures
from secateur_compress.gate.advice import advice
from secateur_compress.gate.exams import HeldOut
from secateur_compress.gate.verdicts import judge_ranking
from secateur_core.errors import InputError
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import Column, Field, Schema
from secateur_core.home.manifest import Roles, Target
from secateur_core.logs.splits import LABEL, UNIT, WEIGHT, Splits
from secateur_core.quality.outcomes import Outcomes

ROW = st.tuples(st.booleans(), st.integers(1, 5), st.integers(1, 4), st.integers(0, 4))


@given(st.lists(ROW, max_size=40), st.integers(1, 6))
def test_group_metrics_with_ties_are_means_of_scikit_learns(rows, k):
    labels, scores, weights, groups = np.array([*rows, (True, 3, 1, 9), (False, 2, 1, 9)]).T
    mixed = [groups == group for group in set(groups) if len(set(labels[groups == group])) == 2]
    aucs = [metrics.roc_auc_score(labels[own], scores[own], sample_weight=weights[own]) for own in mixed]
    ndcgs = [metrics.ndcg_score([labels[own]], [scores[own]], k=k) for own in mixed]
    expected = {
        "gauc": np.average(aucs, weights=[weights[own].sum() for own in mixed]),
        f"ndcg@{k}": np.average(ndcgs, weights=[weights[own & (labels > 0)].mean() for own in mixed]),
        "auc": np.average(aucs, weights=[weights[own] @ labels[own] for own in mixed]),
    }
    for metric, value in expected.items():
        found = Outcomes(labels, weights, groups=groups, positions=groups).estimate(scores, metric)
        assert (found.value, found.influence.sum(), found.shares.sum()) == pytest.approx((value, 0, 1))


@pytest.mark.parametrize("case", [CASES[1], CASES[3], CASES[4], CASES[6], CASES[9]], ids=str)
def test_a_child_just_over_its_budget_seldom_passes(case):
    random = np.random.default_rng(0)
    budget = case.true_loss(random, 500_000) / 1.01
    assert case.passes(random, 10, budget, 20) == 0
    assert case.passes(random, 150, budget, 100) <= 9
    assert case.passes(random, 1_000, 10 * budget, 10) >= 9


def test_too_few_clicks_say_how_many_it_takes():
    outcomes, parent, _ = Case("noise on every row").draw(np.random.default_rng(0), 20)
    verdict = judge_ranking(outcomes, parent, parent, 0.4)
    assert not verdict.passed and verdict.events == outcomes.labels.sum()
    assert f"at least 50, or about {np.ceil(200 * 50 / verdict.events):.0f} test rows" in advice(verdict)


def test_repeated_rows_are_found_under_any_name_and_count_once():
    outcomes, parent, child = Case("noise on every row").draw(np.random.default_rng(0), 400)
    rows = np.arange(len(outcomes)).repeat(9)
    once = judge_ranking(outcomes, parent, child, 0.01)
    repeated = Outcomes(
        outcomes.labels[rows], suspects={"harmless": np.arange(len(rows)) % 1_009, "c7": rows}
    )
    found = judge_ranking(repeated, parent[rows], child[rows], 0.01)
    assert found.clustered_by == "c7"
    assert found.upper_bound - found.loss == pytest.approx(once.upper_bound - once.loss, rel=0.15)


def test_a_slice_that_loses_much_fails_a_child_within_its_budget_and_equal_ones_do_not():
    random = np.random.default_rng(0)
    outcomes, parent, _ = Case("noise on every row").draw(random, 10_000)
    cold = np.arange(len(outcomes)) < 4_000
    child = expit(logit(parent) + cold * random.normal(0, 0.8, len(cold)))
    slices = {"cold": np.flatnonzero(cold), "warm": np.flatnonzero(~cold), "tiny": np.arange(50)}
    assert judge_ranking(outcomes, parent, child, 0.005).passed
    verdict = judge_ranking(replace(outcomes, slices=slices), parent, child, 0.005)
    assert not verdict.passed and "The slice 'cold' loses" in advice(verdict)
    assert [(each.failed, each.lower_bound is None) for each in verdict.slices] == [(1, 0), (0, 0), (0, 1)]
    assert 0 < verdict.top_pick_changes < 0.04 and verdict.parent.keys() >= {"gauc", "ndcg@10"}
    assert slice_failures(random, 10, 0, 30) <= 2


def test_the_gate_suspects_users_and_new_ids_and_takes_a_placeholder_for_no_id():
    rows = np.arange(3_000)
    ids = {
        "device_id": np.where(rows % 2, rows % 301, -1),
        "item": rows % 97,
        "tab": rows % 89,
        "device": rows % 5,
    }
    frame = pl.DataFrame(ids).cast(str).with_columns(**{LABEL: rows % 3 // 2, WEIGHT: 1.0, UNIT: None})
    columns = tuple(Column(name, "id") for name in ids)

    def suspects(columns, *slices):
        known = tuple(
            Field(each.name, "id", tuple(map(str, range(9 if each.name == "tab" else 400))))
            for each in columns
        )
        splits = Splits(columns, Roles(label="click"), *[frame.lazy()] * 3)
        held = HeldOut.collect(splits.test, "test").for_the_gate(
            splits, Target(slices=slices), Encoder(Schema(columns, known))
        )
        return {name: np.bincount(codes).max() for name, codes in held.outcomes.suspects.items()}

    assert suspects(columns, "device") == {"device_id": 5, "tab": 34}
    assert suspects(columns[1:]).keys() == {"item", "tab"}
    with pytest.raises(InputError, match="would name people"):
        suspects(columns, "Device ID")
