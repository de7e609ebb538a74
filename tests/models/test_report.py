import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from secateur_compress.gate.verdicts import judge
from secateur_compress.pipeline.subject import Layer, Outcome, Recovery, Trial
from secateur_compress.report import write_report
from secateur_compress.report.knee import knee, monotone_curve
from secateur_core.home.manifest import Figures, Point, Target
from secateur_core.quality.metrics import mean_estimate

HOSTILE = "<script>document.title='x'</script>$\\frac$\""


def outcome_with(losses):
    trials = []
    for rate, loss in losses.items():
        hits = np.ones(10_000)
        verdict = judge(
            mean_estimate(hits), mean_estimate(hits * (np.arange(10_000) >= loss * 10_000)), 0.01, "accuracy"
        )
        figures = Figures(onnx_bytes=1000, latency_ms=1 - rate, speedup=1 / (1 - rate), cpu="a CPU")
        recovery = Recovery(valid=verdict, chance=float(verdict.passed), parameter_rate=rate)
        trials.append(Trial(name=str(rate), rate=rate, rates={}, recovery=recovery, figures=figures))
    points = [
        Point(
            rate=each.rate,
            parameter_rate=each.rate,
            figures=each.figures,
            valid_loss=each.recovery.valid.loss,
            gate=each.recovery.valid,
        )
        for each in trials
    ]
    layers = (
        Layer(name=HOSTILE, max_rate=0.9),
        Layer(name="head", max_rate=0, note="Its code fixes its width."),
    )
    sensitivity = {HOSTILE: {0.1: 0.0, 0.5: 0.02, 0.9: float("nan")}}
    chosen = max(index for index, point in enumerate(points) if point.certified)
    parent = Figures(onnx_bytes=4000, latency_ms=1, cpu="a CPU")
    return Outcome(
        Path(),
        "prune",
        Target(),
        parent,
        layers,
        sensitivity,
        tuple(trials),
        tuple(points),
        chosen,
        {HOSTILE: 0.5},
        (HOSTILE,),
    )


def test_the_report_reads_well_in_a_browser_and_names_stay_text(tmp_path):
    path, requests = tmp_path / "report.html", []
    write_report(outcome_with({0: 0, 0.5: 0.001, 0.75: 0.004, 0.9: 0.08}), HOSTILE, path)
    with sync_playwright() as playwright:
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-quic",
        ]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.locator("h1").inner_text() == HOSTILE and not page.locator("script").count()
        assert page.locator("h1 + .verdict strong").inner_text().startswith("Certified: 4.00×")
        assert page.locator("tr.chosen td").first.inner_text() == "75.0%"
        assert "left whole" in page.locator("tr", has_text="fixes its width").inner_text()
        assert [page.locator("svg", has_text=word).count() for word in ("chosen", "knee", "ideal")] == [
            3,
            2,
            1,
        ]
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert requests == [path.as_uri()]


def test_a_run_that_pruned_nothing_says_so(tmp_path):
    write_report(replace(outcome_with({0: 0}), sensitivity={}), "title", tmp_path / "report.html")
    assert "Nothing was pruned" in (tmp_path / "report.html").read_text()


def test_the_knee_is_found_through_noise_and_not_on_a_line():
    rates = np.linspace(0, 1, 15)
    losses = 10 * np.maximum(rates - 0.7, 0) + np.random.default_rng(0).normal(0, 0.05, 15)
    grid, curve = monotone_curve(rates, losses)
    assert (np.diff(curve) >= -1e-12).all()
    assert grid[knee(grid, curve)] == pytest.approx(0.7, abs=0.08)
    assert knee(*monotone_curve(rates, rates)) is None
