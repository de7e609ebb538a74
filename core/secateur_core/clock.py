"""The clock of processes that run for long."""

import time

_JUMP_SECONDS = 5.0
_BELIEVED_AFTER = 60.0


class SteadyClock:
    """Unix time, which follows a jump of the system's clock only once that has lasted a minute.

    One wrong reading would otherwise close attribution windows, end a ramp and age the journal.
    """

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._jumped_at: float | None = None

    def __call__(self) -> float:
        wall, elapsed = time.time(), time.monotonic()
        if abs(wall - elapsed - self._offset) > _JUMP_SECONDS:
            jumped_at = self._jumped_at = self._jumped_at or elapsed
            if elapsed - jumped_at < _BELIEVED_AFTER:
                return elapsed + self._offset
        self._offset, self._jumped_at = wall - elapsed, None
        return wall
