"""Coreset selection, and the reconstruction cost of locality-constrained linear coding (LLC)."""

import numpy as np

from dsc._native.arrays import allocate_aligned
from dsc._native.jit import kernel
from dsc._native.simd import load_vector, make_zero_vector, reduce_sum, store_vector
from dsc.types import Array

VECTOR_WIDTH = 16  # the dimension count of `compute_llc_costs` must be a multiple of this


def select_coreset(points: Array, count: int) -> Array:
    """Return the indices of `count` of the (point, dimension) `points`, by greedy k-center.

    The first is point 0, and each later one is the point farthest from all earlier ones
    (Gonzalez, 1985). Indices repeat once every distinct point is selected.
    """
    padded_count = -(-len(points) // VECTOR_WIDTH) * VECTOR_WIDTH
    padded = np.asarray(points, np.float32).take(np.arange(padded_count), axis=0, mode="clip")
    panels = padded.reshape(-1, VECTOR_WIDTH, points.shape[1]).transpose(0, 2, 1).copy()
    indices = np.zeros(count, np.int64)
    _select_farthest(panels, np.full(padded_count, np.inf, np.float32), indices)
    return indices


@kernel
def _select_farthest(panels: Array, distances: Array, indices: Array) -> None:
    panel_count, dimension_count, _ = panels.shape
    centre, squares = np.empty(dimension_count, np.float32), np.empty_like(distances)
    for rank in range(1, len(indices)):
        for k in range(dimension_count):
            centre[k] = panels[
                indices[rank - 1] // VECTOR_WIDTH, k, indices[rank - 1] % VECTOR_WIDTH
            ]
        for panel in range(panel_count):
            total = make_zero_vector(panels, VECTOR_WIDTH)
            for k in range(dimension_count):
                offset = (panel * dimension_count + k) * VECTOR_WIDTH
                difference = load_vector(panels, offset, VECTOR_WIDTH) - centre[k]
                total = total + difference * difference
            store_vector(squares, panel * VECTOR_WIDTH, total)
        for i in range(len(distances)):
            distances[i] = min(distances[i], squares[i])
        # Non-negative floats have the order of their bits, and an integer maximum is vectorized.
        bits, max_bits = distances.view(np.int32), np.int32(0)
        for i in range(len(bits)):
            max_bits = max(max_bits, bits[i])
        while bits[indices[rank]] != max_bits:
            indices[rank] += 1


@kernel
def compute_llc_costs(points: Array, atoms: Array, neighbours: Array, ridge: float) -> Array:
    """Return each point's minimum of `‖x − Uv‖² + ridge tr(C) ‖v‖²`, subject to `Σv = 1`.

    U holds the point's `neighbours` (point, k) among the `atoms`, and C is their scatter matrix
    about x. The minimum is `1 / (1' (C + ridge tr(C) I)⁻¹ 1)`, so the code v is never formed.
    """
    (point_count, k), dimension_count, f32 = neighbours.shape, points.shape[1], np.float32
    costs, factor = np.empty(point_count, f32), np.empty((k + 1, k), f32)
    inverse_pivots = np.empty(k, f32)
    differences = allocate_aligned((k, dimension_count), f32)
    for i in range(point_count):
        trace = f32(0)
        for a in range(k):
            for d in range(0, dimension_count, VECTOR_WIDTH):
                atom = load_vector(atoms, neighbours[i, a] * dimension_count + d, VECTOR_WIDTH)
                point = load_vector(points, i * dimension_count + d, VECTOR_WIDTH)
                store_vector(differences, a * dimension_count + d, atom - point)
            for b in range(a + 1):
                total = make_zero_vector(points, VECTOR_WIDTH)
                for d in range(0, dimension_count, VECTOR_WIDTH):
                    total = total + load_vector(
                        differences, a * dimension_count + d, VECTOR_WIDTH
                    ) * load_vector(differences, b * dimension_count + d, VECTOR_WIDTH)
                factor[a, b] = reduce_sum(total)
            trace += factor[a, a]
            factor[k, a] = 1
        # An LDL' factorization, with the vector of ones as an extra row.
        quadratic_form = f32(0)
        for b in range(k):
            inverse_pivots[b] = f32(1) / (factor[b, b] + f32(ridge) * trace + f32(1e-20))
            quadratic_form += factor[k, b] * factor[k, b] * inverse_pivots[b]
            for a in range(b + 1, k + 1):
                for c in range(b + 1, min(a + 1, k)):
                    factor[a, c] -= factor[a, b] * factor[c, b] * inverse_pivots[b]
        costs[i] = f32(1) / quadratic_form
    return costs
