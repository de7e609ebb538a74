"""A backtest's figures, by calendar period."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from secateur.monitoring.intervals import in_blocks, one_look
from secateur.simulation.backtest import Outcome
from secateur_core.home.manifest import Roles
from secateur_core.logs.splits import LABEL, TIME, unit_codes
from secateur_core.quality.metrics import auc, auc_estimate, relative_loss
from secateur_core.settings.loop import DAY


@dataclass(frozen=True)
class Period:
    """The figures are None for a period without both clicks and non-clicks."""

    start: str
    rows: int
    version: str
    """The one that served most rows."""
    speedup: float
    """The parents' time for all rows over the time of the versions that served them."""
    auc: float | None = None
    frozen_auc: float | None = None
    """Of the first version, had it never been replaced."""
    dense_auc: float | None = None
    """Of the dense parent of whichever version served each row, with the same refresh."""
    gap: float | None = None
    gap_interval: tuple[float, float] | None = None


def periods(served: pl.DataFrame) -> list[Period]:
    """Months, or weeks or days if that leaves too few."""
    span = served.select(pl.max(TIME) - pl.min(TIME)).item()
    every = "1mo" if span >= 45 * DAY else "1w" if span >= 21 * DAY else "1d"
    day = pl.from_epoch(pl.col(TIME).floor().cast(pl.Int64)).dt.truncate(every).dt.date()
    groups = served.with_columns(start=day).sort("start").partition_by("start")
    return [_period(rows) for rows in groups]


def _period(rows: pl.DataFrame) -> Period:
    version = rows["version"].value_counts().sort("count", "version")["version"][-1]
    head = (
        rows["start"][0].isoformat(),
        rows.height,
        version,
        rows.select(1 / (1 / pl.col("speedup")).mean()).item(),
    )
    labels = rows[LABEL].to_numpy()
    served, dense = (auc_estimate(labels, rows[name].to_numpy()) for name in ("score", "dense"))
    if not dense.value > 0:
        return Period(*head)
    gap = relative_loss(dense, served)
    bounds = one_look(in_blocks(gap, rows[TIME].to_numpy() // DAY, unit_codes(rows)), 0.025)
    frozen = auc(labels, rows["frozen"].to_numpy())
    return Period(*head, served.value, frozen, dense.value, gap.value, (bounds.lower, bounds.upper))


def conclusion(found: list[Period], outcome: Outcome, budget: float) -> list[str]:
    """The result in three sentences: accuracy, cost, and what the loop did."""
    known = [each for each in found if each.auc and each.frozen_auc and each.gap is not None]
    speedup, rows = outcome.served.select(1 / (1 / pl.col("speedup")).mean()).item(), outcome.served.height
    accuracy, cost = "No period had both clicks and non-clicks, so there is no AUC.", ""
    if known:
        served, frozen = np.array([(each.auc, each.frozen_auc) for each in known]).mean(0)
        accuracy = (
            f"The loop served a mean AUC of {served:.4f}, which is {abs(served / frozen - 1):.1%} "
            f"{'above' if served >= frozen else 'below'} the {frozen:.4f} of the first model left as it was."
        )
        within = sum(each.gap is not None and each.gap <= budget for each in known)
        cost = f", and within the budget of {budget:.2%} of them in {within} of {len(known)} periods"
    actions = Counter(each.action for each in outcome.decisions)
    work = (
        f"It made {outcome.refreshes:,} refreshes and took {actions['fall back']} back, "
        f"promoted {actions['promote']} of {actions['start']} re-pruned candidates, "
        f"and left out {outcome.excluded_rows / rows:.1%} of the rows as a broken feed."
    )
    return [accuracy, f"Its models were {speedup:.0f}× faster than their dense parents{cost}.", work]


def as_text(found: list[Period]) -> str:
    def cell(value: float | None, pattern: str) -> str:
        return f"{'–' if value is None else format(value, pattern):>9}"

    lines = [
        f"{'start':<11}{'rows':>11}{'version':>9}{'served':>9}{'dense':>9}{'frozen':>9}{'gap':>9}{'faster':>9}"
    ]
    for each in found:
        aucs = "".join(cell(value, ".4f") for value in (each.auc, each.dense_auc, each.frozen_auc))
        head = f"{each.start:<11}{each.rows:>11,}{each.version:>9}"
        lines.append(f"{head}{aucs}{cell(each.gap, '.2%')}{each.speedup:>8.1f}×")
    return "\n".join(lines)


def write_scores(served: pl.DataFrame, roles: Roles, path: Path) -> None:
    """Times are Unix seconds. The log's own names are kept where a spreadsheet would not run them."""
    given = {"time": roles.time or "", "label": roles.label}
    names = [
        name if name[:1].isalnum() and name not in ("score", *given.keys() - {role}) else role
        for role, name in given.items()
    ]
    whole = served.select((pl.col(TIME) % 1 == 0).all()).item()
    time = pl.col(TIME).cast(pl.Int64) if whole else pl.col(TIME)
    served.select(time.alias(names[0]), pl.col(LABEL).alias(names[1]), "score").write_csv(path)
