"""How far the replicas' clocks are apart, from the times on their watermarks."""

from collections.abc import Collection

from secateur.labelling.books import SKEW_TOLERANCE

_NOISE_SECONDS = 2.0


class ClockWatch:
    """A watermark that is new at a look was written since the look before. Its own time says how far off its
    clock is at the least, so that skew is never found where there is none."""

    def __init__(self, window: float) -> None:
        self.skew = 0.0
        """The largest recent difference between two clocks, the controller's own included."""
        self.allowance = 0.0
        """How much later than its window a click may seem, because another replica stamped it."""
        self._memory = window + SKEW_TOLERANCE
        self._allowed_at = 0.0

    def observe(self, written: Collection[float], before: float, now: float) -> float:
        """Take in the times on the new watermarks, and return the least by which the replicas differ."""
        if not written:
            return 0.0
        step = abs(now - before)
        apart = max(max(written) - min(written) - step, 0.0)
        self.skew = max(apart, max(written) - max(now, before), min(now, before) - min(written))
        if abs(now - self._allowed_at) > self._memory:
            self.allowance = 0.0
        if apart > _NOISE_SECONDS:
            self.allowance = max(self.allowance, min(apart + 2 * step, SKEW_TOLERANCE))
            self._allowed_at = now
        return apart
