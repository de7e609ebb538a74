"""The report's charts of a search."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup

from secateur_compress.pipeline.subject import Outcome, Trial
from secateur_compress.report.knee import knee, monotone_curve
from secateur_compress.report.page import AMBER, BLUE, GREEN, GREY, RED, chart
from secateur_core.home.manifest import Point

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHOSEN = {"marker": "*", "s": 220, "color": GREEN, "edgecolor": "white", "zorder": 4, "label": "chosen"}


def _legend(axes: "Axes") -> None:
    """Above the chart, where its marks cannot be taken for points."""
    axes.legend(fontsize=8, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)


def _spread_rates(axes: "Axes") -> None:
    """Past 90%, each halving of what is left gets the same room, or the trials would fall on one line."""
    if (most := axes.dataLim.x1) > 90:
        left = (lambda rate: -np.log(np.maximum(100 - rate, 1e-3)), lambda place: 100 - np.exp(-place))
        axes.set_xscale("function", functions=left)
        axes.set_xticks([0, 50, 80, 90, 95, 98, 99, 99.5], ["0", "50", "80", "90", "95", "98", "99", "99.5"])
        axes.set_xlim(-20, 100 - 0.8 * (100 - most))


def _spread_latencies(axes: "Axes") -> None:
    if axes.dataLim.x1 > 10 * axes.dataLim.x0:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()


def _quality(outcome: Outcome, place: Callable[[Trial | Point], float], parent: float, label: str) -> Markup:
    trials = [trial for trial in outcome.trials if np.isfinite(trial.recovery.valid.upper_bound)]
    places = np.array([place(trial) for trial in trials])
    losses = np.array([100 * trial.recovery.valid.loss for trial in trials])
    margins = np.array([100 * trial.recovery.valid.upper_bound for trial in trials]) - losses
    passed = np.array([trial.recovery.valid.passed for trial in trials], bool)

    def draw(axes: "Axes") -> None:
        axes.scatter([parent], [0], marker="s", color=GREY, zorder=3, label="parent")
        for shown, colour, name in ((passed, BLUE, "trial that passed"), (~passed, RED, "trial that failed")):
            if shown.any():
                style: dict = {"fmt": "o", "color": colour, "markersize": 4, "linewidth": 0.8, "label": name}
                axes.errorbar(places[shown], losses[shown], np.abs(margins[shown]), **style)
        if trials:
            budget = 100 * trials[0].recovery.valid.budget
            axes.axhline(budget, color=RED, linestyle=":", linewidth=1, label="budget")
        if len({parent, *places}) > 2:
            # Loss rises with the rate, and falls with latency.
            sign = -1 if parent else 1
            grid, curve = monotone_curve([sign * parent, *sign * places], [0, *losses])
            axes.plot(sign * grid, curve, color=GREY, linewidth=1)
            if (bend := knee(grid, curve)) is not None:
                axes.scatter(sign * grid[bend], curve[bend], marker="D", color=AMBER, zorder=3, label="knee")
        axes.scatter([place(outcome.point)], [100 * outcome.point.valid_loss], **_CHOSEN)  # type: ignore[arg-type]
        axes.set(xlabel=label, ylabel="Relative loss on validation rows (%)")
        (_spread_latencies if parent else _spread_rates)(axes)
        _legend(axes)

    return chart(draw)


def quality_by_rate(outcome: Outcome) -> Markup:
    return _quality(outcome, lambda trial: 100 * trial.rate, 0, "Rate (%)")


def quality_by_latency(outcome: Outcome) -> Markup:
    label = f"Latency of {outcome.parent.latency_rows} rows (ms)"
    # Each speed-up was timed beside the parent, so it does not carry the load of its moment.
    parent = outcome.parent.latency_ms
    return _quality(outcome, lambda trial: parent / trial.figures.speedup, parent, label)


def speedups(outcome: Outcome) -> Markup:
    trials = outcome.trials

    def draw(axes: "Axes") -> None:
        rates = np.linspace(0, min(max([0.1, *(trial.rate for trial in trials)]), 0.995), 100)
        axes.plot(100 * rates, 1 / (1 - rates), color=GREY, linestyle="--", label="ideal: 1 / (1 − rate)")
        places = [100 * trial.rate for trial in trials]
        low, high = np.reshape([trial.figures.speedup_interval for trial in trials], (-1, 2)).T
        axes.vlines(places, low, high, color=BLUE, linewidth=0.8)
        axes.scatter(places, [trial.figures.speedup for trial in trials], 16, BLUE, label="measured")
        axes.scatter([100 * outcome.point.rate], [outcome.point.figures.speedup], **_CHOSEN)  # type: ignore[arg-type]
        axes.set(xlabel="Rate (%)", ylabel="Times faster than the parent", ylim=(0, None))
        _spread_rates(axes)
        _legend(axes)

    return chart(draw)
