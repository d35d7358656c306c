"""From an image to a map of reconstruction residuals for each descriptor and scale."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, ClassVar, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from dsc.anomaly.dictionary import PatchDictionary
from dsc.errors import InputError
from dsc.features.descriptors.bands import select_descriptor_input
from dsc.features.descriptors.geometry import EquivariantDescriptor, compute_pose_permutations
from dsc.features.descriptors.patches import PatchDescriptor, dequantize_descriptors
from dsc.types import Array

MAP_STEP = 4  # pixels of the working image for each value of a map
TILE_SIZE = 640  # at most, without its margins
_TILE_MARGIN = 32  # covers half of the largest patch, with its filters
_RESIDUAL_OFFSET = 0.01  # bounds the logarithm
_UNIFORM_SAMPLING_WEIGHT = 0.3  # beside a mean weight of 1 for the distance from the mean patch

type MapFunction = Callable[[Callable[[int], Array], range], Iterable[Array]]


class _TileAxis(NamedTuple):
    """The pixels of a tile along one axis, and the part of them that no other tile owns."""

    window: slice
    start: int
    stop: int

    def select_centres(self, fractions: Array) -> tuple[Array, Array]:
        """Return the mask of the patch centres that the tile owns, and their pixel positions."""
        centres = self.window.start + fractions * (self.window.stop - self.window.start)
        is_owned = (centres >= self.start - 0.25) & (centres < self.stop - 0.25)
        return is_owned, centres[is_owned]


class _PatchTile(NamedTuple):
    values: Array  # (patch, dimension) float32, in row-major order
    y_centres: Array  # (row,), in pixels of the whole image
    x_centres: Array  # (column,)


@dataclass(frozen=True)
class AnomalyChannel:
    """One descriptor at one scale.

    Parameters
    ----------
    descriptor : PatchDescriptor
        Its patches must form one rectangular grid, in row-major order.
    level : int
        How many times the working image is halved first.
    dimensions, atoms : int
        The size of the dictionary.
    smoothing : float
        The sigma of the Gaussian that smooths the residuals, in steps of the grid.
    """

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)

    descriptor: PatchDescriptor
    level: Annotated[int, Field(ge=0, le=8)] = 0
    dimensions: Annotated[int, Field(ge=1, le=1024)] = 32
    atoms: Annotated[int, Field(ge=8, le=16_384)] = 1024
    smoothing: Annotated[float, Field(gt=0, le=8)] = 1.0

    @property
    def pose_permutations(self) -> Array | None:
        """The descriptor's (pose, dimension) permutations, or None if it has none."""
        if isinstance(self.descriptor, EquivariantDescriptor):
            return compute_pose_permutations(self.descriptor)
        return None

    def sample_patches(self, image: Array, count: int, rng: np.random.Generator) -> Array:
        """Draw about `count` descriptors, favouring those far from the mean, which are rare."""
        tile_count = len(_split_axis(image.shape[0])) * len(_split_axis(image.shape[1]))
        samples = []
        for tile_row in self._iter_tile_rows(image):
            for values, _, _ in tile_row:
                distances = values.astype(np.float32) - values.mean(axis=0)
                weights = np.vecdot(distances, distances)
                weights += _UNIFORM_SAMPLING_WEIGHT * weights.mean() + 1e-12
                order = np.argsort(rng.exponential(size=len(values)) / weights)
                samples.append(values[order[: -(-count // tile_count)]])
        return np.concatenate(samples)

    def compute_map(
        self, image: Array, dictionary: PatchDictionary, shape: tuple[int, int]
    ) -> Array:
        """Return the log of the smoothed residuals of `image`, on a grid of `shape`."""
        rows, y_centres = [], []
        for tile_row in self._iter_tile_rows(image):
            grids, x_centres = [], []
            for tile in tile_row:
                residuals = dictionary.compute_residuals(tile.values, self.pose_permutations)
                grids.append(residuals.reshape(len(tile.y_centres), len(tile.x_centres)))
                x_centres.append(tile.x_centres)
            rows.append(np.hstack(grids))
            y_centres.append(tile.y_centres)
        grid = cv2.GaussianBlur(
            np.vstack(rows), (0, 0), self.smoothing, borderType=cv2.BORDER_REPLICATE
        )
        grid = np.log(grid + _RESIDUAL_OFFSET)
        grid = _interpolate_rows(grid.T, np.concatenate(x_centres) / image.shape[1], shape[1])
        return _interpolate_rows(grid.T, np.concatenate(y_centres) / image.shape[0], shape[0])

    def _iter_tile_rows(self, image: Array) -> Iterator[Iterator[_PatchTile]]:
        for y_axis in _split_axis(image.shape[0]):
            yield (self._describe_tile(image, y_axis, x) for x in _split_axis(image.shape[1]))

    def _describe_tile(self, image: Array, y_axis: _TileAxis, x_axis: _TileAxis) -> _PatchTile:
        pixels = select_descriptor_input(self.descriptor, image[y_axis.window, x_axis.window])
        values, positions = self.descriptor(np.ascontiguousarray(pixels))
        column_count = np.count_nonzero(positions[:, 0] == positions[0, 0])
        y, x = positions[::column_count, 0], positions[:column_count, 1]
        if len(y) * len(x) != len(values) or (np.diff(y) <= 0).any() or (np.diff(x) <= 0).any():
            raise InputError(
                f"The {len(values):,} patches of {type(self.descriptor).__name__} do not form one "
                "grid in row-major order. Give each of its scales a channel of its own."
            )
        (row_mask, y), (column_mask, x) = y_axis.select_centres(y), x_axis.select_centres(x)
        if len(y) * len(x) < len(values):
            values = values[np.outer(row_mask, column_mask).ravel()]
        return _PatchTile(dequantize_descriptors(values), y, x)


def halve_image(image: Array) -> Array:
    """Average each 2 × 2 block of pixels. An image that is one pixel thick is left unchanged."""
    if min(image.shape[:2]) < 2:
        return image
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def select_levels(image: Array, channels: Sequence[AnomalyChannel]) -> list[Array]:
    """Return each channel's level of the pyramid of `image`."""
    pyramid = [image]
    for _ in range(max(channel.level for channel in channels)):
        pyramid.append(halve_image(pyramid[-1]))
    return [pyramid[channel.level] for channel in channels]


def compute_residual_maps(
    image: Array,
    channels: Sequence[AnomalyChannel],
    dictionaries: Sequence[PatchDictionary],
    map_channels: MapFunction = map,
) -> Array:
    """Return the (channel, row, column) log-residuals of an image, one for `MAP_STEP` pixels."""
    shape = -(-image.shape[0] // MAP_STEP), -(-image.shape[1] // MAP_STEP)
    levels = select_levels(image, channels)

    def compute_channel(index: int) -> Array:
        return channels[index].compute_map(levels[index], dictionaries[index], shape)

    return np.stack(list(map_channels(compute_channel, range(len(channels)))))


def _split_axis(length: int) -> list[_TileAxis]:
    """Divide `length` pixels into nearly equal tiles that start at multiples of the margin."""
    tile_count = -(-length // TILE_SIZE)
    starts = [length * i // tile_count // _TILE_MARGIN * _TILE_MARGIN for i in range(tile_count)]
    return [
        _TileAxis(
            slice(max(start - _TILE_MARGIN, 0), min(stop + _TILE_MARGIN, length)), start, stop
        )
        for start, stop in pairwise([*starts, length])
    ]


def _interpolate_rows(grid: Array, positions: Array, row_count: int) -> Array:
    """Resample the rows of `grid`, at `positions` from 0 to 1, to `row_count` even positions."""
    indices = np.interp((np.arange(row_count) + 0.5) / row_count, positions, np.arange(len(grid)))
    lower = indices.astype(int)
    weights = (indices - lower).astype(np.float32)[:, None]
    return grid[lower] * (1 - weights) + grid[np.minimum(lower + 1, len(grid) - 1)] * weights
