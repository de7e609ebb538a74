import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from bench.loop.decisions import CANDIDATES, simulate, unpaired_impressions
from bench.loop.drift import sound_month, stale_fortnight
from secateur.labelling.unit_weights import unit_weights
from secateur.monitoring.comparison import KEPT_UNITS, sample_ratio_mismatch, smallest_hashes
from secateur.monitoring.intervals import in_blocks, multiplier, one_look
from secateur.monitoring.tally import GROUPS, Tally
from secateur_core.quality.metrics import auc_estimate, mean_estimate, standard_error
from secateur_core.quality.outcomes import Outcomes


def test_a_bound_holds_at_every_look_where_a_fixed_one_does_not():
    looks = np.arange(1, 301) * 100
    steps = np.random.default_rng(0).standard_normal((2_000, len(looks)))
    z = steps.cumsum(axis=1) / np.sqrt(looks / 100)
    assert 0.005 < (z > [multiplier(events, 0.05) for events in looks]).any(axis=1).mean() < 0.05
    assert (z > 1.645).any(axis=1).mean() > 0.25


def test_a_tally_gives_the_exact_figures_and_the_clustered_error():
    random = np.random.default_rng(0)
    scores, weights = random.uniform(0.05, 0.6, 5_000), random.integers(1, 4, 5_000).astype(float)
    labels, groups = (random.random(5_000) < scores).astype(np.int8), random.integers(GROUPS, size=5_000)
    tally = Tally.of(Outcomes(labels, weights), scores, groups)
    assert tally.auc().value == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))
    assert tally.log_loss().value == pytest.approx(log_loss(labels, scores, sample_weight=weights))
    clustered = standard_error(auc_estimate(labels, scores, weights), groups)[0]
    assert standard_error(tally.auc())[0] == pytest.approx(clustered)


@pytest.mark.parametrize("units", [3_000, 20 * KEPT_UNITS])
def test_the_sample_ratio_is_judged_on_distinct_units(units):
    hashes = np.random.default_rng(0).integers(2**64, size=units, dtype=np.uint64)
    first, second = hashes[: units // 4], hashes[units // 4 :]
    fair = {"v1": smallest_hashes(first, first, first), "v2": smallest_hashes(second)}
    assert not sample_ratio_mismatch(fair, {"v1": 0.25, "v2": 0.75})
    assert sample_ratio_mismatch(
        fair | {"v1": smallest_hashes(first[: units // 6])}, {"v1": 0.25, "v2": 0.75}
    )


def test_a_quick_subset_of_the_rollout_simulations():
    def runs(name, count):
        return [simulate(CANDIDATES[name], seed) for seed in range(count)]

    assert "promote" not in {run.outcome for run in runs("beyond the margin", 6)}
    assert {run.outcome for run in runs("CTR -20%", 8)} == {"rollback"}
    for run in runs("equal", 8):
        assert run.outcome == "promote"
        assert unpaired_impressions(run) > 20 * run.impressions


def test_a_quick_subset_of_the_drift_simulations():
    assert [sound_month(seed) for seed in range(3)] == [set()] * 3
    assert all(stale_fortnight(seed)[0] for seed in range(2))


@pytest.mark.parametrize(("day_shock", "unit_effect"), [(0, 0), (0.5, 0), (0, 1), (0.5, 1)])
def test_an_interval_covers_the_truth_whether_days_or_units_have_something_in_common(day_shock, unit_effect):
    random, covered, widths = np.random.default_rng(0), 0, []
    for _ in range(300):
        days, units = random.integers(7, size=2_000), random.integers(100, size=2_000)
        values = (
            random.normal(0, day_shock, 7)[days]
            + random.normal(0, unit_effect, 100)[units]
            + random.normal(size=2_000)
        )
        found = one_look(in_blocks(mean_estimate(values), days, units), 0.025)
        covered += found.lower < 0 < found.upper
        widths.append(found.upper - found.lower)
    assert covered > 0.92 * 300
    assert np.median(widths) < 5 * np.sqrt(day_shock**2 / 7 + unit_effect**2 / 100 + 1 / 2_000)


@pytest.mark.parametrize("seed", range(5))
def test_only_a_unit_far_busier_than_the_rest_is_capped(seed):
    random = np.random.default_rng(seed)
    units = np.append(random.integers(1, 400, size=3_600), np.zeros(400, int))
    weights = unit_weights(units)
    assert (weights[units > 0] == 1).all()
    assert weights[units == 0].sum() < 0.03 * weights.sum()
