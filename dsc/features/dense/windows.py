"""Window features: sparse codes and filter responses, pooled over boxes around a point.

Each cell of 4 × 4 pixels is described and coded once. Any box is then four lookups in a summed-area
table (Crow, 1984), so overlapping windows share all other work.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from dsc._native.arrays import allocate_aligned, allocate_filled
from dsc._native.jit import kernel
from dsc.features.coding.coder import Coder
from dsc.features.coding.codes import Codes
from dsc.features.dense.grid import Block
from dsc.features.dense.pixels import (
    blur_plane,
    compute_log_brightness,
    count_bands,
)
from dsc.features.descriptors.bands import get_composite_image
from dsc.features.descriptors.colour import ColourDescriptor
from dsc.features.descriptors.geometry import compute_pose_permutations
from dsc.features.descriptors.patches import CELLS_PER_AXIS, Patches
from dsc.features.descriptors.planes import (
    PLANE_COUNT,
    compute_cell_means,
    compute_orientation_planes,
)
from dsc.features.descriptors.sift import Sift
from dsc.features.residual.rotation_invariant import RotationInvariantChannel
from dsc.types import Array

CELL_SIZE = 4  # pixels. Window centres are at the corners of cells.
MAX_WINDOW_SIZE = 512
BORDER = 2 * CELL_SIZE  # pixels at each side of an image that belong to no cell
_CONTRAST_SIGMA = 1.5  # cells: the surround that a cell's contrast is measured against
# The distance in pixels beyond a cell on which its values depend.
_CELL_REACH = BORDER + CELL_SIZE * round(2.5 * _CONTRAST_SIGMA)
# Tables hold integers, whose sums are exact. They may overflow, as long as a box's sum does not.
_FIXED_POINT_SCALE = 2**14
_CELLS_PER_STRIP = 24  # rows of cells, whose descriptors stay in the processor's cache
_GRADIENT_GAIN = 8  # brings gradients to the range of the other channels
_LAYOUT_CHANNEL_COUNT = PLANE_COUNT + 3


def build_texture_channels(atom_count: int = 64) -> tuple[RotationInvariantChannel, ...]:
    """Return channels with one patch for each cell, whose codes do not depend on its position."""
    descriptors = {
        "fine texture": Sift((2,), CELL_SIZE, blur_fraction=0.0, root=True),
        "texture": Sift((4,), CELL_SIZE, blur_fraction=0.0, root=True),
        "colour": ColourDescriptor((2,), CELL_SIZE, std_weight=3.0),
    }
    coder = Coder(atom_count, lam=0.5, nonnegative_codes=True, steps=4)
    return tuple(
        RotationInvariantChannel(
            name,
            descriptor,
            coder,
            position_weight=0.0,
            templates=20_000,
            needs_colour=name == "colour",
        )
        for name, descriptor in descriptors.items()
    )


def describe_cells(descriptor: Any, image: Array) -> Patches:
    """Return the patch centred on each cell of `image`, in row-major order."""
    inset = BORDER + (CELL_SIZE - CELLS_PER_AXIS * descriptor.cells[0]) // 2
    crop = np.ascontiguousarray(get_composite_image(image[inset:-inset, inset:-inset]))
    values, positions = descriptor(crop)
    return Patches(values, np.full_like(positions, 0.5))


class SummedTable(NamedTuple):
    """Each channel's sum over the cells above and left of each point of a grid."""

    sums: Array  # int32 of shape (row, column, channel)
    top: int  # the first point, in the image's pixels
    left: int
    step: int  # pixels between points


class ChannelEncoder(NamedTuple):
    descriptor: Any
    encode: Callable[[Patches], Codes]
    atom_count: int


def sum_codes(
    image: Array, block: Block, encoders: Sequence[ChannelEncoder], step: int
) -> SummedTable:
    """Code the cells of `image`, the pixels of `block`, and sum them at multiples of `step`."""
    top, left, bottom, right = block.expand(-BORDER)
    rows, columns = (
        np.arange(start, stop, CELL_SIZE) // step - start // step + 1
        for start, stop in ((top, bottom), (left, right))
    )
    first_atoms = np.cumsum([0, *(encoder.atom_count for encoder in encoders)])
    sums = np.zeros((rows[-1] + 1, columns[-1] + 1, first_atoms[-1]), np.int32)
    for start in range(0, len(rows), _CELLS_PER_STRIP):
        # A patch at the edge of a strip is truncated, so strips overlap by a cell.
        stop, skipped_count = start + _CELLS_PER_STRIP, min(start, 1)
        strip = image[(start - skipped_count) * CELL_SIZE : (stop + 1) * CELL_SIZE + 2 * BORDER]
        for encoder, first_atom in zip(encoders, first_atoms, strict=False):
            offsets, atoms, values = encoder.encode(describe_cells(encoder.descriptor, strip))
            offsets = offsets[skipped_count * len(columns) :]
            _add_codes(offsets, atoms, values, first_atom, rows[start:stop], columns, sums)
    _accumulate_table(sums)
    return SummedTable(sums, top - top % step, left - left % step, step)


