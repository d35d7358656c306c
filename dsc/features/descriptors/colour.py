"""Colour descriptors: the mean and standard deviation of each colour channel in 4 × 4 cells."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import cv2
import numpy as np
from pydantic import Field

from dsc._native.arrays import allocate_aligned
from dsc._native.jit import kernel
from dsc._native.simd import (
    compute_sqrt,
    load_vector,
    make_zero_vector,
    maximum,
    minimum,
    store_rounded,
    store_vector,
)
from dsc.features.descriptors.geometry import (
    EquivariantDescriptor,
    build_mirror_permutation,
    build_transpose_permutation,
    upscale_small_image,
)
from dsc.features.descriptors.patches import (
    CELLS_PER_AXIS,
    CellSizes,
    MinImageSize,
    Patches,
    PatchStep,
    build_patch_grid,
    concatenate_patches,
)
from dsc.features.descriptors.planes import PLANE_COUNT, compute_cell_means
from dsc.types import Array

STATISTIC_COUNT = 6
DIMENSION_COUNT = CELLS_PER_AXIS * CELLS_PER_AXIS * STATISTIC_COUNT
_MOMENT_ORIGIN = 128  # subtracted first, so that float32 resolves small standard deviations
_WEIGHT_PLANE = 6  # all ones; its mean is the fraction of a cell's window inside the image

_PADDING_BYTES = 8  # after the end of an array, for vector accesses of 4 or 8 values


def _build_moment_table() -> Array:
    """Return the lookup table (colour channel, byte value, plane) of moment contributions.

    A pixel's three entries sum to its centred channels, their squares, and a weight of 1.
    """
    table, values = np.zeros((3, 256, PLANE_COUNT), np.float32), np.arange(256) - _MOMENT_ORIGIN
    for k in range(3):
        table[k, :, k], table[k, :, 3 + k] = values, values**2
    table[0, :, _WEIGHT_PLANE] = 1
    return table


_MOMENT_TABLE = _build_moment_table()


@dataclass(frozen=True)
class ColourDescriptor(EquivariantDescriptor):
    """For each cell, the means of the 8-bit channels of `colour_space`, then their deviations.

    The standard deviations are multiplied by `std_weight`.
    """

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)

    cells: CellSizes = (6,)
    step: PatchStep = 6
    std_weight: Annotated[float, Field(ge=0, le=255)] = 2.0
    min_image_size: MinImageSize = 0  # an image whose longest side is shorter is upscaled to this
    lab_first: bool = False  # convert to `colour_space` before upscaling, which is much faster
    colour_space: Literal["lab", "ycrcb"] = "lab"  # YCrCb is linear, and several times as fast

    @property
    def mirror_permutation(self) -> Array:
        return build_mirror_permutation(np.arange(STATISTIC_COUNT))

    @property
    def transpose_permutation(self) -> Array:
        return build_transpose_permutation(np.arange(STATISTIC_COUNT))

    def __call__(self, image: Array) -> Patches:
        if self.lab_first:
            image = upscale_small_image(
                self._convert_colours(image), self.min_image_size, self.cells
            )
        else:
            image = self._convert_colours(
                upscale_small_image(image, self.min_image_size, self.cells)
            )
        planes = _compute_moment_planes(image, _MOMENT_TABLE)
        return concatenate_patches(
            [self._describe_scale(planes, cell_size) for cell_size in self.cells]
        )

    def _convert_colours(self, image: Array) -> Array:
        rgb = image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
        is_lab = self.colour_space == "lab"
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab if is_lab else cv2.COLOR_RGB2YCrCb)

    def _describe_scale(self, planes: Array, cell_size: int) -> Patches:
        y_axis, x_axis, _ = patch_grid = build_patch_grid(*planes.shape[:2], cell_size, self.step)
        moments = compute_cell_means(planes, y_axis.cell_starts, x_axis.cell_starts, cell_size)
        statistics = np.empty(moments.size + _PADDING_BYTES, np.uint8)
        values = np.empty(len(patch_grid.centres) * DIMENSION_COUNT + _PADDING_BYTES, np.uint8)
        _compute_cell_statistics(
            moments.reshape(-1, PLANE_COUNT), float(self.std_weight), statistics
        )
        _gather_cells(
            statistics, len(x_axis.cell_starts), y_axis.cell_indices, x_axis.cell_indices, values
        )
        return patch_grid.create_patches(values[:-_PADDING_BYTES].reshape(-1, DIMENSION_COUNT))


@kernel
def _compute_moment_planes(image: Array, table: Array) -> Array:
    planes = allocate_aligned((len(image), image.shape[1], PLANE_COUNT), np.float32)
    for pixel in range(image.size // 3):
        moments = make_zero_vector(planes, PLANE_COUNT)
        for k in range(3):
            moments = moments + load_vector(
                table, (256 * k + image.flat[3 * pixel + k]) * PLANE_COUNT, PLANE_COUNT
            )
        store_vector(planes, pixel * PLANE_COUNT, moments)
    return planes


@kernel
def _compute_cell_statistics(moments: Array, std_weight: float, statistics: Array) -> None:
    for i in range(len(moments)):
        scale = np.float32(1) / moments[i, _WEIGHT_PLANE]
        means, squares = (
            load_vector(moments, i * PLANE_COUNT, 4) * scale,
            load_vector(moments, i * PLANE_COUNT + 3, 4),
        )
        deviations = compute_sqrt(maximum(squares * scale - means * means, 0))
        store_rounded(statistics, i * STATISTIC_COUNT, minimum(means + _MOMENT_ORIGIN, 255))
        store_rounded(statistics, i * STATISTIC_COUNT + 3, minimum(deviations * std_weight, 255))


@kernel
def _gather_cells(
    statistics: Array, width: int, y_cell_indices: Array, x_cell_indices: Array, values: Array
) -> None:
    for i in range(len(y_cell_indices)):
        for j in range(len(x_cell_indices)):
            for y in range(CELLS_PER_AXIS):
                for x in range(CELLS_PER_AXIS):
                    cell_values = load_vector(
                        statistics,
                        (y_cell_indices[i, y] * width + x_cell_indices[j, x]) * STATISTIC_COUNT,
                        _PADDING_BYTES,
                    )
                    cell_index = (
                        (i * len(x_cell_indices) + j) * CELLS_PER_AXIS + y
                    ) * CELLS_PER_AXIS + x
                    store_vector(values, cell_index * STATISTIC_COUNT, cell_values)
