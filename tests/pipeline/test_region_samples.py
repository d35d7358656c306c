"""The samples, folds and held-out choices of training on regions."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dsc.datasets.region import Region, stack_runs
from dsc.pipeline.regions import fitting
from dsc.pipeline.regions.samples import LabelledScene, Samples, assign_folds, draw_samples


def create_square(top, left, side, is_box=False):
    return Region(stack_runs(np.arange(top, top + side), left, left + side), is_box)


def draw_squares(scene_count, groups=(-1,) * 8):
    """Draw from scenes with eight adjacent squares, four of each class."""
    regions = [create_square(0, 12 * index, 12) for index in range(8)]
    scenes = [LabelledScene(None, regions, [0] * 4 + [1] * 4, groups)] * scene_count
    return draw_samples(scenes, ["a", "b"], None, 0)


def test_sample_areas_add_up_to_each_class_and_a_box_gives_its_middle():
    regions = [create_square(0, 0, 400), create_square(500, 0, 5), create_square(600, 0, 40, True)]
    samples = draw_samples([LabelledScene(None, regions, [0, 0, 1], [-1] * 3)], ["a", "b"], None, 0)
    np.testing.assert_allclose(np.bincount(samples.regions, samples.areas), [160_000, 25, 400])
    box = samples.select(samples.labels == 1)
    assert (box.rows.min(), box.rows.max(), box.columns.min(), box.columns.max()) == (
        610,
        629,
        10,
        29,
    )


@pytest.mark.parametrize(
    ("scene_count", "groups", "unit_name", "unit_count"),
    [(1, [-1] * 8, "regions", 8), (3, [-1] * 8, "images", 3), (2, [0, 1, 2, 3] * 2, "groups", 4)],
)
def test_folds_hold_out_whole_units_and_no_overlapping_window(
    scene_count, groups, unit_name, unit_count
):
    samples = draw_squares(scene_count, groups)
    folds = assign_folds(samples, 5, 0)
    assert (folds.unit_name, len(set(zip(folds.units, folds.indices, strict=True)))) == (
        unit_name,
        unit_count,
    )
    points = samples.get_coordinates()
    for fold, mask in enumerate(folds.find_training_masks(samples, 8)):
        distances = cdist(points, points[folds.indices == fold], "chebyshev").min(axis=1)
        np.testing.assert_array_equal(mask, distances >= 8)


def test_block_weights_recover_the_scale_of_informative_logits():
    rng, count = np.random.default_rng(0), 4000
    logits, noise = rng.standard_normal((2, count, 3), np.float32)
    labels = (1.5 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    samples = Samples(
        *[np.zeros(count, int)] * 3, labels, np.ones(count), *[np.zeros(count, int)] * 2
    )
    weights, _ = fitting.fit_block_weights(np.array([noise, logits]), samples, np.arange(count))
    np.testing.assert_allclose(weights, [0, 1.5], atol=0.1)


@pytest.mark.parametrize(("unit_size", "expected"), [(1, 1), (500, 0)])
def test_larger_window_must_win_across_independent_units(unit_size, expected):
    gains = np.repeat([0.5, -0.3, 0.4, -0.4], 500)
    losses, units = np.array([np.ones(2000), 1 - gains]), np.arange(2000) // unit_size
    assert fitting.select_smallest_adequate(losses, np.full(2000, 1 / 2000), units) == expected
