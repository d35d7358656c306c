"""The class map of one area of an image, for a model of regions or of tiles."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
lazy import imagecodecs

from dsc._native.simd import round_up
from dsc.classifiers.network import RUN_LENGTH
from dsc.datasets.sources import Source
from dsc.features.coding.base import Arrays
from dsc.features.dense.grid import Block, WindowGrid
from dsc.imaging.maps import MapBlock
from dsc.imaging.raster import Raster
from dsc.model.model import Model
from dsc.model.pixel_scorer import (
    BlockFeatures,
    PixelScorer,
    compute_log_odds,
    find_nodata_pixels,
    normalize_block,
)
from dsc.pipeline.maps.blocks import BLOCK_SIZE, open_area
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

_ROWS_PER_BATCH = 4  # of pixels, whose logits stay in the processor's cache


class BlockScores(NamedTuple):
    windows: Array  # (row, class, column) logits on the block's `WindowGrid`
    features: BlockFeatures | None = None  # for the pixel network, if the model has one


@dataclass(frozen=True, eq=False)
class Mapper(ABC):
    """A model with the stride of one run. It is pickled and sent to the workers."""

    version: ClassVar[int] = 1

    model: Model
    stride: int

    @property
    def block_size(self) -> int:
        return BLOCK_SIZE

    @property
    def pixel_scorer(self) -> PixelScorer | None:
        return self.model.scorer if isinstance(self.model.scorer, PixelScorer) else None

    @abstractmethod
    def estimate_pixel_seconds(self) -> float:
        """Estimate the time for each pixel of a large image, on one core."""

    @abstractmethod
    def plan_block(self, block: Block) -> tuple[WindowGrid, Block]:
        """Return the windows around the pixels of `block`, and the pixels that they need."""

    @abstractmethod
    def score_block(self, grid: WindowGrid, padded: Block, raster: Raster) -> BlockScores:
        """Score the result of `plan_block`, whose pixels are `raster`."""

    def map_area(self, task: tuple[Source, Block]) -> Arrays:
        """Map an area of an image. This is the task that a worker runs.

        Return the compressed `bands`, and for each class its pixel count in `areas` and its peak
        log-odds against the normal class in `peaks`; or else only the text of an `error`.
        """
        (source, area), class_count = task, len(self.model.classes)
        normalizer = self.model.extractor.spec.normalizer
        bands = np.zeros((*area.shape, 2), np.min_scalar_type(class_count))
        areas, peaks = np.zeros(class_count + 1, np.int64), np.full(class_count, -np.inf)
        try:
            with open_area(
                source, self.plan_block(area)[1], normalizer.apply_metadata
            ) as read_block:
                for block in area.split(self.block_size, self.block_size):
                    grid, padded = self.plan_block(block)
                    raster = read_block(padded)
                    inside = raster.select_pixels(*block.get_slices(padded))
                    if (is_nodata := find_nodata_pixels(inside, normalizer.bands)).all():
                        continue
                    scores = self.score_block(grid, padded, raster)
                    bands[block.get_slices(area)] = values = self._classify_pixels(
                        grid, scores, is_nodata
                    )
                    areas += np.bincount(values[..., 0].ravel(), minlength=class_count + 1)
                    peaks = np.maximum(peaks, self._find_peaks(grid, scores, is_nodata))
        except UnreadableFileError as reason:
            return {"error": np.frombuffer(str(reason).encode(errors="replace"), np.uint8)}
        encoded = np.frombuffer(imagecodecs.zstd_encode(bands, level=1), np.uint8)
        return {"bands": encoded, "areas": areas[1:], "peaks": peaks}

    def decode_area(self, area: Block, result: Arrays) -> MapBlock:
        """Return the bands in a `result` of `map_area`."""
        dtype = np.min_scalar_type(len(self.model.classes))
        values = np.frombuffer(imagecodecs.zstd_decode(result["bands"]), dtype)
        return MapBlock(area.left, area.top, values.reshape(*area.shape, 2))

    def _classify_pixels(self, grid: WindowGrid, scores: BlockScores, is_nodata: Array) -> Array:
        """Return the (row, column, 2) bands of the block."""
        scorer, (height, width), class_count = (
            self.pixel_scorer,
            is_nodata.shape,
            len(self.model.classes),
        )
        row_scores = grid.interpolate_columns(
            scores.windows * (scorer.window_weight if scorer else 1)
        )
        values = np.empty((height, width, 2), np.min_scalar_type(class_count))
        pixel_scores = np.empty(
            (_ROWS_PER_BATCH, class_count, round_up(width, RUN_LENGTH)), np.float32
        )
        for row in range(0, height, _ROWS_PER_BATCH):
            if scorer and scores.features:
                rows, columns = grid.block.get_slices(scores.features.block)
                scorer.pixel_network.score_planes(
                    scores.features.pixels,
                    rows.start + row,
                    columns.start,
                    pixel_scores[: height - row],
                )
            else:
                pixel_scores.fill(0)
            grid.select_classes(row_scores, pixel_scores[: height - row], row, values)
        if is_nodata.any():
            values[is_nodata] = 0
        return values

    def _find_peaks(self, grid: WindowGrid, scores: BlockScores, is_nodata: Array) -> Array | float:
        if not self.pixel_scorer or (normal_class := self.pixel_scorer.normal_class) is None:
            return -np.inf
        rows, columns = grid.find_midpoints()
        has_data = ~is_nodata[np.ix_(rows - grid.block.top, columns - grid.block.left)]
        log_odds = compute_log_odds(scores.windows, normal_class)
        return log_odds.max(axis=(0, 2), where=has_data[:, None], initial=-np.inf)


@dataclass(frozen=True, eq=False)
class RegionMapper(Mapper):
    """Classifies each pixel by its own features and by the windows around it."""

    def estimate_pixel_seconds(self) -> float:
        return 1.5e-7 + 3e-6 / self.stride**2

    def plan_block(self, block: Block) -> tuple[WindowGrid, Block]:
        assert self.pixel_scorer
        grid = WindowGrid.from_block(block, self.stride)
        return grid, Block.from_points(grid.rows, grid.columns, self.pixel_scorer.pooling.margin)

    def score_block(self, grid: WindowGrid, padded: Block, raster: Raster) -> BlockScores:
        assert self.pixel_scorer
        extractor, pooling = self.model.extractor, self.pixel_scorer.pooling
        image = normalize_block(extractor.spec, raster)
        features = BlockFeatures.from_image(extractor, padded, image, pooling, self.stride)
        windows = features.score_windows(pooling, self.pixel_scorer.window_network, grid)
        return BlockScores(windows, features)
