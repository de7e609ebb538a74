"""The report of one search."""

import math
from dataclasses import dataclass
from pathlib import Path

from secateur_compress.pipeline.subject import Outcome
from secateur_compress.report import charts
from secateur_compress.report.page import render
from secateur_core.quality.outcomes import metric_title


@dataclass(frozen=True)
class _Cell:
    loss: float
    heat: float
    """0 for no loss, one half at ten times the budget, and 1 from a hundred times the budget."""


def _cell(loss: float, budget: float) -> _Cell:
    return _Cell(loss, 1.0 if math.isnan(loss) else min(math.log10(1 + max(loss, 0) / budget) / 2, 1))


def write_report(outcome: Outcome, title: str, path: Path) -> None:
    verdicts = [point.gate for point in outcome.frontier if point.gate]
    verdicts += [trial.recovery.valid for trial in outcome.trials]
    budget = verdicts[0].budget if verdicts else 0.01
    page = render(
        __package__,
        "run.html",
        title=title,
        outcome=outcome,
        point=outcome.point,
        metric_name=metric_title,
        scans=max(map(len, outcome.sensitivity.values()), default=0),
        heat={
            layer: {rate: _cell(loss, budget) for rate, loss in losses.items()}
            for layer, losses in outcome.sensitivity.items()
        },
        by_rate=charts.quality_by_rate(outcome),
        by_latency=charts.quality_by_latency(outcome),
        speedups=charts.speedups(outcome),
    )
    path.write_text(page, encoding="utf-8")
