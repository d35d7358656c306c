"""Class maps over their images, for the reports of `predict --maps` and `predict --tile`."""

import math
import zlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dsc.features.descriptors.bands import get_composite_image
from dsc.imaging.decoding import normalize_array
from dsc.imaging.maps import get_class_colours
from dsc.imaging.tiles.grid import TileSequence
from dsc.imaging.tiles.windows import ImageExtent, open_window_reader
from dsc.model.model import Model
from dsc.model.predictions import Predictions
from dsc.report.image_encoding import encode_jpeg_url
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import redact_url
from dsc.types import Array

MAX_MAPPED_IMAGES = 12
MAP_SIZE = 1024  # the largest side of a preview, in pixels
_OOD_COLOUR = "#d5dae1"


class MapPreview(NamedTuple):
    path: str  # of the image
    extent: ImageExtent
    values: Array  # at every `_get_step(extent)`-th pixel


class MapStatistics(NamedTuple):
    """The maps of a run. A value is 0 for no data, a class from 1, or next, out of distribution."""

    previews: list[MapPreview]
    counts: Array  # of each value in all maps
    image_count: int
    tile_size: int | None = None  # if set, `counts` are tiles and not pixels


class TileMapBuilder:
    """Accumulator of predicted classes, which uses two bytes for each mapped tile."""

    def __init__(self, model: Model, tiles: TileSequence) -> None:
        self.model, self._grids = model, tiles.grids
        self._counts = np.zeros(len(model.classes) + 2, np.int64)
        self._values = np.zeros(sum(map(len, self._grids[:MAX_MAPPED_IMAGES])), np.uint16)

    def add(self, predictions: Predictions) -> None:
        """Record each tile's most probable class, or that the tile is out of distribution."""
        top_classes = predictions.class_indices[:, 0]
        values = np.where(predictions.is_unfamiliar, len(self.model.classes), top_classes) + 1
        np.add.at(self._counts, values, 1)
        is_mapped = predictions.image_indices < len(self._values)
        self._values[predictions.image_indices[is_mapped]] = values[is_mapped]

    def summarize(self) -> MapStatistics:
        previews, start = [], 0
        for grid in self._grids[:MAX_MAPPED_IMAGES]:
            rows, columns = (
                np.arange(0, length, _get_step(grid.extent)) // grid.tile_size
                for length in (grid.extent.height, grid.extent.width)
            )
            values = self._values[start : start + len(grid)].reshape(grid.shape)
            previews.append(MapPreview(grid.path, grid.extent, values[np.ix_(rows, columns)]))
            start += len(grid)
        return MapStatistics(previews, self._counts, len(self._grids), self._grids[0].tile_size)


def summarize_maps(model: Model, maps: Sequence[tuple[str, str]]) -> MapStatistics:
    """Count and subsample the class `maps`, each given as its image's path and its own URL."""
    previews: list[MapPreview] = []
    counts = np.zeros(len(model.classes) + 2, np.int64)
    for path, url in maps:
        with open_window_reader(url, apply_palette=False) as image:
            step = _get_step(image.extent)
            preview = np.zeros(np.ceil(np.divide(image.extent[1::-1], step)).astype(int), np.uint16)
            last_positions = {}
            for top, strip in image.iterate_strips():
                values = strip.values[..., 0]
                strip_counts = sum(np.bincount(row, minlength=len(counts)) for row in values)
                counts += strip_counts
                sample = values[-top % step :: step, ::step]
                preview[math.ceil(top / step) :][: len(sample)] = sample
                for value in np.setdiff1d(np.flatnonzero(strip_counts), sample):
                    row, column = divmod(np.argmax(values == value), values.shape[1])
                    last_positions[value] = (top + row) // step, column // step
        for value in np.setdiff1d(list(last_positions), preview):  # too small for the subsample
            preview[last_positions[value]] = value
        previews += [MapPreview(path, image.extent, preview)] * (len(previews) < MAX_MAPPED_IMAGES)
    return MapStatistics(previews, counts, len(maps))


def build_map_context(model: Model, summary: MapStatistics) -> dict[str, Any]:
    """Return the template context of tiles.html."""
    colours = [f"#{colour.tobytes().hex()}" for colour in get_class_colours(len(model.classes))]
    entries = zip([*model.classes, None], [*colours, _OOD_COLOUR], summary.counts[1:], strict=True)
    rows = [
        {"value": value, "name": name, "colour": colour, "count": int(count)}
        for value, (name, colour, count) in enumerate(entries, 1)
        if count
    ]
    return {
        "summary": summary,
        "total_count": max(int(summary.counts[1:].sum()), 1),
        "classes": sorted(rows, key=lambda row: (row["name"] is None, -row["count"])),
        "maps": [
            {
                "path": redact_url(path),
                "extent": extent,
                "shape": values.shape,
                "values": b64encode(zlib.compress(values.astype("<u2").tobytes())).decode(),
                "overview": _encode_overview(model, path),
            }
            for path, extent, values in summary.previews
        ],
    }


def _get_step(extent: ImageExtent) -> int:
    return math.ceil(max(extent.width, extent.height) / MAP_SIZE)


def _encode_overview(model: Model, path: str) -> str | None:
    """Return the subsampled image as a data URL, or None if part of it is unreadable."""
    try:
        with open_window_reader(path) as image:
            step, strips, nodata_masks = _get_step(image.extent), [], []
            for top, strip in image.iterate_strips():
                if -top % step < len(strip.values):
                    raster = strip.select_pixels(
                        slice(-top % step, None, step), slice(0, None, step)
                    )
                    strips.append(raster.values.copy())
                    nodata_masks.append(raster.get_nodata_mask().all(axis=2))
        raster = replace(raster, values=np.concatenate(strips), mask=np.concatenate(nodata_masks))
        pixels = normalize_array(raster, MAP_SIZE, model.extractor.spec.normalizer)
    except UnreadableFileError:
        return None
    pixels = get_composite_image(pixels).copy()
    pixels[raster.get_nodata_mask().any(axis=2)] = 255  # normalization fills gaps with texture
    return encode_jpeg_url(pixels)
