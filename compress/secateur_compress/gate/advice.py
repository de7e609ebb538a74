"""What it would take for a failed candidate to pass."""

import numpy as np

from secateur_compress.gate.verdicts import lasting_faults
from secateur_core.home.manifest import Verdict


def advice(verdict: Verdict) -> str:
    if verdict.events is not None:
        return verdict.reason
    if faults := lasting_faults(verdict):
        return " ".join(faults)
    if not verdict.upper_bound > verdict.budget or np.isinf(verdict.upper_bound):
        return verdict.reason
    wider = f"It would pass at a budget of {np.ceil(verdict.upper_bound * 1e4 - 1e-9) / 1e4:.2%}"
    # Where the loss itself is nearly the budget, no likely number of rows would settle it.
    if not verdict.budget - verdict.loss > 0.1 * (verdict.upper_bound - verdict.loss):
        return f"{wider}."
    rows = verdict.rows * ((verdict.upper_bound - verdict.loss) / (verdict.budget - verdict.loss)) ** 2
    return f"{wider}, or with about {float(f'{rows:.2g}'):,.0f} test rows in place of {verdict.rows:,}."
