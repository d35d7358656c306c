"""Intensity normalization: maps raw pixel values to the 8-bit planes that descriptors read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from PIL import Image
lazy import cv2
lazy from scipy.ndimage import distance_transform_edt

from dsc.errors import InputError
from dsc.imaging.bit_depth import clip_hot_pixels, scale_to_uint8
from dsc.imaging.compatibility import (
    check_array_values,
    check_band_units,
    check_declared_scale,
    match_channels,
)
from dsc.imaging.conversion import compute_reduced_size, convert_to_uint8_array, resize_image
from dsc.imaging.raster import BandLayout, Raster
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

RGB_CHANNEL_COUNT = 3  # planes in the composite image, which precede the per-band planes


class Normalization(Protocol):
    """Maps a decoded image to 8-bit planes."""

    @property
    def apply_metadata(self) -> bool:
        """See `IntensityNormalizer`."""

    def apply(self, image: Array | Raster, max_size: int) -> Array:
        """Return uint8 of shape (H, W) or (H, W, planes), reduced to `max_size`.

        Raises UnreadableFileError.
        """


@dataclass(frozen=True)
class PerImageNormalization:
    """Scales each image by its own values. It accepts any number of bands."""

    apply_metadata: bool = True

    def apply(self, image: Array | Raster, max_size: int) -> Array:
        return normalize_per_image(image, max_size) if isinstance(image, Raster) else image


PER_IMAGE = PerImageNormalization()


class IntensityRange(NamedTuple):
    """The values of one band that map to black and white. They are equal for an empty band."""

    low: float
    high: float
    gain: float = 0.0  # if positive, levels are proportional to log(1 + gain * fraction)

    def compute_fractions(self, values: Array) -> Array:
        """Return `values` as float32 fractions of the range, without clipping."""
        halves = np.divide(values, 2, dtype=np.result_type(values, np.float32))  # cannot overflow
        halves -= self.low / 2
        with np.errstate(over="ignore"):
            halves /= self.high / 2 - self.low / 2
            return halves.astype(np.float32, copy=False)

    def compute_levels(self, fractions: Array) -> Array:
        """Map `fractions` of the range to grey levels from 0 to 255."""
        fractions = fractions.clip(0, 1)
        if self.gain:
            fractions = np.log1p(self.gain * fractions) / float(np.log1p(self.gain))
        return 255 * fractions


@dataclass(frozen=True)
class IntensityNormalizer:
    """Fitted intensity ranges and band mixing. The default suits 8-bit grey or RGB images.

    Parameters
    ----------
    bands : int
        The required band count, or 0 for grey or RGB.
    ranges : tuple of (low, high, gain)
        An `IntensityRange` for each band, or one for grey and RGB alike. If empty, each image
        is normalized independently.
    mixing : tuple of rows
        Where `bands` is set: each plane's weights on the bands' levels, and then its offset. The
        first plane, or the first three, are the composite image.
    names : tuple of str
        The bands that each of those planes represents.
    integers : bool
        Whether the training images held integers.
    channel_names : tuple of str
        The name of each band in the training images, or "" where they disagree.
    is_rescaled : bool
        Whether the training files declared a scale for their stored values.
    apply_metadata : bool
        Whether decoding follows a file's declared scale, offset, mask, sparse tiles, display lookup
        table and frame layout. It is False in models that were trained without them.
    """

    version: ClassVar[int] = 3

    bands: int = 0
    ranges: tuple[tuple[float, float, float], ...] = ()
    mixing: tuple[tuple[float, ...], ...] = ()
    names: tuple[str, ...] = ()
    integers: bool = True
    channel_names: tuple[str, ...] = ()
    is_rescaled: bool = False
    apply_metadata: bool = True

    def check_together(self) -> None:
        valid_range_counts = (self.bands,) if self.bands else (0, 1, RGB_CHANNEL_COUNT)
        if (
            len(self.ranges) not in valid_range_counts
            or len(self.names) != len(self.mixing)
            or len(self.channel_names) not in (0, self.bands or RGB_CHANNEL_COUNT)
            or bool(self.mixing) != bool(self.bands)
            or any(len(row) != self.bands + 1 for row in self.mixing)
            or not all(np.isfinite(row).all() for row in self.ranges + self.mixing)
        ):
            raise InputError("The intensity normalization is inconsistent with its band count.")

    def drop_band_planes(self) -> IntensityNormalizer:
        """Return a copy that outputs only the composite image, without the per-band planes."""
        return replace(
            self, mixing=self.mixing[:RGB_CHANNEL_COUNT], names=self.names[:RGB_CHANNEL_COUNT]
        )

    def summary(self) -> dict[str, str]:
        """Return a human-readable description of the fitted parameters."""
        summary = {"bands": str(self.bands or "grey or RGB")}
        descriptions = [
            f"{low:.6g} to {high:.6g}{' (logarithmic)' * bool(gain)}" if low < high else "empty"
            for low, high, gain in self.ranges
        ]
        if len(set(descriptions)) > 1:
            descriptions = [
                f"band {band_number}: {description}"
                for band_number, description in enumerate(descriptions, 1)
            ]
        summary["scale"] = (
            "; ".join(dict.fromkeys(descriptions)) or "8 bits; a deep image is scaled alone"
        )
        if self.channel_names:
            summary["channel_names"] = ", ".join(name or "(any)" for name in self.channel_names)
        if self.names:
            summary["picture"] = ", ".join(dict.fromkeys(self.names[:RGB_CHANNEL_COUNT]))
        if self.names[RGB_CHANNEL_COUNT:]:
            summary["coded_apart"] = ", ".join(self.names[RGB_CHANNEL_COUNT:])
        return summary

    def apply(self, image: Array | Raster, max_size: int) -> Array:
        """Return uint8 of shape (H, W), (H, W, 3) or (H, W, 3 + band planes).

        `image` is a raster, or an 8-bit image that is already reduced to `max_size`. Raises
        UnreadableFileError.
        """
        if isinstance(image, Raster):
            image = match_channels(image, self.channel_names)
        layout = image.band_layout if isinstance(image, Raster) else BandLayout()
        if not layout.is_compatible_with(self.bands):
            raise UnreadableFileError(
                layout.describe_mismatch(self.bands, "the model's training images")
            )
        if not isinstance(image, Raster):
            return image
        if self.apply_metadata:
            self._check_units(image)
        if self.bands:
            return self._mix_bands(image, max_size)
        if not self.ranges or self._has_different_units(image):
            return normalize_per_image(image, max_size, has_alpha=layout.may_be_alpha)
        band_count = image.values.shape[2] - layout.may_be_alpha
        # Grey broadcasts to RGB.
        index_pairs = np.broadcast(range(band_count), range(len(self.ranges)))
        planes = [
            _normalize_band(image, band, IntensityRange(*self.ranges[range_index]), max_size)
            for band, range_index in index_pairs
        ]
        return _compose_image(planes, image if layout.may_be_alpha else None)

    def _check_units(self, raster: Raster) -> None:
        """Raise UnreadableFileError if the values of `raster` cannot be in the training
        images' units.
        """
        training_range = None
        if self.ranges:
            lows, highs, _ = zip(*self.ranges, strict=True)
            training_range = min(lows), max(highs)
        if raster.is_array:
            check_array_values(raster, training_range, self.integers)
        if not training_range or (raster.values.dtype == np.uint8 and not self.bands):
            return
        check_declared_scale(raster, training_range, self.integers, self.is_rescaled)
        if raster.is_array and self.bands:
            check_band_units(raster, training_range, self.integers)

    def _has_different_units(self, raster: Raster) -> bool:
        """Return whether the fitted ranges do not apply to `raster`.

        That holds for 8-bit values, and for floats up to 1 against integer counts or the reverse.
        """
        values = raster.values
        if values.dtype == np.uint8:
            return True
        if self.integers == (values.dtype.kind != "f"):
            return False
        high = np.max(values, where=~raster.get_nodata_mask(), initial=0)
        return bool((high <= 1) != (max(bounds[1] for bounds in self.ranges) <= 1))

    def _mix_bands(self, raster: Raster, max_size: int) -> Array:
        """Normalize each band, and return the uint8 planes that `mixing` defines."""
        bands = [
            _normalize_band(raster, i, IntensityRange(*bounds), max_size)
            for i, bounds in enumerate(self.ranges)
        ]
        mixing = np.array(self.mixing, np.float32)
        planes = np.dstack(bands) @ mixing[:, :-1].T + mixing[:, -1]
        return _round_to_uint8(planes if len(mixing) > 1 else planes[..., 0])


def normalize_per_image(raster: Raster, max_size: int, has_alpha: bool | None = None) -> Array:
    """Convert `raster` to uint8 of shape (H, W) or (H, W, 3), using only its own values.

    Two bands become magenta and green. More than three are averaged in three consecutive groups.
    """
    has_alpha = raster.band_layout.is_likely_alpha if has_alpha is None else has_alpha
    band_count = raster.values.shape[2] - has_alpha
    if band_count in (1, RGB_CHANNEL_COUNT) and (uint8_values := raster.uint8_values) is not None:
        return convert_to_uint8_array(
            Image.fromarray(uint8_values[..., 0] if uint8_values.shape[2] == 1 else uint8_values),
            max_size,
        )
    planes = []
    # RGB bands share one range. Other bands are scaled separately, so that dim ones are visible.
    for bands in (
        [slice(band_count)]
        if band_count == RGB_CHANNEL_COUNT
        else [slice(i, i + 1) for i in range(band_count)]
    ):
        values, nodata_mask = raster.values[..., bands], raster.get_nodata_mask(bands)
        levels = scale_to_uint8(clip_hot_pixels(_fill_nodata(values, nodata_mask)))
        planes += [
            _resize_plane(levels[..., i], nodata_mask[..., i], max_size)
            for i in range(levels.shape[2])
        ]
    if band_count > RGB_CHANNEL_COUNT:
        planes = [plane for plane in planes if np.ptp(plane)] or planes  # skip constant bands
    if len(planes) > RGB_CHANNEL_COUNT:
        planes = [
            group.mean(axis=0) for group in np.array_split(np.array(planes), RGB_CHANNEL_COUNT)
        ]
    if len(planes) == 2:
        planes.append(planes[0])
    return _compose_image(planes, raster if has_alpha else None)


def _normalize_band(
    raster: Raster, band: int, intensity_range: IntensityRange, max_size: int
) -> Array:
    """Return one band's resized float32 grey levels, with hot pixels and nodata replaced."""
    values = raster.values[..., band]
    if intensity_range.low == intensity_range.high:
        return np.zeros(compute_reduced_size(values.shape[::-1], max_size)[::-1], np.float32)
    nodata_mask = raster.get_nodata_mask(band)
    fractions = _fill_nodata(intensity_range.compute_fractions(values), nodata_mask)
    return _resize_plane(
        intensity_range.compute_levels(_remove_hot_pixels(fractions)), nodata_mask, max_size
    )