def sum_responses(pixel_features: Array, block: Block) -> SummedTable:
    """Sum the blurred bands, the filter responses, and each band's contrast with its surround."""
    band_count = count_bands(len(pixel_features))
    means = [_average_cells(plane) for plane in pixel_features[band_count:]]
    contrasts = [abs(mean - blur_plane(mean, _CONTRAST_SIGMA)) for mean in means[:band_count]]
    return _build_table(np.dstack(means + contrasts), block)


def sum_layout(image: Array, block: Block) -> SummedTable:
    """Sum the gradient orientations, the brightness, and its contrast of either sign."""
    brightness = compute_log_brightness(image)
    tops, lefts = (np.arange(BORDER, length - BORDER, CELL_SIZE) for length in brightness.shape)
    planes = compute_orientation_planes(_GRADIENT_GAIN * blur_plane(brightness, 0.7), PLANE_COUNT)
    orientations, mean = (
        compute_cell_means(planes, tops, lefts, CELL_SIZE),
        _average_cells(brightness),
    )
    contrast = mean - blur_plane(mean, _CONTRAST_SIGMA)
    return _build_table(
        np.dstack([orientations, mean, contrast.clip(0), (-contrast).clip(0)]), block
    )


def _average_cells(plane: Array) -> Array:
    inner = plane[BORDER:-BORDER, BORDER:-BORDER]
    return cv2.resize(inner, None, fx=1 / CELL_SIZE, fy=1 / CELL_SIZE, interpolation=cv2.INTER_AREA)


def _build_table(cells: Array, block: Block) -> SummedTable:
    sums = np.zeros((len(cells) + 1, cells.shape[1] + 1, cells.shape[2]), np.int32)
    sums[1:, 1:] = cells * np.float32(_FIXED_POINT_SCALE) + np.float32(0.5)
    _accumulate_table(sums)
    return SummedTable(sums, block.top + BORDER, block.left + BORDER, CELL_SIZE)


