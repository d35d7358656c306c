"""Run-length encoded sets of pixels, whose size grows with their outline and not their area."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dsc.types import Array

BACKGROUND = "background"  # the class of the area outside every region


@dataclass(frozen=True, eq=False)
class Region:
    """A set of pixels of one image.

    Parameters
    ----------
    runs : int32 array of shape (run, 3)
        The row, first column and stop column of each horizontal run. In a manifest the runs are
        sorted and disjoint.
    is_box : bool, default=False
        Whether the region is a bounding box, which the labelled object fills only in part.
    """

    runs: Array
    is_box: bool = False

    @classmethod
    def from_mask(cls, mask: Array) -> Region:
        """Create the region of the True pixels in `mask`, of shape (H, W)."""
        return cls(encode_runs(mask)[0])

    @classmethod
    def from_shape(cls, height: int, width: int) -> Region:
        """Create the region of a whole image."""
        return cls(stack_runs(np.arange(height), 0, width))

    @property
    def pixel_count(self) -> int:
        return int((self.runs[:, 2] - self.runs[:, 1]).sum(dtype=np.int64))

    @property
    def bounds(self) -> tuple[slice, slice]:
        """The rows and the columns of the bounding box."""
        (top, left, _), (bottom, _, right) = self.runs.min(0).tolist(), self.runs.max(0).tolist()
        return slice(top, bottom + 1), slice(left, right)

    def rasterize(self, rows: slice, columns: slice) -> Array:
        """Return the Boolean mask of the region within a window, which may exceed the image."""
        first, last = np.searchsorted(self.runs[:, 0], (rows.start, rows.stop))
        runs = self.runs[first:last]
        width = columns.stop - columns.start
        starts, stops = (runs[:, 1:] - columns.start).clip(0, width).T
        steps = np.zeros((rows.stop - rows.start, width + 1), np.int8)
        np.add.at(steps, (runs[:, 0] - rows.start, starts), 1)
        np.add.at(steps, (runs[:, 0] - rows.start, stops), -1)
        return steps.cumsum(axis=1, dtype=np.int8)[:, :-1] > 0

    def locate_pixels(self, indices: Array) -> tuple[Array, Array]:
        """Return the rows and columns of the region's pixels at `indices`, in row-major order."""
        ends = np.cumsum(self.runs[:, 2] - self.runs[:, 1], dtype=np.int64)
        run_indices = np.searchsorted(ends, indices, side="right")
        runs = self.runs[run_indices].astype(np.int64)
        return runs[..., 0], runs[..., 2] - (ends[run_indices] - indices)


def stack_runs(rows: Array, starts: Array | int, stops: Array | int) -> Array:
    return np.stack(np.broadcast_arrays(rows, starts, stops), axis=1).astype(np.int32)


def encode_runs(values: Array) -> tuple[Array, Array]:
    """Return the runs of equal, non-zero `values` of shape (H, W), and the value of each run."""
    width = values.shape[1]
    is_start = np.ones(values.shape, bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=is_start[:, 1:])
    offsets = np.flatnonzero(is_start)
    rows, starts = np.divmod(offsets, width)
    runs = stack_runs(rows, starts, starts + np.diff(offsets, append=values.size))
    run_values = values[rows, starts]
    return runs[run_values != 0], run_values[run_values != 0]


def expand_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Concatenate each `range(start, stop)`. Return each item's range index, and the items."""
    lengths = np.maximum(stops - starts, 0)
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    shifts = starts + lengths - np.cumsum(lengths)
    return range_indices, np.arange(len(range_indices)) + shifts[range_indices]


def get_run_offsets(runs: Array, width: int) -> Array:
    """Return each run's start and stop, of shape (run, 2), in an image of `width + 1` columns.

    The extra column keeps the runs of consecutive rows apart.
    """
    return runs[:, :1] * np.int64(width + 1) + runs[:, 1:]


def group_runs(runs: Array, group_ids: Array, group_count: int) -> list[Array]:
    """Split `runs` by their `group_ids`, keeping their order. Negative ids are dropped."""
    order = np.argsort(group_ids, kind="stable")
    return np.split(runs[order], np.searchsorted(group_ids[order], np.arange(group_count)))[1:]


def resolve_overlaps(regions: Sequence[Region], width: int) -> list[Region]:
    """Make `regions` disjoint. A pixel goes to the smallest region, and among equals to the last.

    The runs of an input may be unsorted and may overlap. An output may be empty.
    """
    offsets = [get_run_offsets(region.runs, width) for region in regions]
    edges = np.unique(np.concatenate(offsets))
    owners = np.full(len(edges), -1)  # of the interval from each edge to the next
    for index in np.argsort([-region.pixel_count for region in regions], kind="stable"):
        owners[expand_ranges(*np.searchsorted(edges, offsets[index]).T)[1]] = index
    changes = np.flatnonzero(np.diff(owners, prepend=-2))
    rows, starts = np.divmod(edges[changes[:-1]], width + 1)
    runs = stack_runs(rows, starts, starts + np.diff(edges[changes]))
    groups = group_runs(runs, owners[changes[:-1]], len(regions))
    return [replace(region, runs=runs) for region, runs in zip(regions, groups, strict=True)]
