import cv2
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from dsc.features.descriptors.colour import ColourDescriptor
from dsc.features.descriptors.contours import (
    REFERENCE_EDGE_MAGNITUDE,
    RGB_TO_OPPONENT,
    ContourDescriptor,
)
from dsc.features.descriptors.sift import Sift

DESCRIPTORS = [
    ContourDescriptor((4, 6), (4, 2)),
    ColourDescriptor((4, 8), 4),
    Sift((2, 4), 4, blur_fraction=0, root=True),
]


def make_noise_image(height=64, width=80):
    noise = np.random.default_rng(0).standard_normal((height, width, 3))
    return np.clip(128 + 300 * gaussian_filter(noise, (1.5, 1.5, 0)), 0, 255).astype(np.uint8)


@pytest.mark.parametrize("is_grey", [False, True])
def test_contour_planes_follow_the_structure_tensor(is_grey):
    image, contours = make_noise_image(20, 24), ContourDescriptor()
    image = image[..., 0].copy() if is_grey else image
    channels = (
        image[..., None].astype(float) if is_grey else image @ RGB_TO_OPPONENT.T.astype(float)
    )
    smoothed = gaussian_filter(
        channels, (contours.blur_sigma, contours.blur_sigma, 0), mode="mirror"
    )
    padded = np.pad(smoothed, ((1, 1), (1, 1), (0, 0)), mode="edge")
    gradients = np.stack(np.gradient(padded, axis=(1, 0)), axis=-1)[1:-1, 1:-1]
    values, vectors = np.linalg.eigh(np.einsum("yxci,yxcj->yxij", gradients, gradients))
    magnitude = np.sqrt(values[..., 1] - values[..., 0])
    bin_position = np.arctan2(vectors[..., 1, 1], vectors[..., 0, 1]) * 8 / np.pi
    bin_weights = np.maximum(1 - np.abs((bin_position[..., None] - np.arange(8) + 4) % 8 - 4), 0)
    expected = (
        bin_weights
        * REFERENCE_EDGE_MAGNITUDE
        * (magnitude[..., None] / REFERENCE_EDGE_MAGNITUDE) ** contours.power
    )
    np.testing.assert_allclose(
        contours.compute_planes(image), expected, atol=0.005 * expected.max()
    )


def test_contours_are_invariant_to_intensity_inversion():
    first, second = (
        ContourDescriptor()(image).values.astype(int)
        for image in (make_noise_image(), 255 - make_noise_image())
    )
    assert first.any() and np.abs(first - second).max() <= 1


def test_contours_detect_isoluminant_edges():
    image = np.full((40, 40, 3), (196, 0, 0), np.uint8)
    image[:, 20:] = (0, 100, 0)
    assert ContourDescriptor()(image).values.max() > 100
    assert not ContourDescriptor()(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)).values.any()


@pytest.mark.parametrize(
    ("colour_space", "conversion"), [("lab", cv2.COLOR_RGB2Lab), ("ycrcb", cv2.COLOR_RGB2YCrCb)]
)
def test_colour_matches_weighted_cell_mean_and_std(colour_space, conversion):
    image, cell_size = make_noise_image(30, 42), 6
    patches = ColourDescriptor((cell_size,), 6, colour_space=colour_space)(image)
    pixels = cv2.cvtColor(image, conversion).reshape(-1, 3).astype(float)
    assert len(patches.values) == 2 * 4
    for values, (y, x) in zip(patches.values, patches.positions * (30, 42), strict=True):
        for (i, j), actual in zip(np.ndindex(4, 4), values.reshape(16, 6), strict=True):
            y_weights = np.maximum(
                1 - np.abs(np.arange(30) + 0.5 - y - (i - 1.5) * cell_size) / cell_size, 0
            )
            x_weights = np.maximum(
                1 - np.abs(np.arange(42) + 0.5 - x - (j - 1.5) * cell_size) / cell_size, 0
            )
            weights = np.outer(y_weights, x_weights).ravel()
            mean = np.average(pixels, 0, weights)
            std = np.sqrt(np.average((pixels - mean) ** 2, 0, weights))
            np.testing.assert_allclose(actual, [*mean, *(2 * std)], atol=0.51)


@pytest.mark.parametrize("descriptor", DESCRIPTORS)
def test_mirror_permutation_matches_mirrored_image(descriptor):
    original, mirrored = (
        descriptor(make_noise_image()),
        descriptor(make_noise_image()[:, ::-1].copy()),
    )
    mirrored_positions = mirrored.positions * (1, -1) + (0, 1)
    for values, position in zip(original.values[::7], original.positions[::7], strict=True):
        matching_values = mirrored.values[
            np.abs(mirrored_positions - position).max(axis=1) < 1e-5
        ].astype(int)
        assert (
            np.abs(matching_values - values[descriptor.mirror_permutation]).max(axis=1).min() <= 2
        )


@pytest.mark.parametrize("descriptor_class", [ContourDescriptor, ColourDescriptor, Sift])
def test_only_small_images_are_upscaled(descriptor_class):
    assert len(descriptor_class(min_image_size=80)(make_noise_image(32, 40)).values) == len(
        descriptor_class()(make_noise_image(64, 80)).values
    )
    np.testing.assert_array_equal(
        descriptor_class(min_image_size=64)(make_noise_image()).values,
        descriptor_class()(make_noise_image()).values,
    )


def test_colour_accepts_grey_images():
    grey = make_noise_image()[..., 0].copy()
    np.testing.assert_array_equal(
        ColourDescriptor()(grey).values, ColourDescriptor()(np.dstack([grey] * 3)).values
    )
