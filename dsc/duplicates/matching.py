"""The decision whether two aligned thumbnails are near-duplicates."""

from typing import NamedTuple

import numpy as np

from dsc.duplicates.alignment import HIGHLIGHT_LEVEL, PairAlignment, align_thumbnails
from dsc.duplicates.signature import CHROMA_SIZE
from dsc.types import Array

# The residual allowed between duplicates combines a fraction of their detail with JPEG noise at
# quality 50. The noise is JPEG_NOISE_SCALE / image size in grey levels, since the thumbnail of a
# larger image averages over more pixels.
DETAIL_TOLERANCE = 0.125
JPEG_NOISE_SCALE = 38.0
_MIN_MOTION_FRACTION = 0.008  # of the image size; motion below this or half a pixel is ignored
_MAX_CONTRAST_RATIO = 2.0  # in either direction


class SignaturePairs(NamedTuple):
    """Candidate pairs of images, with their initial transforms."""

    first: Array  # SIGNATURE_DTYPE records
    second: Array
    transforms: Array  # (pair, 2, 3) approximate affine maps from `first` to `second`
    same_label: Array


def is_plausible_duplicate(
    first: Array, second: Array, transforms: Array, same_label: Array
) -> Array:
    """Return whether each pair's colours and labels are consistent with duplication.

    The arguments are the fields of `SignaturePairs`, but `first` and `second` hold only the chroma.
    """
    # Some classes differ only in orientation: left and right hands, or 6 and 9.
    same_orientation = (transforms[:, 0, 0] > 0) & (transforms[:, 1, 1] > 0)
    return (same_label | same_orientation) & _has_matching_chroma(first, second, transforms)


def match_thumbnails(pairs: SignaturePairs) -> Array:
    """Align plausible pairs, and return the fields of `PairAlignment` as (field, pair).

    The residual is finite only where one thumbnail could be the other after re-encoding, resizing,
    rotation by 90 degrees, mirroring, slight cropping or brightening.
    """
    pending, is_duplicate = np.arange(len(pairs.transforms)), np.zeros(len(pairs.transforms), bool)
    alignments = np.zeros((len(PairAlignment._fields), len(pending)), np.float32)
    for include_highlights in (True, False):
        subset = SignaturePairs(*(array[pending] for array in pairs))
        alignment = align_thumbnails(
            subset.first, subset.second, subset.transforms, include_highlights
        )
        is_duplicate[pending], alignments[:, pending] = (
            _is_within_tolerance(subset, alignment),
            alignment,
        )
        has_highlights = (
            np.maximum(_compute_max_level(subset.first), _compute_max_level(subset.second))
            > HIGHLIGHT_LEVEL
        )
        pending = pending[
            ~is_duplicate[pending] & has_highlights & (alignment.residual < 0.8 * alignment.detail)
        ]
    PairAlignment(*alignments).residual[~is_duplicate] = np.inf
    return alignments


def _is_within_tolerance(pairs: SignaturePairs, alignment: PairAlignment) -> Array:
    size = np.minimum(pairs.first["size"], pairs.second["size"])
    noise, min_motion = JPEG_NOISE_SCALE / size, np.maximum(_MIN_MOTION_FRACTION, 0.5 / size)
    # Probably a second photograph, so the tolerance is halved.
    panned = alignment.pan_fraction > min_motion
    is_close = alignment.residual < np.hypot(DETAIL_TOLERANCE * alignment.detail, noise) * np.where(
        panned, 0.5, 1
    )
    is_close &= _is_significant_match(pairs, alignment)
    # With different labels, a small defect or a part's position may be the class difference.
    is_close &= pairs.same_label | (
        (alignment.peak_residual < 4 * noise + 0.3 * alignment.detail) & ~panned
    )
    moved = np.flatnonzero(is_close & (alignment.crop_fraction > min_motion))
    is_close[moved] = ~_is_simple_pattern(pairs.first["grey"][moved])
    return (
        is_close
        & (alignment.gain > 1 / _MAX_CONTRAST_RATIO)
        & (alignment.gain < _MAX_CONTRAST_RATIO)
    )


def _is_significant_match(pairs: SignaturePairs, alignment: PairAlignment) -> Array:
    """Return whether each pair is more similar than two unrelated flat surfaces.

    Any two flat surfaces differ by less than the noise. Their faint detail must therefore agree
    too, or else their shading and part of the detail. The thresholds are looser if their mean
    colours are nearly equal.
    """
    same_mean_colour = (
        np.abs(_compute_mean_colour(pairs.first) - _compute_mean_colour(pairs.second)).max(axis=1)
        < 1.2
    )
    shading_agrees = alignment.correlation > np.where(same_mean_colour, 0.8, 0.9)
    max_ratio = np.where(same_mean_colour, 1.1, 0.75)
    max_ratio[shading_agrees] = np.where(same_mean_colour, 2.5, 1.3)[shading_agrees]
    return alignment.residual < max_ratio * alignment.detail


def _is_simple_pattern(thumbnails: Array) -> Array:
    """Detect binary shapes and regular stripes, any two of which match after shift and scaling."""
    dark, light = (thumbnails < 24).mean(axis=(1, 2)), (thumbnails > 231).mean(axis=(1, 2))
    is_binary = (np.minimum(dark, light) > 0.02) & (dark + light > 0.7)
    centred = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)
    energies = np.linalg.svd(centred, compute_uv=False) ** 2
    is_rank_two = energies[:, 2:].sum(axis=1) < 0.02 * energies.sum(axis=1)
    # Smooth shading and horizons also have a low rank, but little gradient energy.
    gradient_energy = sum((np.diff(centred, axis=axis) ** 2).mean(axis=(1, 2)) for axis in (1, 2))
    return is_binary | (is_rank_two & (gradient_energy > 0.2 * centred.var(axis=(1, 2))))


def _has_matching_chroma(first: Array, second: Array, transforms: Array) -> Array:
    half = (CHROMA_SIZE - 1) / 2
    cells = np.indices((CHROMA_SIZE, CHROMA_SIZE)).reshape(2, -1) - half
    rows, columns = (np.sign(transforms[..., :2]) @ cells + half).astype(int).transpose(1, 0, 2)
    first_chroma = first.reshape(len(transforms), CHROMA_SIZE**2, 2).astype(np.float32)
    second_chroma = second[np.arange(len(transforms))[:, None], rows, columns].astype(np.float32)
    difference, *magnitudes = (
        np.sqrt((chroma**2).mean(axis=(1, 2)))
        for chroma in (first_chroma - second_chroma, first_chroma, second_chroma)
    )
    return difference < 2 + 0.4 * np.maximum(*magnitudes)


def _compute_max_level(signatures: Array) -> Array:
    return signatures["darkest"] + 255 * signatures["step"]


def _compute_mean_colour(signatures: Array) -> Array:
    """Return the mean luminance and chroma, with shape (image, 3)."""
    grey = signatures["darkest"] + signatures["step"] * signatures["grey"].mean(axis=(1, 2))
    return np.column_stack([grey, signatures["chroma"].mean(axis=(1, 2))])
