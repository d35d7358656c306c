"""Low-level image statistics: the grey-level histogram, contrast by scale, and colour.

The features are largely invariant to these, and so may confuse white noise with sandpaper.
"""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from dsc.types import Array

OCTAVE_COUNT = 4
GREY_STATISTIC_COUNT = 10 + 2 * OCTAVE_COUNT  # these come first, and need no colour
IMAGE_STATISTIC_COUNT = GREY_STATISTIC_COUNT + 8
_CONTRAST_EPSILON = 0.2  # grey levels; a lower contrast is rounding noise


def compute_image_statistics(image: Array) -> Array:
    """Return float32 statistics of shape (IMAGE_STATISTIC_COUNT,) for a uint8 image.

    Each is scaled so that a change of 1 is clearly visible. Saved models depend on the exact
    values, which are part of the model format.
    """
    image = np.ascontiguousarray(image)
    planes = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)) if image.ndim == 3 else [image]
    grey = planes[0].astype(np.float32)
    colour_statistics = (
        _compute_colour_statistics(planes)
        if image.ndim == 3
        else [0.0] * (IMAGE_STATISTIC_COUNT - GREY_STATISTIC_COUNT)
    )
    return np.array(
        [
            *_compute_histogram_statistics(planes[0]),
            *_compute_contrast_statistics(grey),
            *_compute_correlation_statistics(grey),
            *colour_statistics,
        ],
        np.float32,
    )


def is_empty_image(image_statistics: Array) -> Array:
    """Return a mask of the (image, statistic) rows of blank or white-noise images."""
    is_blank, is_noise = (
        image_statistics[:, 1] < _scale_contrast(0.1),
        image_statistics[:, GREY_STATISTIC_COUNT - 2] < _scale_correlation(0.1),
    )
    return is_blank | is_noise


def _scale_contrast(std: float) -> float:
    return np.log(std + _CONTRAST_EPSILON)


def _scale_correlation(correlation: float) -> float:
    return 1.5 * np.log(max(correlation, 0) + 0.03)


def _compute_block_means(values: Array, block_count: int) -> Array:
    """Resize float32 `values` to a square of `block_count`, as `cv2.INTER_AREA` does but faster."""
    if min(values.shape) < block_count:  # OpenCV then interpolates
        return cv2.resize(values, (block_count, block_count), interpolation=cv2.INTER_AREA)
    rows, columns = (_build_area_weights(length, block_count) for length in values.shape)
    return rows @ values @ columns.T


@lru_cache(maxsize=1024)
def _build_area_weights(length: int, block_count: int) -> Array:
    """Return the (block, pixel) fraction of each block that each of `length` pixels covers."""
    pixel_edges = np.arange(length + 1) * block_count / length
    return np.diff((pixel_edges - np.arange(block_count)[:, None]).clip(0, 1)).astype(np.float32)


def _compute_histogram_statistics(grey: Array) -> list[float]:
    """Return the mean, the contrast, the shadow level and three standardized quantiles."""
    mean, std = (value.item() for value in cv2.meanStdDev(grey))
    cdf = cv2.calcHist([grey], [0], None, [256], [0, 256]).ravel().cumsum() / grey.size
    quantiles = np.searchsorted(cdf, [0.02, 0.5, 0.98])
    shadow_level, standardized_quantiles = (
        2 * np.log(quantiles[0] + 10),
        (quantiles - mean) / (std + 2),
    )
    return [mean / 50, _scale_contrast(std), shadow_level, *standardized_quantiles]


def _compute_contrast_statistics(grey: Array) -> list[float]:
    """Return each octave's band-pass contrast and its sparsity (concentration in edges).

    These are followed by the spatial variation of the contrast in the first two octaves.
    """
    values, spreads = [], []
    for octave in range(OCTAVE_COUNT):
        smoothed = cv2.GaussianBlur(grey, (5, 5), 0)
        bandpass = cv2.absdiff(grey, smoothed)
        mean, std = (value.item() for value in cv2.meanStdDev(bandpass))
        values += [_scale_contrast(mean), 2 * (_scale_contrast(std) - _scale_contrast(mean))]
        if octave < 2:
            cells = cv2.log(_compute_block_means(bandpass, 4) + _CONTRAST_EPSILON)
            spreads.append(np.log(cv2.meanStdDev(cells)[1].item() + 0.05))
        grey = np.ascontiguousarray(smoothed[::2, ::2])
    return values + spreads


def _compute_correlation_statistics(grey: Array) -> list[float]:
    """Return the short- and long-range pixel correlation. Only white noise has neither."""
    variance = cv2.meanStdDev(grey)[1].item() ** 2
    if min(grey.shape) < 8 or variance < _CONTRAST_EPSILON**2:
        return [0.0, 0.0]
    squared_differences = (
        cv2.norm(grey[1:], grey[:-1]) ** 2 + cv2.norm(grey[:, 1:], grey[:, :-1]) ** 2
    )
    correlation = 1 - squared_differences / (4 * grey.size * variance)
    blocks = _compute_block_means(grey, 8)
    # 1 if pixels are independent.
    variance_ratio = blocks.var() * grey.size / blocks.size / variance
    return [_scale_correlation(correlation), -4 / np.sqrt(max(variance_ratio, 1))]


def _compute_colour_statistics(planes: Sequence[Array]) -> list[float]:
    """Return the chroma's mean, spread, high-frequency noise and regression on luminance."""
    step = max(planes[0].shape) // 48 + 1
    samples = np.array([plane[::step, ::step].ravel() for plane in planes], np.float32)
    means = samples.mean(axis=1)
    samples -= means[:, None]
    cholesky_factor = np.linalg.cholesky(samples @ samples.T / samples.shape[1] + np.eye(3))
    slopes = (
        *(4 * cholesky_factor[1:, 0] / cholesky_factor[0, 0]),
        cholesky_factor[2, 1] / cholesky_factor[1, 1],
    )
    chroma_noise = sum(
        cv2.norm(plane, cv2.blur(plane, (3, 3)), cv2.NORM_L1) for plane in planes[1:]
    )
    spreads = *np.log(cholesky_factor.diagonal()[1:]), np.log(chroma_noise / planes[0].size + 1)
    return [*(means[1:] - 128) / 12, *spreads, *slopes]
