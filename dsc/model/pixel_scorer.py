"""The scorer of a model that was trained on regions, and the features that it takes."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
lazy import cv2

from dsc.errors import InputError
from dsc.features.coding.base import Channel
from dsc.features.descriptors.patches import convert_to_grey
from dsc.imaging.raster import Raster
from dsc.model.extractor import FeatureExtractor, FeatureSpec, FittedChannel
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array
lazy from dsc.classifiers.network import Network
lazy from dsc.features.dense.grid import Block, WindowGrid
lazy from dsc.features.dense.pixels import compute_pixel_features
lazy from dsc.features.dense.windows import (
    ChannelEncoder,
    SummedTable,
    WindowPooling,
    sum_codes,
    sum_layout,
    sum_responses,
)

_BASELINE_QUANTILE = 0.8
_WINDOWS_PER_BATCH = 256  # their features stay in the processor's cache


def is_region_model(model: Any) -> bool:
    """Return whether `model`, which may be of any kind, was trained on regions."""
    return isinstance(getattr(model, "scorer", None), PixelScorer)


def find_nodata_pixels(raster: Raster, band_count: int) -> Array:
    """Return the (height, width) mask of the pixels that lack a band, or are transparent.

    `band_count` is the normalizer's. In 8-bit RGB, one channel at the no-data value is a colour.
    """
    values = raster.values
    is_nodata = np.zeros(values.shape[:2], bool)
    if raster.nodata is not None or raster.mask is not None or values.dtype.kind == "f":
        is_colour = values.dtype == np.uint8 and not band_count
        masks = np.array([raster.get_nodata_mask(band) for band in range(values.shape[2])])
        is_nodata = masks[:3].all(axis=0) if is_colour else masks.any(axis=0)
    if not band_count and values.shape[2] in (2, 4):
        is_nodata |= values[..., -1] == 0
    return is_nodata


def normalize_block(spec: FeatureSpec, raster: Raster) -> Array:
    """Return the uint8 planes of `raster` at full resolution. Raises UnreadableFileError."""
    normalizer, values = spec.normalizer, raster.values
    is_plain = not (normalizer.bands or raster.channel_names) and values.dtype == np.uint8
    if is_plain and raster.nodata is None and raster.mask is None and values.shape[2] in (1, 3):
        image = np.ascontiguousarray(values if values.shape[2] == 3 else values[..., 0])
    else:
        image = normalizer.apply(raster, max(values.shape))
    # Each block of such an image has been scaled differently.
    if not normalizer.ranges and values.dtype != np.uint8 and raster.uint8_values is None:
        raise UnreadableFileError(
            f"its values are {values.dtype}, and the model's training images have 8 bits"
        )
    if normalizer.bands:
        return image
    if not any(channel.needs_colour for channel in spec.channels):
        return convert_to_grey(image)
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


class BlockFeatures(NamedTuple):
    """What the features of the pixels and windows in `block` are read from."""

    block: Block
    pixels: Array  # (feature, row, column)
    tables: list[SummedTable]

    @classmethod
    def from_image(
        cls,
        extractor: FeatureExtractor,
        block: Block,
        image: Array,
        pooling: WindowPooling,
        stride: int,
    ) -> BlockFeatures:
        """Describe `image`, the pixels of `block`, for windows at multiples of `stride`."""
        encoders = list(
            map(_create_encoder, extractor.spec.channels, extractor.fitted_channels, strict=True)
        )
        codes = sum_codes(image, block, encoders, pooling.find_code_step(stride))
        pixels, layouts = (
            compute_pixel_features(image),
            [sum_layout(image, block)] if pooling.has_layout else [],
        )
        return cls(block, pixels, [codes, sum_responses(pixels, block), *layouts])

    def score_windows(self, pooling: WindowPooling, network: Network, grid: WindowGrid) -> Array:
        """Return the logits of the windows of `grid`, of shape (row, class, column)."""
        rows, columns = (
            axis.ravel() for axis in np.meshgrid(grid.rows, grid.columns, indexing="ij")
        )
        scores = np.empty((len(network.output_bias), len(rows)), np.float32)
        for start in range(0, len(rows), _WINDOWS_PER_BATCH):
            batch = slice(start, start + _WINDOWS_PER_BATCH)
            features = pooling.pool_windows(self.tables, rows[batch], columns[batch])
            scores[:, batch] = network.compute_scores(features.T)
        return np.ascontiguousarray(scores.reshape(len(scores), len(grid.rows), -1).swapaxes(0, 1))


def _create_encoder(channel: Channel, fitted: FittedChannel) -> ChannelEncoder:
    project = channel.create_projector(fitted.arrays)
    return ChannelEncoder(
        channel.descriptor,
        lambda patches: fitted.codebook.encode(project(patches)),
        channel.coder.atoms,
    )


def compute_log_odds(window_scores: Array, normal_class: int) -> Array:
    """Return each class's log-odds against `normal_class`, at `WindowGrid.find_midpoints`.

    `window_scores` and the result have the axes (row, class, column).
    """
    log_odds = window_scores - window_scores[:, [normal_class]]
    log_odds = log_odds[1:] + log_odds[:-1]
    return (log_odds[..., 1:] + log_odds[..., :-1]) / 4


@dataclass(frozen=True, eq=False)
class PixelScorer:
    """A pixel's logits: `pixel_network` plus `window_weight` times the nearby windows' logits.

    With a `normal_class`, an image is flagged if the peak log-odds of another class exceed a
    threshold. `normal_peaks` are the (image, class) peaks of held-out normal images.
    """

    version: ClassVar[int] = 1

    pooling: WindowPooling
    window_network: Network
    window_weight: float
    pixel_network: Network
    normal_class: int | None = None
    normal_peaks: Array | None = None
    false_positive_rate: float = 0.05

    def compute_scores(self, features: Array) -> Array:
        raise InputError("This model was trained on regions, and has no scores for whole images.")

    def compute_thresholds(self, false_positive_rate: float | None = None) -> Array | float:
        """Return the (class,) log-odds, of which normal images exceed any at the given rate.

        Each is a high quantile of its class's `normal_peaks`, plus a conformal quantile that all
        share. With too few images for the rate, none of them exceeds a threshold.
        """
        if self.normal_peaks is None:
            return 0.0
        baselines = np.quantile(self.normal_peaks, _BASELINE_QUANTILE, axis=0)
        excess = np.delete(self.normal_peaks - baselines, self.normal_class or 0, axis=1).max(
            axis=1
        )
        rank = int((false_positive_rate or self.false_positive_rate) * (len(excess) + 1))
        return baselines + np.sort(excess)[-max(rank, 1)]

    def check_shapes(self, extractor: FeatureExtractor, class_count: int) -> None:
        """Score a random block. An inconsistent model may raise any exception."""
        grid = WindowGrid.from_block(Block(0, 0, 1, 1), self.pooling.default_stride)
        block = Block.from_points(grid.rows, grid.columns, self.pooling.margin)
        normalizer, is_colour = extractor.spec.normalizer, len(extractor.spec.channels) > 2
        plane_count = len(normalizer.mixing) or (3 if is_colour else 1)
        image: Any = np.random.default_rng(0).integers(256, size=(*block.shape, plane_count))
        features = BlockFeatures.from_image(
            extractor, block, image.astype(np.uint8).squeeze(), self.pooling, grid.stride
        )
        window_scores = features.score_windows(self.pooling, self.window_network, grid)
        scores = self.pixel_network.compute_scores(features.pixels[:, 0, :2])
        if not scores.shape == window_scores.shape[1:] == (class_count, 2):
            raise ValueError(f"the networks do not both score {class_count} classes")
        scores += self.window_weight * window_scores[0] + np.reshape(
            self.compute_thresholds(), (-1, 1)
        )
        if not np.isfinite(scores).all() or not 0 < self.false_positive_rate < 1:
            raise ValueError("the scores of a test image are not finite, or its rate is invalid")
        if self.normal_class not in (None, *range(class_count)):
            raise ValueError(f"the normal class {self.normal_class} is out of range")
