"""The share of units that is journaled, so that the journal holds all that is still to be labelled."""

import math

from secateur_core.home.rollout import BUCKETS

_STEADY, _BURST = 0.7, 0.3
"""Of a worker's share of the journal: what it may write in the time that a segment is needed, and at once."""
_DEAD_BAND = 1.1


class Sampler:
    """A token bucket of bytes. Once it is half empty, the chance falls with it, and settles where writing
    matches the refill. The chance depends only on earlier traffic, so weights of its inverse are fair."""

    def __init__(self, most: float, room: float, seconds: float) -> None:
        self.room, self.seconds = room, seconds
        """This worker's share of the journal's size, and for how long the controller needs a segment."""
        self.buckets = self._most = max(round(most * BUCKETS), 1)
        """Units in the buckets below this are kept."""
        self._spent = 0.0
        self._time = math.inf

    @property
    def is_limited(self) -> bool:
        return self.buckets < self._most

    def account(self, now: float, size: float, backlog: float) -> None:
        """`size` bytes have been written since the last call, and the disk's allowance is `backlog` full."""
        depth = _BURST * self.room
        refill = max(now - self._time, 0) * _STEADY * self.room / self.seconds
        self._spent, self._time = min(max(self._spent - refill, 0) + size, depth), now
        wanted = max(self._most * min(2 * (1 - max(self._spent / depth, backlog)), 1), 1)
        # Every change cuts through the sessions of a few units.
        if wanted == self._most or not 1 / _DEAD_BAND < wanted / self.buckets < _DEAD_BAND:
            self.buckets = round(wanted)
