"""Fitting of an `IntensityNormalizer` to the training images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from dsc.imaging.compatibility import find_channel_indices
from dsc.imaging.normalization import RGB_CHANNEL_COUNT, IntensityNormalizer, IntensityRange
from dsc.imaging.raster import Raster
from dsc.types import Array

MAX_BAND_PLANES = 16  # more bands than this are averaged in this many consecutive groups
PIXEL_SAMPLE_COUNT = 1024  # per image
_OUTLIER_FRACTION = 0.01  # of the images, which may exceed each end of a range
_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_COMMON_NODATA_VALUES, _SATURATION_VALUES = (-9999, -32768), (32767, 65535)
_MAX_SAMPLED_SIZE = 1024
_MAX_LINEAR_RATIO = 16  # a range is logarithmic if dim images use less than 1/this of it
_MAX_JOINT_RANGE_RATIO = 3  # bands keep separate ranges if the joint one is this much wider
_MIN_SPATIAL_CORRELATION = 0.05  # a band with less correlation between neighbours is noise
_MAX_RESIDUAL_VARIANCE = 0.25  # of a band's variance: above it, the band is not decorrelated
_MIN_RESIDUAL_DEVIATION = 0.01  # of a band's deviation: below it, the band is redundant


class BandStatistics(NamedTuple):
    """Per-band statistics of one image. NaN marks missing data."""

    extents: Array  # (band, 3): the minimum, an upper quantile and the maximum
    pixels: Array  # (pixel, 3, band): random pixels, each with its lower and right neighbour
    integers: bool
    is_uint8: bool = False
    is_rescaled: bool = False
    channel_names: tuple[str, ...] = ()


def compute_band_statistics(raster: Raster, bands: int) -> BandStatistics:
    """Compute the statistics of `bands` bands, or of red, green and blue if `bands` is 0."""
    band_count = bands or raster.values.shape[2] - raster.band_layout.may_be_alpha
    raster = _subsample_raster(raster)
    coordinates = np.random.default_rng(0).integers(
        raster.values.shape[:2], size=(PIXEL_SAMPLE_COUNT, 2)
    )
    max_indices = np.array(raster.values.shape[:2]) - 1
    y, x = np.minimum(coordinates[:, None] + [(0, 0), (1, 0), (0, 1)], max_indices).T
    extents, pixels = [], []
    for band in range(band_count):
        values = raster.values[..., band].astype(np.result_type(raster.values, np.float32))
        is_undeclared_nodata = np.isin(values, _COMMON_NODATA_VALUES) | (np.abs(values) > 1e30)
        values[raster.get_nodata_mask(band) | is_undeclared_nodata] = np.nan
        extent = _compute_extent(np.where(np.isin(values, _SATURATION_VALUES), np.nan, values))
        # A band that is constant without its saturated values may be a binary mask.
        extents.append(extent if extent[0] < extent[2] else _compute_extent(values))
        pixels.append(values[y, x])
    repeat_count = 1 if bands else RGB_CHANNEL_COUNT // band_count
    integers = raster.values.dtype.kind != "f"
    return BandStatistics(
        np.array(extents * repeat_count),
        np.array(pixels * repeat_count).T,
        integers,
        raster.values.dtype == np.uint8,
        raster.is_rescaled,
        raster.channel_names if len(raster.channel_names) == (bands or RGB_CHANNEL_COUNT) else (),
    )


def _subsample_raster(raster: Raster) -> Raster:
    """Subsample a large image to evenly spaced blocks of 2 × 2 pixels."""
    shape = raster.values.shape[:2]
    axis_masks = [np.arange(length) // 2 % -(-length // _MAX_SAMPLED_SIZE) == 0 for length in shape]
    return raster.select_pixels(*np.ix_(*axis_masks))


def _compute_extent(values: Array) -> Array:
    """Return a robust minimum, upper quantile and maximum of the (H, W) `values`.

    A value counts only if a full 2 × 2 block reaches it, which excludes hot pixels and lines.
    """
    corners = [values[1:, 1:], values[1:, :-1], values[:-1, 1:], values[:-1, :-1]]
    corners = corners if min(values.shape) >= 8 else [values]
    block_minima, block_maxima = reduce(np.minimum, corners), reduce(np.maximum, corners)
    is_valid = ~np.isnan(block_minima)
    if not is_valid.any():
        return np.full(3, np.nan)
    block_minima, block_maxima = block_minima[is_valid], block_maxima[is_valid]
    low, high = sorted([float(block_maxima.min()), float(block_minima.max())])
    # In noise or thin lines, single pixels have more extreme values than any block.
    sampled_values = values[~np.isnan(values)][:: values.size // 65_536 + 1]
    quantiles = _compute_quantiles(sampled_values, [0.02, 0.98])
    (upper_quantile,) = _compute_quantiles(
        block_minima[:: len(block_minima) // 65_536 + 1], [0.995]
    )
    return np.array(
        [min(low, quantiles[0]), max(upper_quantile, quantiles[1]), max(high, quantiles[1])]
    )


def _compute_quantiles(values: Array, fractions: list[float]) -> Array:
    """Compute `np.quantile` of 1-D `values` by a vectorized sort, which is several times faster."""
    indices = np.multiply(fractions, len(values) - 1)
    return np.interp(indices, np.arange(len(values)), np.sort(values)).astype(values.dtype)


def fit_normalizer(images: Sequence[BandStatistics], bands: int) -> IntensityNormalizer:
    """Fit a normalizer to the statistics of `images` with `bands` bands (0 for grey or RGB)."""
    channel_names = _find_common_channel_names(images)
    # 8-bit grey and RGB images are used as they are, so they contribute only their names.
    images = [
        _reorder_bands(image, channel_names) for image in images if bands or not image.is_uint8
    ]
    is_rescaled = 2 * sum(image.is_rescaled for image in images) > len(images)
    return replace(_fit_ranges(images, bands), channel_names=channel_names, is_rescaled=is_rescaled)


def _find_common_channel_names(images: Sequence[BandStatistics]) -> tuple[str, ...]:
    """Return the most frequent channel names, with "" for each that some named image lacks."""
    counts = Counter(image.channel_names for image in images if image.channel_names)
    if not counts:
        return ()
    common = set.intersection(*({name.casefold() for name in names} for names in counts))
    names = max(sorted(counts), key=counts.__getitem__)
    return tuple(name if name.casefold() in common else "" for name in names) if common else ()


def _reorder_bands(image: BandStatistics, channel_names: tuple[str, ...]) -> BandStatistics:
    if not (image.channel_names and channel_names):
        return image
    indices = find_channel_indices(image.channel_names, channel_names)
    return image._replace(extents=image.extents[indices], pixels=image.pixels[..., indices])


def _fit_ranges(images: Sequence[BandStatistics], bands: int) -> IntensityNormalizer:
    """Return the ranges and the band mixing for `images`, whose bands are in the same order."""
    if not images:
        return IntensityNormalizer()
    extents = np.array([image.extents for image in images])
    integers = 2 * sum(image.integers for image in images) > len(images)
    ranges = [_fit_range(extents[:, band]) for band in range(extents.shape[1])]
    active_bands = [
        band for band, band_range in enumerate(ranges) if band_range.low < band_range.high
    ]
    if not active_bands:  # isolated dots on a constant background, or masks
        if not bands:
            return IntensityNormalizer()
        ranges, active_bands = (
            [IntensityRange(0, 255 if integers else 1)] * bands,
            list(range(bands)),
        )
    pixels = np.concatenate([image.pixels for image in images])
    noise_bands = {band for band in active_bands if _is_noise_band(ranges[band], pixels[..., band])}
    if len(active_bands) <= RGB_CHANNEL_COUNT:
        ranges = _unify_ranges(ranges, extents, active_bands, noise_bands)
    ranges = [_snap_to_standard_range(band_range) for band_range in ranges]
    range_tuples = tuple((low, high, gain) for low, high, gain in ranges)
    if not bands:
        return IntensityNormalizer(
            0, range_tuples[:1] if len(set(range_tuples)) == 1 else range_tuples, integers=integers
        )
    mixing, names = _fit_band_mixing(
        _compute_grey_levels(pixels[:, 0], ranges, active_bands), active_bands, noise_bands
    )
    rows = tuple(map(tuple, mixing.round(4).tolist()))
    return IntensityNormalizer(bands, range_tuples, rows, tuple(names), integers)


def _fit_range(extents: Array) -> IntensityRange:
    """Fit the intensity range of one band to its `extents`, of shape (image, 3)."""
    lows, upper_quantiles, highs = extents[~np.isnan(extents).any(axis=1)].T
    if not len(lows):
        return IntensityRange(0.0, 0.0)
    low = float(np.quantile(lows, _OUTLIER_FRACTION, method="nearest"))
    high = float(np.quantile(highs, 1 - _OUTLIER_FRACTION, method="nearest"))
    if low >= high:  # the band is constant in nearly all images
        low, high = float(lows.min()), float(highs.max())
    amplitudes = upper_quantiles[upper_quantiles > low] - low
    ratio = (high - low) / np.quantile(amplitudes, 0.1) if len(amplitudes) else 1
    return IntensityRange(
        low, high, float(min(4 * ratio, 1e4)) if ratio > _MAX_LINEAR_RATIO else 0.0
    )


def _is_noise_band(intensity_range: IntensityRange, pixels: Array) -> bool:
    """Return whether a band is only sensor noise, from (pixel, 3) neighbouring values."""
    fractions = intensity_range.compute_fractions(pixels)
    fractions = fractions[((fractions >= 0) & (fractions <= 1)).all(axis=1)]
    if len(fractions) < PIXEL_SAMPLE_COUNT:
        return False
    covariances = np.cov(fractions.T)[0]
    return bool(np.abs(covariances[1:]).max() < _MIN_SPATIAL_CORRELATION * covariances[0])


def _unify_ranges(
    ranges: list[IntensityRange], extents: Array, active_bands: list[int], noise_bands: set[int]
) -> list[IntensityRange]:
    """Give all active bands one range, which preserves colour, unless a band would be too dim."""
    max_width = max(band_range.high - band_range.low for band_range in ranges)
    # If stretched, the noise of an unused channel would dominate the image.
    ranges = [
        IntensityRange(r.low, r.low + max_width) if b in noise_bands else r
        for b, r in enumerate(ranges)
    ]
    lows, upper_quantiles, highs = np.moveaxis(extents[:, active_bands], 2, 0)
    joint_range = _fit_range(
        np.c_[np.fmin.reduce(lows, 1), *np.fmax.reduce([upper_quantiles, highs], 2)]
    )
    min_width = min(ranges[band].high - ranges[band].low for band in active_bands)
    if not 0 < joint_range.high - joint_range.low <= _MAX_JOINT_RANGE_RATIO * min_width:
        return ranges
    return [
        joint_range if band in active_bands else band_range
        for band, band_range in enumerate(ranges)
    ]


def _snap_to_standard_range(intensity_range: IntensityRange) -> IntensityRange:
    """Return the standard range, such as 12 bits, that `intensity_range` mostly fills, if any."""
    for white_level in _STANDARD_WHITE_LEVELS:
        if (
            intensity_range.low >= 0
            and intensity_range.high
            <= white_level
            < 2 * (intensity_range.high - intensity_range.low)
            and not intensity_range.gain
        ):
            return IntensityRange(0.0, float(white_level))
    return intensity_range


def _compute_grey_levels(
    pixels: Array, ranges: Sequence[IntensityRange], active_bands: list[int]
) -> Array:
    """Return the (pixel, band) grey levels of the pixels that are present and in range."""
    levels, is_usable = np.zeros(pixels.shape), np.ones(len(pixels), bool)
    for band in active_bands:
        fractions = ranges[band].compute_fractions(pixels[:, band])
        is_usable &= (fractions >= 0) & (fractions <= 1)
        levels[:, band] = np.nan_to_num(ranges[band].compute_levels(fractions))
    return levels[is_usable] if is_usable.mean() > 0.1 else levels


def _fit_band_mixing(
    levels: Array, active_bands: list[int], noise_bands: set[int]
) -> tuple[Array, list[str]]:
    """Return the mixing matrix, of shape (plane, band + 1) with offsets last, and plane names.

    Up to three bands form the composite image. With more, the first three that are not in
    `noise_bands` form it, and each band gets a contrast-stretched plane for its residual after the
    preceding bands. PCA would instead rank a dim band last, and mix unrelated bands.
    """
    groups = np.array_split(active_bands, min(len(active_bands), MAX_BAND_PLANES))
    weights = np.zeros((len(groups), levels.shape[1] + 1))
    for row, group in zip(weights, groups, strict=True):
        row[group] = 1 / len(group)
    names = [f"band {r[0] + 1}" if len(r) == 1 else f"bands {r[0] + 1}-{r[-1] + 1}" for r in groups]
    residual_weights = (
        _orthogonalize_bands(levels, weights) if len(groups) > RGB_CHANNEL_COUNT else {}
    )
    retained_indices = list(residual_weights or range(len(groups)))
    planes = residual_weights if len(residual_weights) > 1 else {}
    displayed_indices = [
        group
        for group in retained_indices
        if not (planes and noise_bands.issuperset(groups[group]))
    ] or retained_indices
    # Two bands become magenta and green.
    composite_indices = (
        (displayed_indices * RGB_CHANNEL_COUNT)[:RGB_CHANNEL_COUNT]
        if len(retained_indices) > 1
        else displayed_indices
    )
    rows = [*weights[composite_indices], *planes.values()]
    return np.array(rows), [names[group] for group in (*composite_indices, *planes)]


def _orthogonalize_bands(levels: Array, weights: Array) -> dict[int, Array]:
    """Orthogonalize the rows of `weights` by Gram-Schmidt, under the covariance of `levels`.

    Return the weights of each row's residual by row index, scaled to span the grey levels. Rows
    that are linear combinations of earlier ones are omitted.
    """
    covariance, residual_weights = np.pad(np.cov(levels.T), (0, 1)), {}
    basis: list[Array] = []
    for index, row in enumerate(weights):
        residual = row - sum((row @ covariance @ vector) * vector for vector in basis)
        variance, total_variance = residual @ covariance @ residual, row @ covariance @ row
        if variance < _MIN_RESIDUAL_DEVIATION**2 * total_variance:
            continue
        if variance > 0:
            basis.append(residual / np.sqrt(variance))
        # A weak correlation may be spurious; removing it would leak other bands into flat images.
        residual = residual if variance < _MAX_RESIDUAL_VARIANCE * total_variance else row
        low, high = np.quantile(levels @ residual[:-1], [0.0005, 0.9995])
        gain = 255 / (high - low) if high - low > 1 else 1
        residual_weights[index] = gain * np.append(residual[:-1], -low)
    return residual_weights
