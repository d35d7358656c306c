"""Residual statistics by cell, from which those of overlapping windows are sums.

A patch is coded once, with its position in the tile that contains it. A window that straddles four
tiles has each such position once, so its sums are those of a cyclically shifted tile.
"""

import numpy as np

from dsc._native.jit import kernel
from dsc.features.coding.base import Arrays
from dsc.features.coding.codes import Codes
from dsc.features.coding.pca import normalize_rows
from dsc.features.residual.moments import TILES_PER_REGION, WINDOW_SIGMA, PoolingLevel
from dsc.features.residual.rotation_invariant import RotationInvariantChannel
from dsc.types import Array


def can_sum_cells(channel: object) -> bool:
    """Return whether all blocks of `channel` are invariant to the pose of the patches."""
    return (
        isinstance(channel, RotationInvariantChannel)
        and bool(channel.position_weight)
        and not (channel.upright_levels or any(chiral for *_, chiral in channel.levels))
    )


def create_cell_sums(channel: RotationInvariantChannel, cell_count: int) -> list[Array]:
    """Return a zero (cell, region, atom, dimension) array for each of `channel.levels`."""
    shape = channel.coder.atoms, channel.component_count + 2
    return [
        np.zeros((cell_count, rows * columns, *shape), np.float32)
        for _, rows, columns, _ in channel.levels
    ]


def add_cell_moments(
    channel: RotationInvariantChannel,
    arrays: Arrays,
    rows: Array,
    codes: Codes,
    cell_indices: Array,
    level_sums: list[Array],
) -> None:
    """Add the moments of one tile's coded `rows` to the cells at (patch,) `cell_indices`.

    `level_sums` comes from `create_cell_sums`.
    """
    positions = rows[:, -2:] / channel.position_weight + 0.5  # in each patch's canonical pose
    precisions = 1 / arrays["variances"]
    for level, sums in zip(map(PoolingLevel._make, channel.levels), level_sums, strict=True):
        y_weights = _weigh_regions(positions[:, 0], level.row_count)
        x_weights = _weigh_regions(positions[:, 1], level.column_count)
        weights = (y_weights[:, :, None] * x_weights[:, None]).reshape(len(rows), -1)
        _add_moments(
            rows, *codes, cell_indices, weights, arrays["centres"], precisions, level.order, sums
        )


def _weigh_regions(positions: Array, region_count: int) -> Array:
    """Return the (patch, region) weights of `pool_residuals` along one axis."""
    if region_count == 1:
        return np.ones((len(positions), 1), np.float32)
    tile_count = TILES_PER_REGION * region_count
    distances = (
        (np.arange(tile_count)[:, None] + 0.5) / TILES_PER_REGION - np.arange(region_count) - 0.5
    )
    weights = np.exp(-0.5 * (distances / WINDOW_SIGMA) ** 2).astype(np.float32)
    return weights.take((positions * tile_count).astype(int), axis=0, mode="clip")


def normalize_moments(sums: Array) -> Array:
    """Convert (window, region, atom, dimension) sums to the (window, feature) block of a level."""
    features = np.empty_like(sums)
    _apply_power_normalization(
        sums.reshape(-1, sums.shape[-1]), features.reshape(-1, sums.shape[-1])
    )
    features = features.reshape(len(sums), -1)
    return normalize_rows(features, out=features)


@kernel
def _apply_power_normalization(sums: Array, out: Array) -> None:
    for i in range(len(sums)):
        energy = np.float32(1e-12)
        for k in range(sums.shape[1]):
            energy += abs(sums[i, k])
        scale = np.float32(1) / np.sqrt(np.sqrt(energy))
        for k in range(sums.shape[1]):
            out[i, k] = np.copysign(np.sqrt(abs(sums[i, k])), sums[i, k]) * scale


@kernel
def _add_moments(
    rows: Array,
    offsets: Array,
    atoms: Array,
    values: Array,
    cell_indices: Array,
    weights: Array,
    centres: Array,
    precisions: Array,
    order: int,
    sums: Array,
) -> None:
    moments = np.empty(rows.shape[1], np.float32)
    for i in range(len(rows)):
        cell = np.uint64(cell_indices[i])
        for entry in range(offsets[i], offsets[i + 1]):
            atom = np.uint64(atoms[entry])
            for k in range(len(moments)):
                residual = rows[i, k] - centres[atom, k]
                excess = residual * residual * precisions[atom, k] - np.float32(1)
                moments[k] = residual if order == 1 else excess
            for region in range(weights.shape[1]):
                weight = weights[i, region] * values[entry]
                for k in range(len(moments)):
                    sums[cell, region, atom, k] += weight * moments[k]
