"""Maps from a model that was trained on whole tiles: a sliding window of the tiles' size."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsc._native.float16 import convert_to_float32
from dsc.batches import split_into_batches
from dsc.features.dense.grid import Block, WindowGrid
from dsc.features.dense.tile_sums import (
    add_cell_moments,
    can_sum_cells,
    create_cell_sums,
    normalize_moments,
)
from dsc.imaging.decoding import normalize_array
from dsc.imaging.maps import MAP_TILE_SIZE
from dsc.imaging.raster import Raster
from dsc.model.extractor import FeatureExtractor
from dsc.model.model import Model
from dsc.model.pruning import PrunedExtractor, find_weighted_blocks
from dsc.model.scorers import LinearScorer
from dsc.parallel import add_terms
from dsc.pipeline.maps.scoring import BlockScores, Mapper
from dsc.types import Array

MAX_TILE_SIZE = 2048
_TILES_PER_BLOCK = 16  # along each axis
_MAX_BLOCK_SIZE = 2048
_MAX_CELLS_PER_TILE = 8  # along each axis
_WINDOWS_PER_BATCH = 8


@dataclass(frozen=True, eq=False)
class TileMapper(Mapper):
    """Classifies each window as an image of its own, and interpolates between their centres."""

    tile_size: int

    @property
    def block_size(self) -> int:
        map_tile_count = -(-_TILES_PER_BLOCK * self.tile_size // MAP_TILE_SIZE)
        return min(map_tile_count * MAP_TILE_SIZE, _MAX_BLOCK_SIZE)

    def estimate_pixel_seconds(self) -> float:
        return self._estimate_tile_seconds() / self.stride**2

    def _estimate_tile_seconds(self) -> float:
        spec = self.model.extractor.spec
        side = min(self.tile_size, spec.side)
        return spec.estimate_seconds(np.zeros((side, side, spec.plane_count), np.uint8))

    def plan_block(self, block: Block) -> tuple[WindowGrid, Block]:
        grid = WindowGrid.from_block(block, self.stride, self.tile_size // 2)
        corners = Block.from_points(
            grid.rows - self.tile_size // 2, grid.columns - self.tile_size // 2, 0
        )
        return grid, corners._replace(
            bottom=corners.bottom + self.tile_size, right=corners.right + self.tile_size
        )

    def score_block(self, grid: WindowGrid, padded: Block, raster: Raster) -> BlockScores:
        model, (tops, all_lefts), scores = self.model, self._locate_windows(grid, padded), []
        for top in tops:
            for lefts in split_into_batches(all_lefts, _WINDOWS_PER_BATCH):
                features = model.extract_features(
                    [self._cut_window(raster, top, left) for left in lefts]
                )
                scores.append(model.scorer.compute_scores(features))
        return self._convert_to_logits(np.concatenate(scores), grid)

    def _locate_windows(self, grid: WindowGrid, padded: Block) -> tuple[Array, Array]:
        """Return the top rows and the left columns of the windows, in the pixels of `padded`."""
        radius = self.tile_size // 2
        return grid.rows - radius - padded.top, grid.columns - radius - padded.left

    def _cut_window(self, raster: Raster, top: int, left: int) -> Array:
        spec, size = self.model.extractor.spec, self.tile_size
        window = raster.select_pixels(slice(top, top + size), slice(left, left + size))
        return normalize_array(window, spec.side, spec.normalizer)

    def _convert_to_logits(self, scores: Array, grid: WindowGrid) -> BlockScores:
        """Calibrate (window, class) `scores`, which are in row-major order."""
        logits = (self.model.inverse_temperature * scores).clip(-1e6).astype(np.float32)
        return BlockScores(
            np.ascontiguousarray(
                logits.reshape(len(grid.rows), len(grid.columns), -1).swapaxes(1, 2)
            )
        )


@dataclass(frozen=True, eq=False)
class SharedCodeMapper(TileMapper):
    """Codes each tile once, and sums the statistics of its cells into overlapping windows.

    See `dsc.features.dense.tile_sums`. It suits only a model that `is_applicable` accepts.
    """

    @staticmethod
    def is_applicable(model: Model, stride: int, tile_size: int) -> bool:
        """Return whether `stride` divides a tile, and the model has no canonical orientation."""
        cell_count, remainder = divmod(tile_size, stride)
        if (
            remainder
            or cell_count > _MAX_CELLS_PER_TILE
            or not isinstance(model.scorer, LinearScorer)
        ):
            return False
        channels = _prune_model(model)[0].spec.channels
        return bool(channels) and all(map(can_sum_cells, channels))

    def estimate_pixel_seconds(self) -> float:
        return self._estimate_tile_seconds() * (1 / self.tile_size**2 + 0.1 / self.stride**2)

    def plan_block(self, block: Block) -> tuple[WindowGrid, Block]:
        (grid, (top, left, bottom, right)), size = super().plan_block(block), self.tile_size
        return grid, Block(
            top - top % size, left - left % size, bottom + -bottom % size, right + -right % size
        )

    def score_block(self, grid: WindowGrid, padded: Block, raster: Raster) -> BlockScores:
        extractor, block_weights, bias = _prune_model(self.model)
        tops, lefts = self._locate_windows(grid, padded)
        cell_count, scores = self.tile_size // self.stride, []
        cell_columns = [
            slice(start, start + len(lefts))
            for start in lefts[0] // self.stride + np.arange(cell_count)
        ]
        # The latest rows of cells, each summed along every window.
        strips: deque[list[Array]] = deque(maxlen=cell_count)
        for index, cell_row in enumerate(self._iter_cell_rows(extractor, raster), 1 - cell_count):
            strips.append([add_terms([sums[cells] for cells in cell_columns]) for sums in cell_row])
            if (top := index * self.stride) not in tops:
                continue
            blocks = [
                normalize_moments(add_terms(list(sums))) for sums in zip(*strips, strict=True)
            ]
            images = [self._cut_window(raster, top, left) for left in lefts]
            no_channels = [np.empty(0, np.float16)] * len(images)
            blocks.append(convert_to_float32(extractor.append_global_features(no_channels, images)))
            scores.append(sum(map(np.matmul, blocks, block_weights, strict=True), bias))
        return self._convert_to_logits(np.concatenate(scores), grid)

    def _iter_cell_rows(self, extractor: FeatureExtractor, raster: Raster) -> Iterator[list[Array]]:
        """Yield each row of cells: (cell, region, atom, dimension) sums for each pooling level."""
        size, (height, width, _) = self.tile_size, raster.values.shape
        cell_count, column_count = size // self.stride, width // self.stride
        pairs: Any = list(zip(extractor.spec.channels, extractor.fitted_channels, strict=True))
        projectors = [channel.create_projector(fitted.arrays) for channel, fitted in pairs]
        for top in range(0, height, size):
            sums = [create_cell_sums(channel, cell_count * column_count) for channel, _ in pairs]
            for left in range(0, width, size):
                tile = self._cut_window(raster, top, left)
                for index, patches in enumerate(extractor.spec.extract_patches(tile)):
                    (channel, fitted), rows = pairs[index], projectors[index](patches)
                    y, x = (patches.positions * cell_count).astype(int).clip(0, cell_count - 1).T
                    cells, codes = (
                        y * column_count + left // self.stride + x,
                        fitted.codebook.encode(rows),
                    )
                    add_cell_moments(channel, fitted.arrays, rows, codes, cells, sums[index])
            for start in range(0, cell_count * column_count, column_count):
                yield [level[start : start + column_count] for levels in sums for level in levels]


def _prune_model(model: Model) -> tuple[FeatureExtractor, list[Array], Array]:
    """Return the extractor of the blocks that a linear `model` weights, the weights, and the bias.

    There is a (feature, class) matrix for each pooling level, then one for the global descriptors.
    """
    assert isinstance(model.scorer, LinearScorer)
    spec, weights = model.extractor.spec, model.scorer.weights
    extractor = PrunedExtractor(model.extractor, find_weighted_blocks(spec, weights)).extractor
    names, lengths = zip(*spec.parts, strict=True)
    weights_by_name = dict(zip(names, np.split(weights, np.cumsum(lengths[:-1])), strict=True))
    matrices = [weights_by_name[name] for name, _ in extractor.spec.parts]
    level_count = sum(len(channel.parts) for channel in extractor.spec.channels)
    global_weights = np.vstack([weights[:0], *matrices[level_count:]])
    return extractor, [*matrices[:level_count], global_weights], model.scorer.bias
