"""The one way in which a loop is compiled by Numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    loop = numba.njit(nogil=True, fastmath=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # With nowhere to write, it is compiled anew in each process.
        loop.enable_caching()
    return loop
