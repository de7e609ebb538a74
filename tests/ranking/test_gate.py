import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr, ndtri
from sklearn import metrics

from secateur_compress.gate.advice import advice
from secateur_compress.gate.outlook import foresee_ranking
from secateur_compress.gate.verdicts import judge_ranking
from secateur_core.quality import metrics as quality
from secateur_core.quality.outcomes import Outcomes

BUDGET, ROWS, CLICK_RATE, SEPARATION = 0.001, 10_000, 0.3, 1.8


def simulated_trial(random, true_loss, repeats=1):
    """Binormal scores, so that the true AUC of the parent and of its noisier copy are both known."""
    parent_auc = ndtr(SEPARATION / 2**0.5)
    variance = (SEPARATION / ndtri(parent_auc * (1 - true_loss))) ** 2 / 2
    labels = random.random(ROWS // repeats) < CLICK_RATE
    signal = random.normal(SEPARATION * (labels - 0.5))
    noisy = random.normal(signal, (variance - 1) ** 0.5)
    prior = np.log(CLICK_RATE / (1 - CLICK_RATE))
    columns = (
        labels,
        np.arange(len(labels)),
        SEPARATION * signal + prior,
        SEPARATION / variance * noisy + prior,
    )
    labels, units, parent, candidate = (column.repeat(repeats) for column in columns)
    return Outcomes(labels, units=units), expit(parent), expit(candidate)


def passes(true_loss, repeats=1):
    random = np.random.default_rng(0)
    return sum(judge_ranking(*simulated_trial(random, true_loss, repeats), BUDGET).passed for _ in range(500))


@pytest.mark.parametrize("rows_per_unit", [1, 5])
def test_a_loss_just_over_the_budget_passes_in_at_most_35_of_500(rows_per_unit):
    assert passes(1.01 * BUDGET, rows_per_unit) <= 35


def test_a_fifth_of_the_budget_passes_in_at_least_400_of_500():
    assert passes(BUDGET / 5) >= 400


@pytest.mark.parametrize(
    ("distort", "fault"),
    [(lambda p: p**3 / (p**3 + (1 - p) ** 3), "Log loss"), (lambda p: p * 0.97, "mean score")],
)
def test_the_same_order_with_worse_calibration_fails(distort, fault):
    outcomes, parent, _ = simulated_trial(np.random.default_rng(1), BUDGET)
    verdict = judge_ranking(outcomes, parent, distort(parent), BUDGET)
    assert verdict.upper_bound == pytest.approx(0, abs=1e-9)
    assert not verdict.passed
    assert fault in verdict.reason
    assert fault in advice(verdict.model_copy(update={"upper_bound": 2 * BUDGET}))


def test_scores_that_are_not_numbers_fail():
    outcomes, parent, _ = simulated_trial(np.random.default_rng(1), BUDGET)
    assert not judge_ranking(outcomes, parent, np.where(parent > 0.99, np.nan, parent), BUDGET).passed


def test_advice_says_how_many_rows_would_do():
    verdict = judge_ranking(*simulated_trial(np.random.default_rng(1), BUDGET), BUDGET)
    close = verdict.model_copy(update={"loss": 0.0005, "upper_bound": 0.0015})
    assert (
        advice(close)
        == "It would pass at a budget of 0.15%, or with about 40,000 test rows in place of 10,000."
    )
    own_metric = {"parent": {"mean_score": 0.9}, "candidate": {"mean_score": 0.8}}
    assert advice(close.model_copy(update=own_metric)) == advice(close)
    assert "a budget of 0.11%" in advice(close.model_copy(update={"upper_bound": 0.00102}))


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 9), st.integers(1, 5)), max_size=40))
def test_weighted_figures_with_ties_equal_scikit_learn(rows):
    labels, tenths, weights = np.array([*rows, (True, 5, 1), (False, 5, 1)]).T
    scores = tenths / 10
    assert quality.auc(labels, scores, weights) == pytest.approx(
        metrics.roc_auc_score(labels, scores, sample_weight=weights)
    )
    assert quality.log_loss(labels, scores, weights) == pytest.approx(
        metrics.log_loss(labels, scores, sample_weight=weights)
    )


@pytest.mark.parametrize(
    ("blur", "shift", "budget"), [(0.1, 0.0, 0.003), (0.26, 0.0, 0.2), (0.12, 0.04, 0.2)]
)
def test_the_chance_of_passing_is_foreseen_whichever_check_binds(blur, shift, budget):
    """AUC, log loss and the mean score in turn leave this candidate's fate open."""
    random = np.random.default_rng(0)

    def draw():
        logits = random.normal(-1, 1.5, 4000)
        labels = random.random(4000) < expit(logits)
        return Outcomes(labels), expit(logits), expit(logits + shift + random.normal(0, blur, 4000))

    trials = [draw() for _ in range(150)]
    foreseen = np.array([foresee_ranking(*each, judge_ranking(*each, budget), 4000) for each in trials])
    passed = np.mean([judge_ranking(*draw(), budget).passed for _ in range(150)])
    assert 0.1 < passed < 0.9
    assert foreseen.mean() == pytest.approx(passed, abs=0.2)
