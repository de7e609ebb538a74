"""The one way in which a loop is compiled by Numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    loop = numba.njit(nogil=True, fastmath=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # With nowhere to write, it is compiled anew in each process.
        loop.enable_caching()
    return loop


def inlined(function: Callable[..., Any]) -> Any:
    """For a step of a compiled loop. A call would cost more than the step."""
    return compiled(function, forceinline=True)
