import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from bench.loop_decisions import CANDIDATES, simulate, unpaired_impressions
from secateur.monitoring.comparison import KEPT_UNITS, sample_ratio_mismatch, smallest_hashes
from secateur.monitoring.confidence_sequences import multiplier
from secateur.monitoring.tally import GROUPS, Tally
from secateur_core.quality.metrics import auc_estimate, standard_error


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
    tally = Tally.of(labels, scores, weights, groups)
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
