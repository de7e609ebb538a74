"""The pipeline's own logic, on a subject whose loss is a known function of its rate."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr

from secateur_compress.gate.outlook import SURE
from secateur_compress.pipeline import stages
from secateur_compress.pipeline.allocation import Allocator
from secateur_compress.pipeline.finalists import WORTH_A_TRY, ladder
from secateur_compress.pipeline.subject import SCAN_RATES, Layer, Recovery
from secateur_core.errors import InputError
from secateur_core.home.manifest import Figures, Verdict
from secateur_core.settings.compression import CompressSettings


def verdict(loss, margin=0.0):
    figures = {"parent": {}, "candidate": {}, "rows": 100, "metric": "auc", "reason": ""}
    return Verdict(passed=loss + margin <= 0.01, loss=loss, upper_bound=loss + margin, budget=0.01, **figures)


class Slope:
    fingerprint, recipe, threads, has_lossless = "slope", "prune", 1, True

    def __init__(
        self, folder, *, valid_edge=0.9, fails_test=lambda rate: rate > 0.9, dies_at=None, noise=1e-9
    ):
        self.noise = noise
        self.parent_folder = folder / "parent"
        self.valid_edge, self.fails_test, self.dies_at = valid_edge, fails_test, dies_at
        self.tried, self.judged = [], []

    def layers(self):
        return [Layer(name="all", max_rate=0.99)]

    def probe(self, layer, rate):
        return rate

    def cost(self, rates):
        return 1 - rates["all"]

    def trial(self, rates, start, folder, final):
        if len(self.tried) == self.dies_at:
            raise KeyboardInterrupt
        rate = rates.get("all", 0.0)
        assert start is None or rate_in(start) <= rate
        self.tried.append(rate)
        (folder / "model.onnx").write_text(str(rate))
        chance = ndtr(np.log((1 - rate) / (1 - self.valid_edge)) / self.noise)
        return Recovery(valid=verdict(0.01 * rate / self.valid_edge), chance=chance, parameter_rate=rate)

    def judge(self, folder):
        self.judged.append(rate_in(folder))
        return verdict(0.02 * self.fails_test(rate_in(folder)))


def rate_in(folder):
    return float((folder / "model.onnx").read_text()) if folder.exists() else 0.0


@pytest.fixture(autouse=True)
def _figures_follow_the_rate(monkeypatch):
    def measure(folder, parent=None):
        cost = 1 - rate_in(folder)
        return Figures(onnx_bytes=1, latency_ms=cost, speedup=1 / cost, size_ratio=1 / cost, cpu="")

    monkeypatch.setattr("secateur_compress.pipeline.search.measure", measure)
    monkeypatch.setattr("secateur_compress.pipeline.stages.measure", measure)


def run(subject, folder, max_rate=None, **settings):
    subject.compress = CompressSettings(**settings)
    with stages.resumable(folder, subject) as workdir:
        outcome = stages.run(subject, workdir, max_rate=max_rate)
        assert rate_in(outcome.folder) == pytest.approx(outcome.point.rate, abs=1e-5)
        return outcome


@pytest.mark.parametrize("edge", [0.3, 0.8, 0.97])
def test_bisection_ends_just_inside_the_budget(tmp_path, edge):
    outcome = run(Slope(tmp_path, valid_edge=edge, fails_test=lambda rate: rate > edge), tmp_path)
    assert 1 - edge <= 1 - outcome.point.rate < 1.1 * (1 - edge)


def test_the_gate_goes_from_safe_to_bold_and_stops_at_the_first_failure(tmp_path):
    subject = Slope(tmp_path, valid_edge=0.985, fails_test=lambda rate: 0.95 < rate < 0.975)
    outcome = run(subject, tmp_path)
    assert subject.judged == sorted(subject.judged)
    assert [subject.fails_test(rate) for rate in subject.judged][-2:] == [False, True]
    assert outcome.point.rate < 0.95
    unreached = [point for point in outcome.frontier if point.rate > 0.975]
    assert unreached
    assert all(point.gate is None for point in unreached)


@pytest.mark.parametrize("noise", [0.1, 0.3, 0.6])
@pytest.mark.parametrize("luck", [0.5, 1.0, 2.0])
def test_bad_luck_at_the_gate_costs_a_step_and_not_everything(tmp_path, noise, luck):
    """The test rows put the edge `luck` standard errors short of where the validation rows did."""
    left = 0.02 * np.exp(luck * noise)
    outcome = run(
        Slope(tmp_path, valid_edge=0.98, noise=noise, fails_test=lambda rate: 1 - rate < left), tmp_path
    )
    assert left <= 1 - outcome.point.rate < 1.6 * left


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_no_finalist_is_less_safe_than_a_bolder_one(chances):
    trials = [
        SimpleNamespace(rate=(1 + index) / 20, recovery=SimpleNamespace(chance=chance))
        for index, chance in enumerate(chances)
    ]
    rungs = ladder(trials[::-1])
    safeties = [min(rung.recovery.chance, SURE) for rung in rungs]
    assert [rung.rate for rung in rungs] == sorted({rung.rate for rung in rungs})
    assert safeties == sorted(safeties, reverse=True)
    assert safeties[0] == min(max(chances), SURE) or max(chances) < WORTH_A_TRY


def test_with_nothing_certified_the_parent_is_kept_and_that_is_said(tmp_path):
    outcome = run(Slope(tmp_path, fails_test=lambda rate: rate > 0), tmp_path)
    assert outcome.point.rate == 0
    assert "No pruned model was certified" in outcome.notes[0]


def test_no_trial_is_bolder_than_the_ceiling(tmp_path):
    subject = Slope(tmp_path)
    assert run(subject, tmp_path, max_rate=0.5).point.rate == pytest.approx(0.5)
    assert max(subject.tried) <= 0.5 + 1e-5


def test_a_latency_target_takes_the_mildest_model_that_meets_it(tmp_path):
    assert 0.22 < run(Slope(tmp_path), tmp_path, latency_ms=0.25).point.figures.latency_ms <= 0.25


def test_a_latency_target_that_the_parent_meets_prunes_nothing(tmp_path):
    outcome = run(Slope(tmp_path), tmp_path, latency_ms=2)
    assert (outcome.point.rate, len(outcome.notes)) == (0, 1)
    assert "already meets 2 ms" in outcome.notes[0]


def test_an_interrupted_search_repeats_no_finished_trial(tmp_path):
    whole, first, second = Slope(tmp_path), Slope(tmp_path, dies_at=3), Slope(tmp_path)
    expected = run(whole, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(first, tmp_path)
    assert run(second, tmp_path).frontier == expected.frontier
    assert first.tried + second.tried == whole.tried


@pytest.mark.parametrize("pattern", ["scan.json", "0.9*.json", "0.9*/model.onnx"])
def test_a_search_does_again_what_it_finds_damaged(tmp_path, pattern):
    expected = run(Slope(tmp_path), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(Slope(tmp_path, dies_at=3), tmp_path)
    next(tmp_path.glob(f"searches/*/{pattern}")).write_bytes(b"\xff")
    assert run(Slope(tmp_path), tmp_path).frontier == expected.frontier


LAYERS = st.lists(
    st.tuples(
        st.integers(1, 1000),
        st.sampled_from([0, 0.5, 0.95]),
        st.lists(st.floats(-0.1, 1), min_size=5, max_size=5),
    ),
    min_size=1,
    max_size=5,
)


@given(LAYERS, st.floats(0, 1), st.floats(0, 1))
def test_layer_rates_average_to_the_global_rate_and_never_fall(drawn, one, other):
    layers = [Layer(name=str(index), max_rate=limit) for index, (_, limit, _) in enumerate(drawn)]
    sizes = [size for size, _, _ in drawn]
    sensitivity = {
        str(index): dict(zip(SCAN_RATES, losses, strict=True)) for index, (*_, losses) in enumerate(drawn)
    }
    allocator = Allocator(
        layers, sensitivity, lambda rates: 1 - np.average(list(rates.values()), weights=sizes)
    )
    assert allocator.max_rate == pytest.approx(
        np.average([layer.max_rate for layer in layers], weights=sizes)
    )
    low, high = sorted((one * allocator.max_rate, other * allocator.max_rate))
    milder, bolder = allocator.rates(low), allocator.rates(high)
    assert np.average(list(bolder.values()), weights=sizes) == pytest.approx(high, abs=1e-5)
    assert all(milder[layer.name] - 1e-5 <= bolder[layer.name] <= layer.max_rate for layer in layers)
    with pytest.raises(InputError, match="out of reach"):
        allocator.rates(allocator.max_rate + 0.01)


def test_the_sensitive_layer_is_spared():
    layers = [Layer(name=name, max_rate=0.9) for name in ("tender", "spare")]
    sensitivity = {
        "tender": {rate: rate for rate in SCAN_RATES},
        "spare": {rate: rate / 100 for rate in SCAN_RATES},
    }
    rates = Allocator(layers, sensitivity, lambda rates: 1 - sum(rates.values()) / 2).rates(0.4)
    assert rates == pytest.approx({"tender": 0, "spare": 0.8}, abs=1e-5)


def test_hundreds_of_layers_go_in_the_order_of_their_loss_and_the_last_one_stays():
    layers = [Layer(name=str(number), max_rate=1, scan_rates=(1.0,), stepped=True) for number in range(200)]
    losses = {layer.name: {1.0: int(layer.name) / 1000} for layer in layers}
    allocator = Allocator(layers, losses, lambda rates: 1 - sum(rates.values()) / 200 or np.inf)
    assert [name for name, rate in allocator.rates(0.33).items() if rate] == list(map(str, range(66)))
    assert allocator.max_rate == pytest.approx(199 / 200)
