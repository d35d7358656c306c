"""Pixel and window features, and the interpolation of scores, against direct computations."""

import cv2
import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator
from scipy.special import softmax

from dsc.features.coding.codes import Codes
from dsc.features.dense.grid import Block, WindowGrid
from dsc.features.dense.pixels import compute_log_brightness, compute_pixel_features
from dsc.features.dense.windows import (
    BORDER,
    CELL_SIZE,
    ChannelEncoder,
    WindowPooling,
    build_texture_channels,
    describe_cells,
    sum_codes,
    sum_layout,
    sum_responses,
)

IMAGE = cv2.GaussianBlur(
    np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8), (0, 0), 1
)
BLOCK = Block(-20, 36, 236, 292)


def encode_first_values(patches):
    return Codes.from_matrix(patches.values[:, :5] / 255)


def build_tables(image, pooling, stride):
    encoders = [
        ChannelEncoder(channel.descriptor, encode_first_values, 5)
        for channel in build_texture_channels()
    ]
    codes = sum_codes(image, BLOCK, encoders, pooling.find_code_step(stride))
    layouts = [sum_layout(image, BLOCK)] * pooling.has_layout
    return [codes, sum_responses(compute_pixel_features(image), BLOCK), *layouts]


def test_ridge_strengths_are_the_eigenvalues_of_the_hessian():
    plane = cv2.GaussianBlur(compute_log_brightness(IMAGE), (5, 5), 1)[99:102, 49:52].astype(float)
    cross = (plane[2, 2] - plane[2, 0] - plane[0, 2] + plane[0, 0]) / 4
    hessian = [[np.diff(plane[1], 2)[0], cross], [cross, np.diff(plane[:, 1], 2)[0]]]
    low, high = 2 * np.linalg.eigvalsh(hessian)
    gradient = np.hypot(plane[1, 2] - plane[1, 0], plane[2, 1] - plane[0, 1])
    features = compute_pixel_features(IMAGE)[:, 100, 50]
    np.testing.assert_allclose(features[:3], IMAGE[100, 50] / 255, rtol=1e-6)
    np.testing.assert_allclose(
        features[6:9] ** 2, [gradient, max(high, 0), max(-low, 0)], atol=1e-6
    )


@pytest.mark.parametrize(("size", "stride"), [(16, 4), (64, 16), (128, 32), (48, 12)])
def test_pooled_codes_are_box_means_of_the_whole_image_codes(size, stride):
    pooling, (row, column) = WindowPooling(size), (96, 192)
    features = pooling.pool_windows(
        build_tables(IMAGE, pooling, stride), np.array([row]), np.array([column])
    )
    cells = np.hstack(
        [describe_cells(c.descriptor, IMAGE).values[:, :5] for c in build_texture_channels()]
    )
    cells = cells.reshape(60, 60, 15) / 255
    y, x = (row - BLOCK.top - BORDER) // CELL_SIZE, (column - BLOCK.left - BORDER) // CELL_SIZE
    expected = [
        cells[y - r : y + r, x - r : x + r].mean(axis=(0, 1)) for r in (size // 8, size // 16)
    ]
    np.testing.assert_allclose(features[0, :30] ** 2, np.concatenate(expected), atol=1e-4)


@pytest.mark.parametrize("size", [16, 64])
def test_pose_permutations_give_the_features_of_a_rotated_window(size):
    pooling, centre = WindowPooling(size, has_layout=True), (np.array([108]), np.array([164]))
    upright, *posed = (
        pooling.pool_windows(build_tables(np.ascontiguousarray(image), pooling, 4), *centre)[0, 30:]
        for image in (IMAGE, np.rot90(IMAGE), IMAGE[:, ::-1])
    )
    permuted = upright[pooling.list_pose_permutations(len(upright))]
    for features in posed:
        errors = abs(permuted**2 - features**2).max(axis=1)
        assert errors[1:].min() < 2e-4 and errors[0] > 0.01


def test_window_beyond_the_tables_is_rejected():
    pooling = WindowPooling(64)
    with pytest.raises(ValueError, match="beyond the cells"):
        pooling.pool_windows(build_tables(IMAGE, pooling, 16), np.array([0]), np.array([192]))


@pytest.mark.parametrize(("stride", "offset"), [(4, 0), (12, 0), (7, 10)])
def test_classes_come_from_bilinear_window_logits_plus_pixel_logits(stride, offset):
    rng, grid = (
        np.random.default_rng(0),
        WindowGrid.from_block(Block(256, 512, 277, 545), stride, offset),
    )
    windows = 3 * rng.standard_normal((len(grid.rows), 4, len(grid.columns)), np.float32)
    pixels, bands = rng.standard_normal((21, 4, 33), np.float32), np.zeros((21, 33, 2), np.uint8)
    points = np.moveaxis(np.mgrid[256:277, 512:545], 0, 2) + 0.5
    interpolate = RegularGridInterpolator((grid.rows, grid.columns), windows.swapaxes(1, 2))
    probabilities = softmax(interpolate(points) + pixels.swapaxes(1, 2), axis=2)
    for row in 0, 16:
        grid.select_classes(grid.interpolate_columns(windows), pixels[row : row + 16], row, bands)
    np.testing.assert_array_equal(bands[..., 0], probabilities.argmax(axis=2) + 1)
    np.testing.assert_allclose(bands[..., 1], 100 * probabilities.max(axis=2), atol=0.6)
