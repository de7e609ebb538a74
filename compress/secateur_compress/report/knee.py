"""Where a noisy curve of loss bends most."""

from collections.abc import Sequence

import numpy as np

_LEAST_BEND = 0.1


def monotone_curve(x: Sequence[float], loss: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """A smooth curve that never falls, through points with at least two different x."""
    from scipy.interpolate import PchipInterpolator
    from scipy.optimize import isotonic_regression

    places, index, counts = np.unique(x, return_inverse=True, return_counts=True)
    fitted = isotonic_regression(np.bincount(index, loss) / counts, weights=counts).x
    grid = np.linspace(places[0], places[-1], 200)
    return grid, PchipInterpolator(places, fitted)(grid)


def knee(grid: np.ndarray, curve: np.ndarray) -> int | None:
    """The index at which the curve lies farthest below its chord, or None if it is nearly straight."""
    rise = curve[-1] - curve[0]
    if rise <= 0:
        return None
    depth = (grid - grid[0]) / (grid[-1] - grid[0]) - (curve - curve[0]) / rise
    return int(depth.argmax()) if depth.max() >= _LEAST_BEND else None