@dataclass(frozen=True)
class WindowPooling:
    """The boxes that describe a window: concentric squares, and optionally grids of 4 × 4 boxes.

    Concentric squares are invariant to 90° rotations and mirroring. The grids, as in HOG, give the
    shape of a small object at the centre.
    """

    version: ClassVar[int] = 1

    size: Annotated[int, Field(ge=8, le=MAX_WINDOW_SIZE)]  # pixels
    has_layout: bool = False

    @property
    def default_stride(self) -> int:
        """The distance between windows in pixels. A layout is sensitive to smaller shifts."""
        return CELL_SIZE * self._count_cells(8 if self.has_layout else 4)

    @property
    def margin(self) -> int:
        """The distance in pixels from a window's centre within which pixels affect it."""
        return CELL_SIZE * max(self._count_cells(2), 2 * self._count_cells(4)) + _CELL_REACH

    def _count_cells(self, divisor: int) -> int:
        """Return `size / divisor` in cells, and at least 1."""
        return max(round(self.size / divisor / CELL_SIZE), 1)

    def _list_boxes(self) -> list[Array]:
        """Return the (box, 3) top, left and side in cells from the centre, for each table."""
        squares = [
            (-radius, -radius, 2 * radius) for radius in map(self._count_cells, (2, 4, 8, 16))
        ]
        offsets = range(-CELLS_PER_AXIS // 2, CELLS_PER_AXIS // 2)
        grids = [
            (row * side, column * side, side)
            for side in sorted(set(map(self._count_cells, (4, 8, 16))))
            for row in offsets
            for column in offsets
        ]
        return [np.array(squares[:2]), np.array(squares), np.array(grids)][: 2 + self.has_layout]

    def find_code_step(self, stride: int) -> int:
        """Return the largest step of `sum_codes` that serves windows at multiples of `stride`."""
        return math.gcd(stride, *(CELL_SIZE * self._list_boxes()[0][:, 0]))

    def pool_windows(self, tables: Sequence[SummedTable], rows: Array, columns: Array) -> Array:
        """Return the (window, feature) float32 square roots of the box means.

        `tables` are of the codes, the responses and any layout. `rows` and `columns` are the
        centres in pixels, which are points of every table.
        """
        pairs = list(zip(tables, self._list_boxes(), strict=True))
        starts = np.cumsum([0, *(table.sums.shape[2] * len(boxes) for table, boxes in pairs)])
        features = np.empty((len(rows), starts[-1]), np.float32)
        for ((sums, top, left, step), boxes), start in zip(pairs, starts, strict=False):
            centres = np.column_stack([rows - top, columns - left]) // step
            radius = -boxes.min() * CELL_SIZE // step
            if (centres < radius).any() or (centres + radius >= sums.shape[:2]).any():
                raise ValueError(f"A window of {self.size} pixels extends beyond the cells.")
            _average_boxes(sums, centres, boxes, step // CELL_SIZE, start, features)
        return features

    def list_pose_permutations(self, feature_count: int) -> Array:
        """Return the (pose, feature) column orders that rotate or mirror a window."""
        if not self.has_layout:
            return np.arange(feature_count)[None]
        grid, box_count = _get_layout_permutations(), len(self._list_boxes()[-1])
        starts = range(
            feature_count - box_count * _LAYOUT_CHANNEL_COUNT, feature_count, grid.shape[1]
        )
        invariant = np.tile(np.arange(starts[0]), (len(grid), 1))
        return np.hstack([invariant, *(start + grid for start in starts)])


@cache
def _get_layout_permutations() -> Array:
    """Extend SIFT's permutations to one grid, whose boxes have further channels."""
    boxes, bins = np.divmod(compute_pose_permutations(Sift()).astype(int), PLANE_COUNT)
    channels = np.tile(np.arange(_LAYOUT_CHANNEL_COUNT), (len(bins), CELLS_PER_AXIS**2, 1))
    channels[..., :PLANE_COUNT] = bins.reshape(len(bins), -1, PLANE_COUNT)
    return (boxes[:, ::PLANE_COUNT, None] * _LAYOUT_CHANNEL_COUNT + channels).reshape(len(bins), -1)


@kernel
def _add_codes(
    offsets: Array,
    atoms: Array,
    values: Array,
    first_atom: int,
    rows: Array,
    columns: Array,
    sums: Array,
) -> None:
    for y in range(len(rows)):
        for x in range(len(columns)):
            row, column, cell = np.uint64(rows[y]), np.uint64(columns[x]), y * len(columns) + x
            for entry in range(offsets[cell], offsets[cell + 1]):
                atom = np.uint64(first_atom + atoms[entry])
                sums[row, column, atom] += np.int32(values[entry] * np.float32(_FIXED_POINT_SCALE))


@kernel
def _accumulate_table(table: Array) -> None:
    """Replace each cell by the sum of those above and left of it, including itself."""
    channel_count = table.shape[2]
    for y in range(1, len(table)):
        row_sums = allocate_filled(channel_count, 0, np.int32)
        for x in range(1, table.shape[1]):
            for k in range(channel_count):
                row_sums[k] += table[y, x, k]
            for k in range(channel_count):
                table[y, x, k] = row_sums[k] + table[y - 1, x, k]


@kernel
def _average_boxes(
    table: Array, centres: Array, boxes: Array, cells_per_step: int, start: int, out: Array
) -> None:
    channel_count = table.shape[2]
    means, scales = (
        allocate_aligned(len(boxes) * channel_count, np.float32),
        allocate_aligned(len(boxes), np.float32),
    )
    steps = allocate_aligned((len(boxes), 3), np.int64)
    for box in range(len(boxes)):
        scales[box] = 1 / (_FIXED_POINT_SCALE * boxes[box, 2] ** 2)
        for k in range(3):
            steps[box, k] = boxes[box, k] // cells_per_step
    for i in range(len(centres)):
        for box in range(len(boxes)):
            y, x, side = centres[i, 0] + steps[box, 0], centres[i, 1] + steps[box, 1], steps[box, 2]
            top, bottom = np.uint64(y), np.uint64(y + side)
            left, right, scale = np.uint64(x), np.uint64(x + side), scales[box]
            for k in range(channel_count):
                total = table[bottom, right, k] - table[bottom, left, k]
                total += table[top, left, k] - table[top, right, k]
                means[np.uint64(box * channel_count + k)] = np.float32(np.int32(total)) * scale
        for k in range(len(means)):
            out[i, np.uint64(start + k)] = np.sqrt(means[k])
