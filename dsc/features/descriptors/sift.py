"""Dense SIFT: 4 × 4 cells of 8 orientations for each patch of a grid."""

from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np

from dsc._native.arrays import allocate_aligned
from dsc._native.jit import kernel
from dsc._native.simd import (
    load_vector,
    minimum,
    reduce_sum,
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
    BYTE_SCALE,
    CELLS_PER_AXIS,
    BlurSigma,
    CellSizes,
    ContrastThreshold,
    MinImageSize,
    PatchDescriptor,
    Patches,
    PatchStep,
    build_patch_grid,
    concatenate_patches,
    convert_to_grey,
    ensure_min_size,
)
from dsc.features.descriptors.planes import (
    PLANE_COUNT,
    build_gaussian_taps,
    compute_cell_means,
    compute_orientation_planes,
)
from dsc.types import Array

DIMENSION_COUNT = CELLS_PER_AXIS * CELLS_PER_AXIS * PLANE_COUNT
CLIP_THRESHOLD = 0.2


@dataclass(frozen=True)
class Sift(EquivariantDescriptor):
    """Dense upright SIFT with a flat window.

    Each descriptor is L2-normalized, clipped at 0.2 and normalized again. If its original norm was
    below `contrast` (grey levels per pixel), it is scaled by norm / contrast, so that noise on a
    flat surface is not amplified.
    """

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)

    cells: CellSizes = (4,)
    step: PatchStep = 8
    contrast: ContrastThreshold = 5.0
    blur_fraction: BlurSigma = 0.2  # the Gaussian's sigma, as a fraction of the cell size
    root: bool = False  # RootSIFT: square roots of the L1-normalized values
    min_image_size: MinImageSize = 0  # an image whose longest side is shorter is upscaled to this

    @property
    def mirror_permutation(self) -> Array:
        return build_mirror_permutation((PLANE_COUNT // 2 - np.arange(PLANE_COUNT)) % PLANE_COUNT)

    @property
    def transpose_permutation(self) -> Array:
        return build_transpose_permutation(
            (PLANE_COUNT // 4 - np.arange(PLANE_COUNT)) % PLANE_COUNT
        )

    def __call__(self, image: Array) -> Patches:
        grey = upscale_small_image(convert_to_grey(image), self.min_image_size, self.cells)
        patches_by_scale: list[Patches] = []
        for cell_size in self.cells:
            if self.blur_fraction or not patches_by_scale:
                taps = build_gaussian_taps(self.blur_fraction * cell_size)
                planes = compute_orientation_planes(
                    cv2.sepFilter2D(grey, cv2.CV_32F, taps, taps), PLANE_COUNT
                )
            patches_by_scale.append(
                compute_sift_patches(planes, cell_size, self.step, self.contrast, self.root)
            )
        return concatenate_patches(patches_by_scale)


@dataclass(frozen=True)
class OpenCvSift(PatchDescriptor):
    """OpenCV's upright SIFT on the same grid as `Sift`, without a contrast threshold."""

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)

    cells: CellSizes = (4,)
    step: PatchStep = 8

    def __call__(self, image: Array) -> Patches:
        grey = ensure_min_size(convert_to_grey(image), CELLS_PER_AXIS * max(self.cells))
        return concatenate_patches(
            [self._describe_scale(grey, cell_size) for cell_size in self.cells]
        )

    def _describe_scale(self, grey: Array, cell_size: int) -> Patches:
        patch_grid = build_patch_grid(*grey.shape, cell_size, self.step)
        # OpenCV's window is six times a key point's size.
        keypoints = [
            cv2.KeyPoint(x, y, CELLS_PER_AXIS * cell_size / 6, 0)
            for y, x in (patch_grid.centres * grey.shape - 0.5).tolist()
        ]
        _, values = cv2.SIFT.create().compute(grey, keypoints)
        return patch_grid.create_patches(np.asarray(values, np.uint8))


def compute_sift_patches(
    planes: Array, cell_size: int, step: int, contrast: float, root: bool
) -> Patches:
    """Apply SIFT's cell pooling and normalization to any (height, width, 8) planes."""
    y_axis, x_axis, _ = patch_grid = build_patch_grid(*planes.shape[:2], cell_size, step)
    means = compute_cell_means(planes, y_axis.cell_starts, x_axis.cell_starts, cell_size)
    if root:  # once per cell, since patches share cells
        np.sqrt(means, out=means)
    values = np.empty((len(patch_grid.centres), DIMENSION_COUNT), np.uint8)
    _assemble_descriptors(
        means, y_axis.cell_indices, x_axis.cell_indices, float(contrast), root, values
    )
    return patch_grid.create_patches(values)


@kernel
def _assemble_descriptors(
    means: Array,
    y_cell_indices: Array,
    x_cell_indices: Array,
    contrast: float,
    root: bool,
    out: Array,
) -> None:
    """Gather each patch's cells, normalize them, and write uint8 descriptors to `out`.

    With `root`, `means` holds the square roots of the cell means. Each step loops over a whole row
    of patches, which hides the latency of the reductions.
    """
    f32, column_count = np.float32, len(x_cell_indices)
    row_buffer = allocate_aligned(column_count * DIMENSION_COUNT, f32)
    norms, limits = allocate_aligned(column_count, f32), allocate_aligned(column_count, f32)
    energies = allocate_aligned(column_count, f32)
    for i in range(len(y_cell_indices)):
        for y in range(CELLS_PER_AXIS):
            row_offset = y_cell_indices[i, y] * means.shape[1]
            for j in range(column_count):
                for x in range(CELLS_PER_AXIS):
                    cell_values = load_vector(
                        means, (row_offset + x_cell_indices[j, x]) * PLANE_COUNT, PLANE_COUNT
                    )
                    store_vector(
                        row_buffer,
                        j * DIMENSION_COUNT + (y * CELLS_PER_AXIS + x) * PLANE_COUNT,
                        cell_values,
                    )
        for j in range(column_count):
            values = load_vector(row_buffer, j * DIMENSION_COUNT, DIMENSION_COUNT)
            if root:
                values = values * values
            norms[j] = reduce_sum(values * values)
        for j in range(column_count):
            norms[j] = np.sqrt(norms[j] + f32(1e-12))
            limit = f32(CLIP_THRESHOLD) * norms[j]
            limits[j] = np.sqrt(limit) if root else limit
        for j in range(column_count):
            values = minimum(
                load_vector(row_buffer, j * DIMENSION_COUNT, DIMENSION_COUNT), limits[j]
            )
            energies[j] = reduce_sum(values * values) + f32(1e-12)
        for j in range(column_count):
            norms[j] *= f32(BYTE_SCALE) / max(norms[j], f32(contrast)) / np.sqrt(energies[j])
        for j in range(column_count):
            values = load_vector(row_buffer, j * DIMENSION_COUNT, DIMENSION_COUNT) * norms[j]
            values = minimum(values, min(limits[j] * norms[j], f32(255)))
            store_rounded(out, (i * column_count + j) * DIMENSION_COUNT, values)
