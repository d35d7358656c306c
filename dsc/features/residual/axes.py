"""Projection of uint8 descriptors onto axes that are quantized to 7-bit integers.

x86 multiplies bytes four times as fast as float32, and the sums are exact on every processor.
"""

from typing import Any

import numpy as np

from dsc._native.arrays import allocate_aligned, view_as_dtype
from dsc._native.jit import kernel
from dsc._native.simd import (
    TILE_LANES,
    broadcast_element,
    cast_to_float32,
    load_vector,
    make_zero_vector,
    multiply_add_quads,
    store_vector,
)
from dsc.features.coding.pca import pad_columns
from dsc.types import Array

_MAX_QUANTIZED_VALUE = 63  # AVX2 adds two products in an int16, which must not overflow
_NO_PERMUTATION_INDICES = np.empty(0, np.int32)


def round_axes(axes: Array) -> Array:
    """Quantize and dequantize (dimension, axis) floats, giving the values `QuantizedAxes` uses."""
    integers, scales = _quantize_axes(axes)
    return integers * scales


def _quantize_axes(axes: Array) -> tuple[Array, Array]:
    """Return the rounded integer values, and the scale of each axis."""
    scales = (np.abs(axes).max(axis=0) + np.float32(1e-30)) / np.float32(_MAX_QUANTIZED_VALUE)
    return np.rint(axes / scales), scales


class QuantizedAxes:
    """A projection matrix, quantized and packed for integer SIMD products.

    Parameters
    ----------
    axes : array of shape (dimension, axis)
        The float projection matrix.
    width : int
        The number of output columns after zero-padding, a multiple of `TILE_LANES`.
    permutations : array of shape (permutation, dimension), optional
        Permutations to apply to a descriptor before projecting it. For speed, their inverses are
        applied to `axes` once instead.
    """

    def __init__(self, axes: Array, width: int, permutations: Array | None = None) -> None:
        self._dimension_count = len(axes)
        permutations = np.arange(len(axes))[None] if permutations is None else permutations
        if permutations.shape[1] != len(axes) or len(axes) % 4:
            raise ValueError("The axes and permutations need equal dimensions, a multiple of 4.")
        integers, scales = _quantize_axes(pad_columns(axes, width))
        self._scales = np.where(integers.any(axis=0), scales, 0)
        # Pack four int8 dimensions into each int32.
        quads = integers[np.argsort(permutations, axis=1)].reshape(len(permutations), -1, 4, width)
        self._panels = allocate_aligned((*quads.shape[:2], width), np.int32)
        self._panels.view(np.int8).reshape(-1, width, 4)[:] = quads.reshape(-1, 4, width).swapaxes(
            1, 2
        )

    def project_rows(
        self, values: Array, permutation_indices: Array = _NO_PERMUTATION_INDICES
    ) -> Array:
        """Return `values @ axes` as float32 of shape (row, width).

        With `permutation_indices`, row i is first permuted by
        `permutations[permutation_indices[i]]`.
        """
        if values.shape[1] != self._dimension_count or values.dtype != np.uint8:
            raise ValueError(f"Rows of {values.shape[1]} {values.dtype} do not fit the axes.")
        return _project_quantized(
            np.ascontiguousarray(values), permutation_indices, self._panels, self._scales
        )


@kernel
def _project_quantized(
    values: Array, permutation_indices: Array, panels: Array, scales: Array
) -> Array:
    quads = view_as_dtype(values, np.int32)
    (row_count, depth), width = quads.shape, len(scales)
    out, selected_rows = (
        allocate_aligned((row_count, width), np.float32),
        allocate_aligned(row_count + 1, np.int64),
    )
    for permutation_index in range(len(panels)):
        selected_count: Any = np.uint64(0)
        for row in range(row_count):
            selected_rows[selected_count] = row
            # Branchless, since the condition is unpredictable.
            selected_count += np.uint64(
                permutation_indices[row] == permutation_index
                if len(permutation_indices)
                else permutation_index == 0
            )
        last = int(np.int64(selected_count)) - 1
        for start in range(0, last + 1, 4):
            i, j = selected_rows[start], selected_rows[min(start + 1, last)]
            m, n = selected_rows[min(start + 2, last)], selected_rows[min(start + 3, last)]
            for column in range(0, width, TILE_LANES):
                a = b = c = d = make_zero_vector(panels, TILE_LANES)
                for k in range(depth):
                    columns = load_vector(
                        panels, (permutation_index * depth + k) * width + column, TILE_LANES
                    )
                    a = multiply_add_quads(
                        a, broadcast_element(quads, i * depth + k, TILE_LANES), columns
                    )
                    b = multiply_add_quads(
                        b, broadcast_element(quads, j * depth + k, TILE_LANES), columns
                    )
                    c = multiply_add_quads(
                        c, broadcast_element(quads, m * depth + k, TILE_LANES), columns
                    )
                    d = multiply_add_quads(
                        d, broadcast_element(quads, n * depth + k, TILE_LANES), columns
                    )
                tile_scales = load_vector(scales, column, TILE_LANES)
                store_vector(out, i * width + column, cast_to_float32(a) * tile_scales)
                store_vector(out, j * width + column, cast_to_float32(b) * tile_scales)
                store_vector(out, m * width + column, cast_to_float32(c) * tile_scales)
                store_vector(out, n * width + column, cast_to_float32(d) * tile_scales)
    return out
