"""The calibration of scores, and the metrics."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dsc.anomaly.fusion import POOLED_SIDE, calibrate_fusion, find_strongest_region, pool_maps
from dsc.anomaly.metrics import (
    compute_auroc,
    compute_histogram_auroc,
    compute_p_values,
    compute_threshold,
    count_pixel_scores,
)


def generate_pooled(rng, image_count, channel_count=2):
    shape = image_count, channel_count, POOLED_SIDE, POOLED_SIDE
    return rng.normal(0, 0.1, shape).astype(np.float32)


def calibrate(pooled, anomaly_count=0):
    indices = np.arange(len(pooled))
    return calibrate_fusion(pooled, indices < anomaly_count, indices, 0.05)


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.29, 0.999])
def test_threshold_flags_the_scores_whose_p_value_is_within_the_rate(rate):
    normal, scores = np.arange(99.0), np.arange(-1, 100, 0.5)
    expected = np.array([(np.sum(normal >= score) + 1) / 100 for score in scores])
    np.testing.assert_allclose(compute_p_values(scores, normal), expected)
    assert ((scores > compute_threshold(normal, rate)) == (expected <= rate)).all()


def test_aurocs_match_scikit_learn():
    rng = np.random.default_rng(0)
    mask = rng.random((30, 40)) < 0.2
    values = (rng.normal(size=mask.shape) + mask).round(1).astype(np.float32)
    expected = pytest.approx(roc_auc_score(mask.ravel(), values.ravel()))
    assert compute_auroc(values.ravel(), mask.ravel()) == expected
    assert compute_histogram_auroc(count_pixel_scores(values, mask)) == expected
    assert compute_auroc(values[0], np.zeros(40, bool)) is None


def test_new_normal_images_are_flagged_at_the_rate():
    rng = np.random.default_rng(0)
    fusion, scores, _ = calibrate(generate_pooled(rng, 600))
    is_flagged = fusion.compute_scores(generate_pooled(rng, 2000)) > compute_threshold(
        np.sort(scores), 0.1
    )
    assert 0.07 < is_flagged.mean() < 0.13


def test_position_matters_where_normal_images_vary_at_a_fixed_position():
    rng = np.random.default_rng(0)
    pooled, image = generate_pooled(rng, 60), generate_pooled(rng, 1)
    pooled[:, :, 0] += rng.uniform(0, 1.2, (60, 2, 1))
    fusion, scores, _ = calibrate(pooled)
    at_edge, at_centre = image.copy(), image.copy()
    at_edge[..., 0, 9] = at_centre[..., 16, 9] = 1.0
    assert fusion.compute_scores(at_edge) < scores.max() < fusion.compute_scores(at_centre)


def test_known_anomalies_raise_the_weight_of_the_channel_that_shows_them():
    pooled = generate_pooled(np.random.default_rng(0), 140, 4)
    pooled[:40, 2, 5, 5] = 0.42
    fusion, _, recall = calibrate(pooled, 40)
    equal_fusion, normal_scores, no_recall = calibrate(pooled[40:])
    threshold = compute_threshold(np.sort(normal_scores), 0.05)
    assert fusion.weights[2] > 0.5 and no_recall is None
    assert recall > np.mean(equal_fusion.compute_scores(pooled[:40]) > threshold)
    np.testing.assert_array_equal(fusion.baselines, equal_fusion.baselines)


def test_pooling_keeps_the_peak_and_the_region_surrounds_it():
    anomaly_map = np.zeros((50, 100), np.float32)
    anomaly_map[10:13, 70:75], anomaly_map[40, 5] = 2, 1.9
    assert pool_maps(anomaly_map[None])[0, 7, 23] == 2
    assert find_strongest_region(anomaly_map, (800, 400)) == (560, 80, 40, 24)