def _remove_hot_pixels(fractions: Array) -> Array:
    """Replace out-of-range pixels that differ widely from all neighbours by the local median."""
    if fractions.max() < 1 and fractions.min() > -0.5:
        return fractions
    fractions = fractions.clip(-2, 2)
    footprint = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
    is_hot = (fractions >= 1) & (fractions - cv2.dilate(fractions, footprint) > 0.5)
    is_dead = (fractions <= -0.5) & (cv2.erode(fractions, footprint) - fractions > 0.5)
    return np.where(is_hot | is_dead, cv2.medianBlur(fractions, 3), fractions)


def _fill_nodata(values: Array, nodata_mask: Array) -> Array:
    """Fill nodata with the median, so that it neither sets the contrast nor causes ringing."""
    if not nodata_mask.any():
        return values
    valid_values = values[~nodata_mask]
    median = (
        np.quantile(valid_values[:: len(valid_values) // 4096 + 1], 0.5, method="lower")
        if len(valid_values)
        else 0
    )
    return np.where(nodata_mask, median, values)


def _resize_plane(plane: Array, nodata_mask: Array, max_size: int) -> Array:
    """Reduce `plane` to `max_size`, and fill nodata by reflection so that it creates no edge."""
    size = compute_reduced_size(plane.shape[::-1], max_size)
    if size != plane.shape[::-1]:
        plane = np.asarray(resize_image(Image.fromarray(plane), size))
    if not nodata_mask.any():
        return plane
    nodata_mask = (
        np.asarray(Image.fromarray(nodata_mask).convert("L").resize(size, Image.Resampling.BOX))
        > 64
    )
    if nodata_mask.all() or not nodata_mask.any():
        return plane
    nearest = distance_transform_edt(nodata_mask, return_distances=False, return_indices=True)
    max_indices = np.array(nodata_mask.shape)[:, None, None] - 1
    y, x = (2 * nearest - np.indices(nodata_mask.shape)).clip(0, max_indices)
    return plane[nearest[0][y, x], nearest[1][y, x]]


def _compose_image(planes: Sequence[Array], alpha_raster: Raster | None) -> Array:
    """Stack one or three planes as uint8, alpha-composited if `alpha_raster` is given."""
    if alpha_raster is None:
        return _round_to_uint8(planes[0] if len(planes) == 1 else np.dstack(planes))
    opacity = Image.fromarray(np.nan_to_num(alpha_raster.compute_opacity()).clip(0, 1))
    alpha = 255 * np.asarray(resize_image(opacity, planes[0].shape[::-1]))
    return convert_to_uint8_array(
        Image.fromarray(_round_to_uint8(np.dstack([*planes, alpha]))), max(alpha.shape)
    )


def _round_to_uint8(levels: Array) -> Array:
    return np.rint(levels).clip(0, 255).astype(np.uint8)
