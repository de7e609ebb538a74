"""How often the gate passes a child that is just over its budget, on simulated test rows.

    python -m bench.certificate.gate [--trials 1000] [--seed N]

Each child's true loss is measured on millions of rows, and its budget is set 1% below that.
"""

import argparse
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from secateur_compress.gate.verdicts import judge_order
from secateur_core.quality.metrics import relative_loss
from secateur_core.quality.outcomes import Outcomes
from secateur_core.quality.slices import judge_slices

PAGE, TRUTH_ROWS = 10, 4_000_000
CLICKS = (2, 3, 5, 10, 20, 50, 70, 100, 300, 1000)

Harm = Callable[[np.random.Generator, np.ndarray], np.ndarray]
"""What a child adds to the logits of these users' rows."""

HARMS: dict[str, Harm] = {
    "noise on every row": lambda random, users: random.normal(0, 0.3, len(users)),
    "1% of rows far off": lambda random, users: (
        random.normal(0, 3, len(users)) * (random.random(len(users)) < 0.01)
    ),
    "worse for some users": lambda random, users: (
        random.normal(0, 0.2, users.max() + 1)[users]
        + random.normal(0, 0.3, len(users)) * random.lognormal(-0.5, 0.7, users.max() + 1)[users]
    ),
}


@dataclass(frozen=True)
class Case:
    harm: str
    metric: str = "auc"
    heavy_users_in: str | None = None
    """The name of the column that the gate has to find, where some users have hundreds of pages."""

    def draw(self, random: np.random.Generator, clicks: int) -> tuple[Outcomes, np.ndarray, np.ndarray]:
        """Whole pages, until about this many rows are clicked: a tenth of them are."""
        pages = np.arange(clicks).repeat(PAGE)
        visits = np.minimum(random.pareto(1.1, clicks) + 1, 300) if self.heavy_users_in else np.ones(clicks)
        users = np.searchsorted(np.cumsum(visits.astype(int)), pages, side="right")
        parent = random.normal(-2.75, 1.2, len(pages)) + random.normal(0, 0.5, clicks)[users]
        truth = parent + random.normal(0, 0.5, clicks)[users]
        suspects = {self.heavy_users_in: users} if self.heavy_users_in else {}
        outcomes = Outcomes(
            (random.random(len(pages)) < expit(truth)).astype(np.int8),
            metric=self.metric,
            groups=pages,
            suspects=suspects | {"request_id": pages},
        )
        return outcomes, expit(parent), expit(parent + HARMS[self.harm](random, users))

    def true_loss(self, random: np.random.Generator, rows: int = TRUTH_ROWS) -> float:
        outcomes, parent, child = self.draw(random, rows // PAGE)
        return relative_loss(outcomes.estimate(parent), outcomes.estimate(child)).value

    def passes(self, random: np.random.Generator, clicks: int, budget: float, trials: int) -> int:
        draws = (self.draw(random, clicks) for _ in range(trials))
        return sum(judge_order(*each, budget).passed for each in draws if each[0].labels.any())


CASES = [
    *(Case(harm, metric) for metric in ("auc", "gauc", "ndcg@5") for harm in list(HARMS)[:2]),
    *(Case("worse for some users", metric, "user_id") for metric in ("auc", "gauc", "ndcg@5")),
    Case("worse for some users", "auc", "column_7"),
]


def slice_failures(random: np.random.Generator, slices: int, budgets: float, trials: int) -> int:
    """Of children that lose this many budgets in every slice, on 2,000 clicks. With 0 they are equal."""
    case = Case("noise on every row")
    budget, failures = case.true_loss(random, TRUTH_ROWS // 4) / (budgets or 10), 0
    for _ in range(trials):
        outcomes, parent, child = case.draw(random, 2_000)
        if not budgets:
            parent = expit(np.log(parent / (1 - parent)) + HARMS[case.harm](random, outcomes.labels))
        values = random.integers(slices, size=len(outcomes))
        parts = {str(value): np.flatnonzero(values == value) for value in range(slices)}
        failures += any(
            each.failed for each in judge_slices(replace(outcomes, slices=parts), parent, child, budget)
        )
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    print(f"Seed {options.seed}. Passed, of {options.trials:,}, by the expected clicks: {CLICKS}")
    for case in CASES:
        loss = case.true_loss(random)
        counts = [case.passes(random, clicks, loss / 1.01, options.trials) for clicks in CLICKS]
        roomy = case.passes(random, CLICKS[-1], loss * 5, options.trials)
        print(f"{case}: loss {loss:.2%}, passed {counts}; at a fifth of the budget {roomy}", flush=True)
    for budgets in (0, 2):
        counts = {slices: slice_failures(random, slices, budgets, options.trials) for slices in (2, 20)}
        print(
            f"Losing {budgets} budgets in every slice, failed by the number of slices: {counts}", flush=True
        )


if __name__ == "__main__":
    main()
