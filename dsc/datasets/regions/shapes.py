"""Rasterization of points, lines and polygons. The top left pixel covers [0, 1) × [0, 1)."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from dsc.datasets.region import Region, expand_ranges, stack_runs
from dsc.types import Array

_MAX_COORDINATE = 1e12  # a reprojection gives infinity outside its domain


class Shape(NamedTuple):
    """A single-part geometry. Each of its `paths` is an array of (x, y) vertices."""

    kind: Literal["point", "line", "polygon"]
    paths: Sequence[Array]  # for a polygon, the outline and its holes


def rasterize_shapes(shapes: Iterable[Shape], height: int, width: int) -> Region:
    """Return the pixels of an image whose centre is in a polygon, or that a line or point is in.

    The runs of the result may overlap, until `resolve_overlaps` merges them.
    """
    runs = [np.empty((0, 3), np.int32)]
    for kind, paths in shapes:
        vertices = np.concatenate(paths)
        if len(vertices) and (np.abs(vertices) < _MAX_COORDINATE).all():
            if kind == "polygon":
                runs.append(_fill_polygon(paths, height, width))
                continue
            points = _sample_line(vertices, 4 * (height + width)) if kind == "line" else vertices
            columns, rows = points[((points >= 0) & (points < (width, height))).all(axis=1)].T
            runs.append(np.unique(stack_runs(rows, columns, columns // 1 + 1), axis=0))
    return Region(np.concatenate(runs))


def _fill_polygon(rings: Sequence[Array], height: int, width: int) -> Array:
    """Return the runs of a scanline fill with the even-odd rule."""
    x0, y0 = np.concatenate(rings).T
    x1, y1 = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings]).T
    row_ranges = _round_to_pixels(np.sort([y0, y1], axis=0), height)
    edges, rows = expand_ranges(*row_ranges)
    crossings = x0[edges] + (rows + 0.5 - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    order = np.lexsort((crossings, rows))
    starts, stops = _round_to_pixels(crossings[order], width).reshape(-1, 2).T
    return stack_runs(rows[order][::2], starts, stops)[starts < stops]


def _round_to_pixels(coordinates: Array, pixel_count: int) -> Array:
    """Return the index of the first pixel whose centre is at or after each coordinate."""
    return np.ceil(coordinates - 0.5).clip(0, pixel_count).astype(np.int64)


def _sample_line(vertices: Array, max_segment_samples: int) -> Array:
    """Return points on a polyline that are at most half a pixel apart."""
    steps = np.diff(vertices, axis=0)
    counts = np.ceil(2 * np.abs(steps).max(axis=1)).clip(1, max_segment_samples).astype(np.int64)
    segments, samples = expand_ranges(np.zeros_like(counts), counts)
    points = vertices[segments] + steps[segments] * (samples / counts[segments])[:, None]
    return np.concatenate([points, vertices[-1:]])
