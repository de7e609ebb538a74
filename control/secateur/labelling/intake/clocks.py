"""How far the replicas' clocks are apart, from the times on their watermarks."""

from collections.abc import Collection, Mapping

from secateur.labelling.books import SKEW_LIMIT, SKEW_TOLERANCE

_NOISE_SECONDS = 2.0


class ClockWatch:
    """A watermark that is new at a look was written since the look before, which bounds its clock's error.

    Only what those bounds prove is reported, so skew is never found where there is none.
    """

    def __init__(self, window: float) -> None:
        self.skew = 0.0
        """The least by which two clocks differ, the controller's own included."""
        self.allowance = 0.0
        """How much later than its window a click may seem, because another replica stamped it."""
        self._memory = window + SKEW_TOLERANCE
        self._allowed_at = 0.0
        self._ahead: dict[str, tuple[float, float]] = {}
        """For each writer, the least and the most by which it is ahead of the controller."""

    def observe(
        self, written: Mapping[str, float], live: Collection[str], before: float, now: float
    ) -> float:
        """Take in the times on the new watermarks, and return the least by which the replicas differ."""
        first, last = sorted((before, now))
        # After a long step, the controller's own clock may not be the one that the others were compared with.
        known = {
            name: each for name, each in self._ahead.items() if name in live and last - first < SKEW_LIMIT
        }
        self._ahead = known | {name: (time - last, time - first) for name, time in written.items()}
        least, most = zip(*self._ahead.values(), strict=True) if self._ahead else ((0.0,), (0.0,))
        apart = max(max(least) - min(most), 0.0)
        self.skew = max(apart, max(least), -min(most))
        if abs(now - self._allowed_at) > self._memory:
            self.allowance = 0.0
        if apart > _NOISE_SECONDS:
            self.allowance = max(self.allowance, min(max(most) - min(least), SKEW_TOLERANCE))
            self._allowed_at = now
        return apart
