"""Coresets, LLC costs and residual maps, against slow oracles."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dsc.anomaly import channels
from dsc.anomaly.channels import AnomalyChannel
from dsc.anomaly.coding import compute_llc_costs, select_coreset
from dsc.anomaly.dictionary import learn_dictionaries
from dsc.errors import InputError
from dsc.features.descriptors.colour import ColourDescriptor
from dsc.features.descriptors.root_gradients import RootGradients
from dsc.features.descriptors.sift import Sift
from tests.helpers import generate_texture


def learn_dictionary(channel, images):
    samples = [channel.sample_patches(image, 200, np.random.default_rng(0)) for image in images]
    values = np.concatenate(samples)
    subset = np.arange(len(values)) >= len(samples[0])
    return learn_dictionaries(values, [subset], channel.pose_permutations, 20, 64)[0]


def test_coreset_is_the_greedy_farthest_point_sequence():
    points, expected = np.random.default_rng(0).normal(size=(203, 7)), [0]
    while len(expected) < 30:
        expected.append(cdist(points, points[expected]).min(axis=1).argmax())
    assert select_coreset(points, 30).tolist() == expected
    assert set(select_coreset(points[:3], 8)) == {0, 1, 2}


def test_llc_cost_is_the_objective_at_the_optimal_code():
    rng = np.random.default_rng(0)
    points, atoms = rng.normal(size=(2, 40, 32)).astype(np.float32)
    neighbours, expected = cdist(points, atoms).argsort(axis=1)[:, :5].copy(), []
    for point, basis in zip(points, atoms[neighbours], strict=True):
        scatter = (basis - point) @ (basis - point).T
        code = np.linalg.solve(scatter + 0.01 * np.trace(scatter) * np.eye(5), np.ones(5))
        code /= code.sum()
        expected.append(
            np.sum((point - code @ basis) ** 2) + 0.01 * np.trace(scatter) * code @ code
        )
    np.testing.assert_allclose(compute_llc_costs(points, atoms, neighbours, 0.01), expected, 1e-4)


def test_root_gradients_are_permuted_by_mirroring_and_transposing():
    descriptor, image = RootGradients(), generate_texture(2, np.random.default_rng(0), 32)
    values = descriptor(image).values
    for moved, permutation in (
        (image[:, ::-1], descriptor.mirror_permutation),
        (image.T, descriptor.transpose_permutation),
    ):
        np.testing.assert_allclose(
            descriptor(moved.copy()).values, values[:, permutation], atol=0.01
        )


@pytest.mark.parametrize("is_oriented", [True, False])
def test_rotation_matters_only_if_normal_images_have_one_orientation(is_oriented):
    rng, channel = np.random.default_rng(0), AnomalyChannel(RootGradients(4, 4))
    images = [generate_texture(0 if is_oriented else index % 2, rng) for index in range(8)]
    dictionary, image = learn_dictionary(channel, images), generate_texture(0, rng)
    upright, rotated = (
        channel.compute_map(each, dictionary, (16, 16)) for each in (image, np.rot90(image))
    )
    assert (dictionary.pose_axis is None) == is_oriented
    if is_oriented:
        assert rotated.min() > upright.max()
    else:
        np.testing.assert_allclose(rotated, np.rot90(upright), atol=0.01)


@pytest.mark.parametrize("descriptor", [RootGradients(8, 8), ColourDescriptor((4,), 8)])
def test_tiles_give_the_map_of_the_whole_image(descriptor, monkeypatch):
    rng, channel = np.random.default_rng(0), AnomalyChannel(descriptor)
    dictionary = learn_dictionary(channel, [generate_texture(2, rng) for _ in range(4)])
    image = generate_texture(2, rng, 264)[:200]
    expected = channel.compute_map(image, dictionary, (50, 66))
    monkeypatch.setattr(channels, "TILE_SIZE", 100)
    np.testing.assert_allclose(
        channel.compute_map(image, dictionary, (50, 66)), expected, atol=1e-3
    )


def test_descriptor_with_several_grids_is_rejected():
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="do not form one grid"):
        AnomalyChannel(Sift((4, 6))).sample_patches(generate_texture(0, rng), 10, rng)
