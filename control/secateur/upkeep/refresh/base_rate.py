"""The next period's click rate, as a multiple of what the version itself predicts.

On one site a change of the click rate lasts, and on another it is a day's weather. So there are several
averages, from a long memory to a short one, and those count most that have foretold recent periods best.
"""

from dataclasses import dataclass, field

import numpy as np

_MEMORIES = np.array([0.97, 0.85, 0.5, 0.05])
_ASSUMED_CLICKS = 5.0
"""With few clicks of its own, an average stays near the one with the longest memory, and that near 1."""
_MISS_MEMORY, _SHARPNESS = 0.97, 16
"""With about 33 periods remembered, this makes the weights the likelihoods of normal errors."""
_HIGHEST = 0.99


@dataclass
class BaseRate:
    sums: np.ndarray = field(default_factory=lambda: np.zeros((2, len(_MEMORIES))))
    """Observed and predicted clicks, for each memory."""
    misses: np.ndarray = field(default_factory=lambda: np.full(len(_MEMORIES), 1e-3))

    def _ratios(self) -> np.ndarray:
        observed, predicted = self.sums
        lasting = (observed[0] + _ASSUMED_CLICKS) / (predicted[0] + _ASSUMED_CLICKS)
        return (observed + _ASSUMED_CLICKS * lasting) / (predicted + _ASSUMED_CLICKS)

    def observe(self, observed: float, predicted: float, elapsed: int) -> None:
        """`elapsed` is 0 for more rows of the same period."""
        if elapsed:
            ratios = self._ratios()
            seen = (observed + _ASSUMED_CLICKS * ratios[0]) / (predicted + _ASSUMED_CLICKS)
            self.misses = _MISS_MEMORY * self.misses + np.log(seen / ratios) ** 2 + 1e-9
            self.sums *= _MEMORIES**elapsed
        self.sums += [[observed], [predicted]]

    def expected(self, scores: np.ndarray) -> float:
        """The click rate to expect of rows to which the version gives these scores."""
        ratio = np.average(self._ratios(), weights=(self.misses.min() / self.misses) ** _SHARPNESS)
        return float(np.clip(ratio * scores.mean(), 1e-7, _HIGHEST))
