"""Pixel features: band values, and filter responses of small neighbourhoods."""

import cv2
import numpy as np

from dsc._native.jit import kernel
from dsc.features.descriptors.bands import COMPOSITE_PLANE_COUNT, get_composite_image
from dsc.features.descriptors.patches import convert_to_grey
from dsc.types import Array

_FINE_SIGMA, _COARSE_SIGMA = 1.0, 2.0
_RESPONSES_PER_SCALE = 3
_RESPONSE_COUNT = 2 * _RESPONSES_PER_SCALE + 1
# Differences of logarithms do not depend on the exposure. The offset limits noise in shadows.
_LOG_LEVELS = (np.log1p(np.arange(256) / 16) / np.log1p(255 / 16)).astype(np.float32)


def compute_log_brightness(image: Array) -> Array:
    """Return the (height, width) logarithmic brightness of uint8 planes, from 0 to 1."""
    return cv2.LUT(convert_to_grey(get_composite_image(image)), _LOG_LEVELS)


def blur_plane(plane: Array, sigma: float) -> Array:
    """Apply a Gaussian filter that is truncated at 2.5 `sigma`."""
    size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(plane, (size, size), sigma)


def compute_pixel_features(image: Array) -> Array:
    """Describe each pixel by its bands, their local means, and derivatives of the brightness.

    Parameters
    ----------
    image : uint8 array of shape (height, width) or (height, width, plane)
        A grey or RGB image, or a composite followed by one plane for each band.

    Returns
    -------
    float32 array of shape (feature, height, width)
        Values from 0 to about 1: the bands, the blurred bands, `_write_derivatives` at two scales,
        and the amplitude of the finest detail.
    """
    planes = cv2.split(image)
    bands = planes[COMPOSITE_PLANE_COUNT:] or planes
    features = np.empty((2 * len(bands) + _RESPONSE_COUNT, *image.shape[:2]), np.float32)
    for index, band in enumerate(bands):
        np.multiply(band, np.float32(1 / 255), out=features[index])
        features[len(bands) + index] = blur_plane(features[index], _COARSE_SIGMA)
    brightness, responses = compute_log_brightness(image), features[-_RESPONSE_COUNT:]
    fine = blur_plane(brightness, _FINE_SIGMA)
    _write_derivatives(fine, 1, responses[:_RESPONSES_PER_SCALE])
    _write_derivatives(blur_plane(fine, _COARSE_SIGMA), 2, responses[_RESPONSES_PER_SCALE:-1])
    np.sqrt(blur_plane(cv2.absdiff(brightness, fine), _COARSE_SIGMA), out=responses[-1])
    return features


def count_bands(pixel_feature_count: int) -> int:
    """Return the number of bands for which there are `pixel_feature_count` features."""
    return (pixel_feature_count - _RESPONSE_COUNT) // 2


@kernel
def _write_derivatives(plane: Array, step: int, out: Array) -> None:
    """Write the roots of the gradient magnitude and of the dark and bright ridge strengths.

    Ridge strengths are the Hessian's positive and negative eigenvalues. Differences span `step`
    pixels, and `out` is zero within that distance of the border.
    """
    (height, width), f32 = plane.shape, np.float32
    for k in range(out.size):
        out.flat[k] = 0
    for y in range(step, height - step):
        above, row, below = plane[y - step], plane[y], plane[y + step]
        gradients, dark_ridges, bright_ridges = out[0, y], out[1, y], out[2, y]
        for index in range(width - 2 * step):
            left, x, right = np.uint64(index), np.uint64(index + step), np.uint64(index + 2 * step)
            dx, dy = row[right] - row[left], below[x] - above[x]
            centre = f32(2) * row[x]
            dxx, dyy = row[left] + row[right] - centre, above[x] + below[x] - centre
            dxy = f32(0.5) * (below[right] - below[left] - above[right] + above[left])
            trace, difference = dxx + dyy, dxx - dyy
            anisotropy = np.sqrt(difference * difference + dxy * dxy)
            gradients[x] = np.sqrt(np.sqrt(dx * dx + dy * dy))
            dark_ridges[x] = np.sqrt(max(anisotropy + trace, f32(0)))
            bright_ridges[x] = np.sqrt(max(anisotropy - trace, f32(0)))
