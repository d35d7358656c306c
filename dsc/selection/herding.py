"""Weighted kernel herding: greedy maximum coverage under a Gaussian similarity.

See Bae, Oliveira and Sutherland, "Uncertainty Herding: One Active Learning Method for All Label
Budgets" (2025), where the weights are a classifier's uncertainties.
"""

import numpy as np

from dsc.types import Array

KERNEL_PRECISION = 2.0  # the similarity of two unit rows is exp(precision × (cosine − 1))


def compute_similarities(left: Array, right: Array) -> Array:
    """Return the (left row, right row) similarities of two arrays of unit-length rows."""
    return np.exp(KERNEL_PRECISION * (left @ right.T - 1))


def compute_coverage(points: Array, centres: Array) -> Array:
    """Return each point's similarity to the nearest of `centres`, or 0 if there is none."""
    cosines = (points @ centres.T).max(axis=1, initial=-np.inf)
    return np.exp(KERNEL_PRECISION * (cosines - 1))


def select_by_herding(points: Array, weights: Array, coverage: Array, count: int) -> list[int]:
    """Greedily select the points that add the most weighted coverage.

    Each step takes the point j that maximizes `Σ_i weights[i] max(k(i, j) − coverage[i], 0)`. Gains
    only decrease, so a stale gain is an upper bound, and few are recomputed.

    Parameters
    ----------
    points : array of shape (point, component)
        Rows of unit length.
    weights, coverage : arrays of shape (point,)
    count : int
        The number of distinct indices to return, or fewer if there are fewer points.
    """
    similarities, weights = compute_similarities(points, points), weights.astype(points.dtype)
    gains, selected = np.maximum(similarities - coverage, 0) @ weights, list[int]()
    while len(selected) < min(count, len(points)):
        index = int(gains.argmax())
        gains[index] = np.maximum(similarities[index] - coverage, 0) @ weights
        if gains[index] >= gains.max():
            selected.append(index)
            gains[index], coverage = -np.inf, np.maximum(coverage, similarities[index])
    return selected
