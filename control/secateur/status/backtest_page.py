"""A backtest as one self-contained page."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import numpy as np

from secateur.monitoring.overview import moment
from secateur.simulation.backtest_periods import Period
from secateur.status.page import date_axis, day_number
from secateur_compress.report.page import BLUE, GREEN, GREY, RED, chart, render
from secateur_core.home.rollout import Rollout

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def backtest_page(
    title: str,
    conclusion: Sequence[str],
    periods: Sequence[Period],
    decisions: Sequence[Rollout],
    budget: float,
) -> str:
    known = [period for period in periods if period.gap_interval]
    days = [day_number(datetime.fromisoformat(each.start).replace(tzinfo=UTC).timestamp()) for each in known]

    def quality(axes: "Axes") -> None:
        for name, label, colour in (
            ("frozen_auc", "frozen", GREY),
            ("dense_auc", "dense parent", GREEN),
            ("auc", "served", BLUE),
        ):
            axes.plot(days, [getattr(period, name) for period in known], ".-", color=colour, label=label)
        date_axis(axes)

    def gap(axes: "Axes") -> None:
        lower, upper = np.array([period.gap_interval for period in known]).T
        axes.plot(days, np.array([period.gap for period in known]), ".-", color=BLUE, label="gap")
        axes.fill_between(days, lower, upper, color=BLUE, alpha=0.15, linewidth=0)
        axes.axhline(budget, color=RED, linestyle="--", linewidth=1, label="budget")
        axes.yaxis.set_major_formatter("{x:.2%}")
        date_axis(axes)

    drawings = {
        "AUC of each period, drawn at its start": quality,
        "Compression gap, with its 95% interval": gap,
    }
    charts = [(caption, chart(draw)) for caption, draw in drawings.items()] if known else []
    return render(
        "secateur.status",
        "backtest.html",
        title=title,
        conclusion=conclusion,
        periods=periods,
        decisions=decisions,
        charts=charts,
        moment=moment,
    )
