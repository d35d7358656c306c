"""Blocks of an image, the grid of windows that covers one, and interpolation of their scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dsc._native.arrays import allocate_aligned
from dsc._native.jit import kernel
from dsc.types import Array

_EXPONENT_BITS = 10  # exp(x) is approximated by (1 + x / n) ** n, with n = 2 ** _EXPONENT_BITS


class Block(NamedTuple):
    """A rectangle of pixels, which may extend beyond its image."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_points(cls, rows: Array, columns: Array, margin: int) -> Block:
        """Return the bounding box of pixel corners, expanded by `margin`."""
        corners = rows.min(), columns.min(), rows.max(), columns.max()
        return cls(*map(int, corners)).expand(margin)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def get_slices(self, origin: Block | None = None) -> tuple[slice, slice]:
        """Return the rows and columns in the image, or else in the array of the block `origin`."""
        y, x = origin[:2] if origin else (0, 0)
        return slice(self.top - y, self.bottom - y), slice(self.left - x, self.right - x)

    def expand(self, margin: int) -> Block:
        return Block(
            self.top - margin, self.left - margin, self.bottom + margin, self.right + margin
        )

    def split(self, height: int, width: int) -> Iterator[Block]:
        """Yield blocks of at most `height` × `width` pixels, in row-major order."""
        for top in range(self.top, self.bottom, height):
            for left in range(self.left, self.right, width):
                yield Block(
                    top, left, min(top + height, self.bottom), min(left + width, self.right)
                )


class WindowGrid(NamedTuple):
    """The centres of the windows that surround every pixel of `block`, as pixel corners."""

    block: Block
    rows: Array
    columns: Array
    stride: int

    @classmethod
    def from_block(cls, block: Block, stride: int, offset: int = 0) -> WindowGrid:
        """Select the centres at `offset` plus multiples of `stride`, which all blocks share."""
        rows, columns = (
            np.arange(start - (start - offset) % stride, stop + stride, stride)
            for start, stop in ((block.top, block.bottom), (block.left, block.right))
        )
        return cls(block, rows, columns, stride)

    def interpolate_columns(self, scores: Array) -> Array:
        """Interpolate (row, class, column) `scores` linearly to each pixel column of the block."""
        offsets = np.arange(self.block.left, self.block.right) + 0.5 - self.columns[0]
        indices, remainders = np.divmod(offsets, self.stride)
        left = scores.take(indices.astype(int), axis=2)
        slopes = np.diff(scores).take(indices.astype(int), axis=2)
        slopes *= (remainders / self.stride).astype(np.float32)
        left += slopes
        return left

    def select_classes(self, row_scores: Array, pixel_scores: Array, row: int, out: Array) -> None:
        """Write the most probable class, from 1, and its probability in percent.

        Parameters
        ----------
        row_scores : the logits that `interpolate_columns` returns.
        pixel_scores : float32 (row, class, column) logits, to which those are added in place.
            Columns beyond the block are ignored.
        row : the index in the block of the first row of `pixel_scores`.
        out : the block's (row, column, 2) unsigned integers.
        """
        offset = float(self.block.top + row + 0.5 - self.rows[0])
        _select_classes(row_scores, offset, self.stride, pixel_scores, out[row:])

    def find_midpoints(self) -> tuple[Array, Array]:
        """Return the pixel rows and columns between adjacent centres, clipped to the block."""
        top, left, bottom, right = self.block
        rows, columns = self.rows[:-1] + self.stride // 2, self.columns[:-1] + self.stride // 2
        return rows.clip(top, bottom - 1), columns.clip(left, right - 1)


@kernel
def _select_classes(
    row_scores: Array, offset: float, stride: int, scores: Array, out: Array
) -> None:
    (row_count, class_count, _), width, f32 = scores.shape, out.shape[1], np.float32
    maxima, totals = allocate_aligned(width, f32), allocate_aligned(width, f32)
    labels = allocate_aligned(width, np.int32)
    for y in range(row_count):
        position = (offset + y) / stride
        above = np.uint64(position)
        below, fraction = above + np.uint64(1), f32(position - above)
        for x in range(width):
            maxima[x], totals[x], labels[x] = -np.inf, 0, 0
        for k in range(class_count):
            for x in range(width):
                upper, lower = row_scores[above, k, x], row_scores[below, k, x]
                scores[y, k, x] += upper + fraction * (lower - upper)
            for x in range(width):
                labels[x] = np.int32(k) if scores[y, k, x] > maxima[x] else labels[x]
                maxima[x] = max(maxima[x], scores[y, k, x])
        for k in range(class_count):
            for x in range(width):
                power = f32(1) + max(scores[y, k, x] - maxima[x], f32(-20)) * f32(
                    0.5**_EXPONENT_BITS
                )
                for _ in range(_EXPONENT_BITS):
                    power *= power
                totals[x] += power
        for x in range(width):
            totals[x] = max(f32(100) / totals[x] + f32(0.5), f32(1))
        for x in range(width):
            out[y, x, 0], out[y, x, 1] = labels[x] + 1, np.int32(totals[x])
