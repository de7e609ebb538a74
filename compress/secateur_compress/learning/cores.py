"""Small models gain little from a second core, so several are trained at once, each on a core of its own."""

from collections.abc import Callable, Iterable

import torch
from threadpoolctl import threadpool_limits

from secateur_core.threads import Item, Result, side_by_side


def on_separate_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    cores = torch.get_num_threads()
    try:
        with threadpool_limits(1, "blas"):
            torch.set_num_threads(1)
            return side_by_side(function, items, cores)
    finally:
        torch.set_num_threads(cores)
