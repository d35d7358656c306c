"""Contour descriptors: SIFT's layout over unsigned luminance and colour edges."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import cv2
import numpy as np
from pydantic import Field

from dsc._native.arrays import allocate_aligned, allocate_filled
from dsc._native.jit import kernel
from dsc._native.simd import LANES, round_up
from dsc.features.descriptors.geometry import (
    EquivariantDescriptor,
    build_mirror_permutation,
    build_transpose_permutation,
    upscale_small_image,
)
from dsc.features.descriptors.patches import (
    CELLS_PER_AXIS,
    BlurSigma,
    CellSizes,
    ContrastThreshold,
    MinImageSize,
    Patches,
    PatchStep,
    concatenate_patches,
    ensure_min_size,
)
from dsc.features.descriptors.planes import (
    PLANE_COUNT,
    build_gaussian_taps,
    compute_row_gradient,
    filter_flat,
    split_by_orientation,
)
from dsc.features.descriptors.sift import compute_sift_patches
from dsc.types import Array

# RGB to opponent colour channels: luminance, red-green and yellow-blue.
RGB_TO_OPPONENT = np.array([[0.299, 0.587, 0.114], [1, -1, 0], [0.5, 0.5, -1]], np.float32)
REFERENCE_EDGE_MAGNITUDE = 10.0  # grey levels per pixel; unchanged by `power`


@dataclass(frozen=True)
class ContourDescriptor(EquivariantDescriptor):
    """RootSIFT-style histograms of 8 unsigned orientations over 180°.

    Each channel's gradient is squared as a complex number, and the squares are summed (the
    double-angle form of the structure tensor). Opposite gradients then agree, so a contour has the
    same descriptor on a lighter or a darker background. The square root of the sum gives the edge's
    orientation and magnitude.
    """

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)

    cells: CellSizes = (4, 6, 8)
    # The patch step of each octave. Each octave halves the image size.
    steps: Annotated[tuple[PatchStep, ...], Field(min_length=1, max_length=6)] = (6,)
    contrast: ContrastThreshold = 5.0
    blur_sigma: BlurSigma = 0.8  # pixels
    # The exponent of the edge magnitude. Above 1, contours outweigh texture.
    power: Annotated[float, Field(ge=0, le=8)] = 1.5
    min_image_size: MinImageSize = 0  # an image whose longest side is shorter is upscaled to this

    @property
    def mirror_permutation(self) -> Array:
        return build_mirror_permutation(-np.arange(PLANE_COUNT) % PLANE_COUNT)

    @property
    def transpose_permutation(self) -> Array:
        return build_transpose_permutation(
            (PLANE_COUNT // 2 - np.arange(PLANE_COUNT)) % PLANE_COUNT
        )

    def __call__(self, image: Array) -> Patches:
        image, patches_by_scale = upscale_small_image(image, self.min_image_size, self.cells), []
        for octave, step in enumerate(self.steps):
            if octave:
                size = image.shape[1] // 2, image.shape[0] // 2
                image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            compute_planes = self.compute_planes(
                ensure_min_size(image, CELLS_PER_AXIS * max(self.cells))
            )
            patches_by_scale += [
                compute_sift_patches(compute_planes, cell_size, step, self.contrast, True)
                for cell_size in self.cells
            ]
        return concatenate_patches(patches_by_scale)

    def compute_planes(self, image: Array) -> Array:
        """Return (height, width, 8) edge magnitudes by orientation.

        Bin 0 is a gradient along x, and the angle increases towards +y.
        """
        width, taps = image.shape[1], build_gaussian_taps(self.blur_sigma)
        radius = len(taps) // 2
        stride = round_up(max(width + 2 * radius, LANES), 16)
        # One extra row, since the blur reads past the last one.
        margins = radius, radius + 1, radius, stride - width - radius
        pixels = cv2.copyMakeBorder(image, *margins, cv2.BORDER_REFLECT_101)
        squared_gradients = _sum_squared_gradients(
            pixels.reshape(len(pixels), -1), stride, taps, width, RGB_TO_OPPONENT
        )
        # Without AVX-512, `np.power` takes four times as long.
        cv2.pow(squared_gradients[2], self.power / 4, squared_gradients[2])
        return split_by_orientation(
            squared_gradients, PLANE_COUNT, REFERENCE_EDGE_MAGNITUDE ** (1 - self.power)
        )


@kernel
def _sum_squared_gradients(
    pixels: Array, stride: int, taps: Array, width: int, colour_matrix: Array
) -> Array:
    """Blur each colour channel, and sum the squares of the channels' complex gradients.

    Each row of `pixels` holds `stride` grey or RGB pixels, including the padding for the blur.
    Returns (3, height, width): the real part, imaginary part and squared modulus of the sum.
    """
    height, tap_range, f32 = len(pixels) - len(taps), (0, len(taps)), np.float32
    channel, scratch = (
        allocate_aligned((len(pixels), stride), f32),
        allocate_aligned((height + 1, stride), f32),
    )
    squared_gradients, row_gradient = (
        allocate_filled((3, height, width), 0, f32),
        allocate_aligned((2, 1, width), f32),
    )
    is_grey = pixels.shape[1] == stride
    for channel_index in range(1 if is_grey else len(colour_matrix)):
        red, green, blue = (
            colour_matrix[channel_index, 0],
            colour_matrix[channel_index, 1],
            colour_matrix[channel_index, 2],
        )
        for y in range(len(pixels)):
            if is_grey:
                for x in range(stride):
                    channel[y, x] = pixels[y, x]
            else:
                for x in range(stride):
                    r, g, b = pixels[y, 3 * x], pixels[y, 3 * x + 1], pixels[y, 3 * x + 2]
                    channel[y, x] = red * r + green * g + blue * b
        # Blur vertically, then horizontally. The result starts at `channel[0, 0]`.
        filter_flat(channel, 0, stride, taps, tap_range, scratch, 0, scratch.size)
        filter_flat(scratch, 0, 1, taps, tap_range, channel, 0, height * stride)
        for y in range(height):
            compute_row_gradient(channel[:height], y, row_gradient, 0)
            for x in range(width):
                dx, dy = row_gradient[0, 0, x], row_gradient[1, 0, x]
                real, imaginary = (
                    squared_gradients[0, y, x] + dx * dx - dy * dy,
                    squared_gradients[1, y, x] + (dx + dx) * dy,
                )
                squared_gradients[0, y, x], squared_gradients[1, y, x] = real, imaginary
                squared_gradients[2, y, x] = real * real + imaginary * imaginary
    return squared_gradients
