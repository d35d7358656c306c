"""Herding against a brute-force oracle, and active learning on Gaussian clusters."""

import numpy as np
import pytest

from dsc.features.coding.pca import normalize_rows
from dsc.selection.embedding import fit_projection
from dsc.selection.herding import KERNEL_PRECISION, compute_coverage, select_by_herding
from dsc.selection.learner import RANDOM_INTERVAL, ActiveLearner


def generate_clusters(class_sizes, noise, seed=0, dimension=32):
    """Return shuffled unit-length float32 points, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(len(class_sizes)).repeat(class_sizes))
    points = np.eye(dimension)[labels] + noise * rng.normal(size=(len(labels), dimension))
    return normalize_rows((points - points.mean(axis=0)).astype(np.float32)), labels


def create_learner(points, labels, rows):
    rows = np.array(rows, int)
    class_ids = np.unique(labels[rows], return_inverse=True)[1]
    return ActiveLearner(points, np.setdiff1d(np.arange(len(points)), rows), rows, class_ids)


def label_screens(points, labels, screen_count):
    rows = []
    for _ in range(screen_count):
        rows += create_learner(points, labels, rows).select_rows(24)
    return rows


def test_lazy_herding_equals_exhaustive_search():
    points = generate_clusters([30, 20, 10], 0.3)[0].astype(float)
    weights, centres = np.random.default_rng(0).random(60), [0, 1]
    squared_distances = ((points[:, None] - points) ** 2).sum(axis=2)
    similarities = np.exp(-KERNEL_PRECISION * squared_distances / 2)
    selected = select_by_herding(points, weights, compute_coverage(points, points[centres]), 10)
    for _ in range(10):
        centres.append(
            max(range(60), key=lambda j: weights @ similarities[[*centres, j]].max(axis=0))
        )
    assert selected == centres[2:]


def test_sample_embeddings_are_closer_to_the_others_than_plain_projections():
    points, labels = generate_clusters([200, 200], 0.1, dimension=2000)
    projection, sample_embeddings = fit_projection(points[:200])
    first_components = np.abs(
        [sample_embeddings[:, 0], projection.embed_sketches(points[200:])[:, 0]]
    )
    naive = np.abs(projection.embed_sketches(points[:200])[:, 0])
    sample_mean, other_mean = first_components.mean(axis=1)
    assert abs(np.log(sample_mean / other_mean)) < abs(np.log(naive.mean() / other_mean)) / 2
    assert abs(np.corrcoef(sample_embeddings[:, 0], labels[:200])[0, 1]) > 0.9


@pytest.mark.parametrize("row_count", [1, 2, 30])
def test_identical_images_are_all_selected(row_count):
    _, embeddings = fit_projection(np.ones((row_count, 4), np.float32) / 2)
    assert sorted(create_learner(embeddings, np.zeros(row_count), []).select_rows(50)) == list(
        range(row_count)
    )


def test_large_selection_is_distinct_and_has_a_random_share():
    points, labels = generate_clusters([200, 200], 0.3)
    rows = create_learner(points, labels, range(10)).select_rows(240, excluded_rows=[10, 399])
    assert len(set(rows) - {*range(11), 399}) == 240
    assert rows[RANDOM_INTERVAL - 1 :: RANDOM_INTERVAL] == list(range(11, 31))


def test_rare_class_is_found_early_and_more_of_it_on_request():
    for seed in range(5):  # 72 random labels miss this class in 70% of the draws
        points, labels = generate_clusters([500, 500, 500, 490, 10], 0.12, seed)
        rows = label_screens(points, labels, 3)
        rare_rows = [row for row in rows if labels[row] == 4]
        assert rare_rows
    learner = create_learner(
        points, labels, [*(row for row in rows if labels[row] < 4), rare_rows[0]]
    )
    assert labels[learner.find_class_members(4, 3)].tolist() == [4] * 3
    assert labels[learner.find_similar(rare_rows[0], 3)].tolist() == [4] * 3


def test_accuracy_estimate_lacks_the_bias_of_the_selected_images():
    errors, held_out_errors = [], []
    for seed in range(5):
        points, labels = generate_clusters([300] * 5, 0.35, seed)
        learner = create_learner(points, labels, label_screens(points, labels, 8))
        rows = learner.undecided_rows
        accuracy = np.mean(learner.suggest_labels(rows) == labels[rows])
        curve = learner.estimate_learning_curve()
        assert [count for count, _ in curve] == list(range(24, 193, 24))
        errors.append(curve[-1][1] - accuracy)
        held_out_errors.append(
            np.mean(learner._model.held_out_scores.argmax(axis=1) == learner.labels) - accuracy
        )
    assert np.abs(errors).mean() < 0.05 and np.mean(held_out_errors) < -0.1
