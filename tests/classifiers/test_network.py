"""The perceptron that classifies pixels and windows."""

import numpy as np
import pytest

from dsc.classifiers.network import NetworkSettings, fit_network

FEATURES = np.random.default_rng(0).uniform(-1, 1, (2000, 2)).astype(np.float16)
IDENTITY = np.arange(2)[None]
SETTINGS = NetworkSettings(unit_count=16, step_count=200, noise=0.05)


def predict_labels(network):
    return network.compute_scores(FEATURES.T.astype(np.float32)).argmax(axis=0)


def test_network_learns_xor_and_ignores_samples_without_weight():
    labels, weights = (FEATURES.prod(axis=1) > 0).astype(int), np.arange(2000) < 1000
    network, other = (
        fit_network(SETTINGS, FEATURES, np.where(weights, labels, label), weights, IDENTITY, 2, 0)
        for label in (0, 1)
    )
    assert np.mean(predict_labels(network)[1000:] == labels[1000:]) > 0.95
    np.testing.assert_array_equal(network.hidden_weights, other.hidden_weights)


def test_permutations_generalize_to_unseen_poses():
    labels, weights = (FEATURES.max(axis=1) > 0.4).astype(int), FEATURES[:, 0] > FEATURES[:, 1]
    network = fit_network(SETTINGS, FEATURES, labels, weights, np.array([[0, 1], [1, 0]]), 2, 0)
    assert np.mean((predict_labels(network) == labels)[~weights]) > 0.95


def test_plane_scores_equal_the_matrix_products():
    rng = np.random.default_rng(1)
    network = fit_network(
        SETTINGS._replace(step_count=20),
        FEATURES,
        np.arange(2000) % 3,
        np.ones(2000),
        IDENTITY,
        3,
        0,
    )
    planes, scores = rng.standard_normal((2, 9, 150), np.float32), np.empty((4, 3, 128), np.float32)
    network.score_planes(planes, 2, 7, scores)
    expected = [network.compute_scores(planes[:, row, 7:135]) for row in range(2, 6)]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    with pytest.raises(ValueError, match="do not fit"):
        network.score_planes(planes, 5, 30, scores)
