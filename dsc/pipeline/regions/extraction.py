"""The tasks that read labelled images: for statistics, for features, and for false positives."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy import cv2

from dsc._native.float16 import convert_to_float16
from dsc.classifiers.network import Network
from dsc.datasets.region import Region
from dsc.datasets.sources import Source, format_source_name
from dsc.errors import InputError
from dsc.features.coding.base import Arrays
from dsc.features.coding.dictionary import learn_dictionary
from dsc.features.dense.grid import Block, WindowGrid
from dsc.features.dense.windows import (
    BORDER,
    CELL_SIZE,
    WindowPooling,
    build_texture_channels,
    describe_cells,
)
from dsc.features.descriptors.patches import Patches, concatenate_patches
from dsc.imaging.normalization_fitting import (
    BandStatistics,
    compute_band_statistics,
    fit_normalizer,
)
from dsc.imaging.raster import BandLayout, Raster
from dsc.model.extractor import FeatureExtractor, FeatureSpec, FittedChannel
from dsc.model.pixel_scorer import (
    BlockFeatures,
    compute_log_odds,
    find_nodata_pixels,
    normalize_block,
)
from dsc.pipeline.maps.blocks import BLOCK_SIZE, open_area
from dsc.pipeline.stages.dataset import find_majority_band_count
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

_CROP_RADIUS = BORDER + 3 * CELL_SIZE  # a crop has 6 × 6 cells to learn dictionaries from
_STATISTICS_RADIUS = 256  # pixels around the samples, whose values set the intensity ranges


class PointTask(NamedTuple):
    """Pixels in one area of an image."""

    source: Source
    scene_index: int
    rows: Array
    columns: Array


@contextmanager
def _open_training_area(
    source: Source, scene_index: int, area: Block
) -> Iterator[Callable[[Block], Raster]]:
    try:
        with open_area(source, area) as read_block:
            yield read_block
    except UnreadableFileError as reason:
        raise InputError(f"{format_source_name(source, scene_index)}: {reason}.") from None


class AreaSurvey(NamedTuple):
    layout: BandLayout
    statistics: BandStatistics
    crops: list[Raster]


def survey_area(task: PointTask) -> AreaSurvey:
    """Measure the bands around the pixels of `task`, and cut a small crop at each."""
    area = Block.from_points(task.rows, task.columns, _STATISTICS_RADIUS)
    with _open_training_area(task.source, task.scene_index, area) as read_block:
        raster = read_block(Block.from_points(task.rows[:1], task.columns[:1], _STATISTICS_RADIUS))
        crops = [
            read_block(Block(row, column, row, column).expand(_CROP_RADIUS))
            for row, column in zip(task.rows.tolist(), task.columns.tolist(), strict=True)
        ]
    layout = raster.band_layout
    statistics = compute_band_statistics(raster, find_majority_band_count({layout: 1}))
    return AreaSurvey(
        layout, statistics, [replace(crop, values=crop.values.copy()) for crop in crops]
    )


def fit_extractor(surveys: list[AreaSurvey], seed: int) -> FeatureExtractor:
    """Fit the intensity normalization, and learn a dictionary for each texture channel."""
    band_count = find_majority_band_count(Counter(survey.layout for survey in surveys))
    # Extraction names an image with other bands.
    surveys = [s for s in surveys if find_majority_band_count({s.layout: 1}) == band_count]
    normalizer = fit_normalizer([survey.statistics for survey in surveys], band_count)
    spec = FeatureSpec(channels=build_texture_channels(), normalizer=normalizer)
    try:
        images = [normalize_block(spec, crop) for survey in surveys for crop in survey.crops]
    except UnreadableFileError as reason:
        raise InputError(f"A training image differs from the others: {reason}.") from None
    has_colour = [image.ndim == 3 and np.ptp(image, axis=2).any() for image in images]
    spec = spec.drop_unneeded_colour_channels(np.array([any(has_colour)]))
    fitted_channels = []
    for channel in spec.channels:
        patches = concatenate_patches(
            [describe_cells(channel.descriptor, image) for image in images]
        )
        order = np.random.default_rng(seed).permutation(len(patches.values))[: channel.templates]
        arrays, rows = channel.fit_projection(Patches(*(array[order] for array in patches)))
        codebook, state = learn_dictionary(channel.coder, rows, channel.rounds, seed)
        arrays = channel.fit_pooling(arrays, rows, codebook)
        fitted_channels.append(FittedChannel(codebook, arrays, state.objectives))
    return FeatureExtractor(spec, tuple(fitted_channels))


def extract_samples(
    extractor: FeatureExtractor, poolings: list[WindowPooling], task: PointTask
) -> Arrays:
    """Return `is_nodata`, `pixels` and `windows_SIZE` for each of `poolings`, a row for each pixel.

    A pixel's window is the nearest one that a map has at the default stride.
    """
    margin = max(pooling.margin + pooling.default_stride for pooling in poolings)
    block_ids = task.rows // BLOCK_SIZE * 2**32 + task.columns // BLOCK_SIZE
    rows, columns = task.rows // CELL_SIZE * CELL_SIZE, task.columns // CELL_SIZE * CELL_SIZE
    arrays: Arrays = {}
    area = Block.from_points(rows, columns, margin)
    with _open_training_area(task.source, task.scene_index, area) as read_block:
        for block_id in np.unique(block_ids):
            indices = np.flatnonzero(block_ids == block_id)
            block = Block.from_points(rows[indices], columns[indices], margin)
            raster, points = read_block(block), np.array([task.rows, task.columns])[:, indices]
            image = normalize_block(extractor.spec, raster)
            features = BlockFeatures.from_image(extractor, block, image, poolings[0], CELL_SIZE)
            y, x = points - [[block.top], [block.left]]
            values = {
                "is_nodata": find_nodata_pixels(raster, extractor.spec.normalizer.bands)[y, x],
                "pixels": convert_to_float16(np.ascontiguousarray(features.pixels[:, y, x].T)),
            }
            for pooling in poolings:
                stride = pooling.default_stride
                windows = pooling.pool_windows(
                    features.tables, *(points + stride // 2) // stride * stride
                )
                values[f"windows_{pooling.size}"] = convert_to_float16(windows)
            for name, array in values.items():
                if name not in arrays:
                    arrays[name] = np.empty((len(rows), *array.shape[1:]), array.dtype)
                arrays[name][indices] = array
    return arrays


class ScanTask(NamedTuple):
    """An area of an image in which to search for false positives."""

    source: Source
    scene_index: int
    area: Block
    normal: Region  # the pixels of the normal class
    abnormal: Region  # those of every other class
    network_index: int


def scan_normal_pixels(
    extractor: FeatureExtractor,
    pooling: WindowPooling,
    networks: list[Network],
    normal_class: int,
    max_count: int,
    task: ScanTask,
) -> Arrays:
    """Find the local maxima of the log-odds of other classes, among normal pixels.

    Return the (class,) `peaks`, and the `points` (row, column) and `windows` of at most `max_count`
    maxima for each class and block.
    """
    stride, clearance = pooling.default_stride, max(pooling.size // 4, 2 * CELL_SIZE)
    peaks, points, windows = np.full(len(networks[0].output_bias), -np.inf), [], []
    area = task.area.expand(pooling.margin + stride)
    with _open_training_area(task.source, task.scene_index, area) as read_block:
        for block in task.area.split(BLOCK_SIZE, BLOCK_SIZE):
            grid = WindowGrid.from_block(block, stride)
            padded = Block.from_points(grid.rows, grid.columns, pooling.margin)
            raster = read_block(padded)
            image = normalize_block(extractor.spec, raster)
            features = BlockFeatures.from_image(extractor, padded, image, pooling, stride)
            scores = features.score_windows(pooling, networks[task.network_index], grid)
            log_odds = compute_log_odds(scores, normal_class).swapaxes(0, 1).copy()
            footprint = np.ones((2 * clearance + 1,) * 2, np.uint8)
            abnormal = task.abnormal.rasterize(*padded.get_slices()).view(np.uint8)
            is_excluded = cv2.dilate(abnormal, footprint).astype(bool)
            is_excluded |= ~task.normal.rasterize(*padded.get_slices())
            is_excluded |= find_nodata_pixels(raster, extractor.spec.normalizer.bands)
            rows, columns = grid.find_midpoints()
            log_odds[:, is_excluded[np.ix_(rows - padded.top, columns - padded.left)]] = -np.inf
            peaks = np.maximum(peaks, log_odds.max(axis=(1, 2)))
            y, x = _find_local_maxima(np.delete(log_odds, normal_class, axis=0), max_count)
            # A maximum lies between four windows, of which its position selects one.
            centres = grid.rows[y + x % 2], grid.columns[x + y % 2]
            points.append(np.column_stack(centres))
            windows.append(convert_to_float16(pooling.pool_windows(features.tables, *centres)))
    return {"peaks": peaks, "points": np.vstack(points), "windows": np.vstack(windows)}


def _find_local_maxima(planes: Array, max_count: int) -> Array:
    """Return the rows and columns of the `max_count` highest finite local maxima of each plane."""
    points = []
    for plane in planes:
        is_maximum = (plane == cv2.dilate(plane, np.ones((3, 3)))) & np.isfinite(plane)
        order = np.argsort(-plane[is_maximum], kind="stable")[:max_count]
        points.append(np.argwhere(is_maximum)[order])
    return np.unique(np.vstack(points), axis=0).T
