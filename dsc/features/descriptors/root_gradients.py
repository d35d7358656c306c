"""Dense gradient histograms that keep their contrast: SIFT's cells, without its normalization."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import cv2
import numpy as np
from pydantic import Field

from dsc.features.descriptors.geometry import EquivariantDescriptor
from dsc.features.descriptors.patches import (
    CELLS_PER_AXIS,
    Patches,
    PatchStep,
    build_patch_grid,
    convert_to_grey,
    ensure_min_size,
)
from dsc.features.descriptors.planes import (
    PLANE_COUNT,
    build_gaussian_taps,
    compute_cell_means,
    compute_orientation_planes,
)
from dsc.features.descriptors.sift import Sift
from dsc.types import Array

_BLUR_SIGMA = 0.8  # pixels


@dataclass(frozen=True)
class RootGradients(EquivariantDescriptor):
    """The square root of the mean gradient in each of 8 orientations, for 4 × 4 cells."""

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)

    cell_size: Annotated[int, Field(ge=2, le=32)] = 8
    step: PatchStep = 8

    @property
    def mirror_permutation(self) -> Array:
        return Sift().mirror_permutation

    @property
    def transpose_permutation(self) -> Array:
        return Sift().transpose_permutation

    def __call__(self, image: Array) -> Patches:
        grey = ensure_min_size(convert_to_grey(image), CELLS_PER_AXIS * self.cell_size)
        taps = build_gaussian_taps(_BLUR_SIGMA)
        planes = compute_orientation_planes(
            cv2.sepFilter2D(grey, cv2.CV_32F, taps, taps), PLANE_COUNT
        )
        y_axis, x_axis, centres = grid = build_patch_grid(*grey.shape, self.cell_size, self.step)
        means = compute_cell_means(planes, y_axis.cell_starts, x_axis.cell_starts, self.cell_size)
        cell_indices = (
            means.shape[1] * y_axis.cell_indices[:, None, :, None] + x_axis.cell_indices[:, None]
        )
        cells = np.sqrt(means.clip(0)).reshape(-1, PLANE_COUNT).take(cell_indices, axis=0)
        return grid.create_patches(cells.reshape(len(centres), -1))
