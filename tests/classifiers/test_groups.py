"""Leave-one-group-out tuning, and the test for leakage."""

import numpy as np
import pytest

from dsc.classifiers import iterative, leakage, linear, tuning
from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.classifiers.balanced_ridge import BalancedRidge
from dsc.classifiers.groups import split_confined_classes
from dsc.classifiers.solver.features import InMemoryFeatures
from dsc.classifiers.solver.grams import GramProvider
from dsc.classifiers.solver.runner import SolverRunner


def make_features(labels, groups, class_signal, group_signal, seed=0):
    """Return unit-length noise, plus a vector for each class and one for each (group, class)."""
    rng, pair_ids = np.random.default_rng(seed), groups * (labels.max() + 1) + labels
    features = rng.normal(size=(len(labels), 300))
    for ids, signal in ((labels, class_signal), (pair_ids, group_signal)):
        features += signal * rng.normal(size=(ids.max() + 1, 300))[ids]
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def create_provider(features):
    return GramProvider(SolverRunner(), InMemoryFeatures.from_array(features.astype(np.float32)))


def find_leakages(features, labels, *groupings):
    rows = np.arange(len(labels))
    return leakage.find_leakages(create_provider(features), rows, np.ones(1), labels, groupings, 0)


def test_gradient_with_groups_matches_finite_differences():
    labels, groups = np.arange(36) % 3, np.arange(8).repeat((1, 1, 2, 2, 3, 7, 7, 13))
    blocks = [make_features(labels, groups, 0.3, 0.4 * seed, seed) for seed in range(3)]
    block_grams = np.stack([block @ block.T for block in blocks])

    def evaluate_objective(step):
        log_offsets = np.array([0.3, -0.2, 0.1, 1.5]) + step
        return tuning._evaluate_objective(log_offsets, block_grams, labels, 1.0, groups)

    expected = [evaluate_objective(s)[0] - evaluate_objective(-s)[0] for s in 1e-3 * np.eye(4)]
    np.testing.assert_allclose(evaluate_objective(0)[1], np.array(expected) / 2e-3, atol=0.02)


def test_tuning_on_groups_prefers_the_block_that_transfers():
    labels, groups = np.arange(160) % 4, np.arange(160) // 32
    blocks = make_features(labels, groups, 0.2, 0, 0), make_features(labels, groups, 0, 1, 1)
    block_grams = np.stack([block @ block.T for block in blocks])
    assert tuning.tune_weights_and_ridge(block_grams, labels).weights[0] < 0.5
    assert tuning.tune_weights_and_ridge(block_grams, labels, groups=groups).weights[0] > 0.7


@pytest.mark.parametrize("exact_limit", [5000, 10], ids=["exact", "iterative"])
def test_training_holds_out_whole_groups(monkeypatch, exact_limit):
    monkeypatch.setattr(linear, "MAX_EXACT_RIDGE_SAMPLES", exact_limit)
    rows = np.arange(360)
    labels, groups = rows % 3, rows // 9
    provider = create_provider(make_features(labels, groups, 0, 2))

    def compute_accuracy(group_ids):
        trained = linear.train_head(AutoTunedRidge(), provider, rows, labels, 0, None, group_ids)
        held_out = trained.dual.held_out
        return np.mean(held_out.scores.argmax(axis=1) == labels[held_out.rows])

    assert compute_accuracy(None) > 0.8 and compute_accuracy(groups) < 0.5


def test_class_within_one_group_is_split_into_its_clusters():
    labels, groups = np.array([0, 0, 0, 1, 1, 1]), np.array([0, 1, 1, 1, 1, 1])
    clusters = np.array([0, 1, 2, 3, 3, 4])
    assert split_confined_classes(labels, groups, clusters).tolist() == [0, 1, 1, 2, 2, 3]


def test_iterative_solver_does_not_hold_out_one_dominant_group():
    rows = np.arange(400)
    mask = iterative.select_held_out_groups(rows % 2, rows, rows // 100, 0)
    assert mask.sum() == 80 and len(np.unique(rows[mask] // 100)) == 4


@pytest.mark.parametrize(("exact_limit", "tolerance"), [(5000, 1e-4), (10, 0.03)])
def test_fold_scores_equal_those_of_refits(monkeypatch, exact_limit, tolerance):
    monkeypatch.setattr(linear, "MAX_EXACT_RIDGE_SAMPLES", exact_limit)
    rows, head = np.arange(150), BalancedRidge(0.2)
    labels, folds = rows % 3, np.arange(-1, 3).repeat((20, 31, 44, 55))
    features = make_features(labels, folds + 1, 0.3, 0.3)
    scores = leakage.score_folds(head, create_provider(features), rows, np.ones(1), labels, folds)
    for fold in range(3):
        train, test = features[folds != fold], features[folds == fold]
        expected = head.fit(train @ train.T, labels[folds != fold]).compute_scores(test @ train.T)
        np.testing.assert_allclose(scores[folds[20:] == fold], expected, atol=tolerance)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([0, 0, 1, 1, 2, 2, 3, 3], True),
        ([0, 0, 1, 1, 0, 0, 1, 1], True),
        ([0, 0, 0, 0, 1, 1, 1, 1], False),  # the label
        ([0, 0, 0, 0, 1, 1, 2, 2], False),  # the subclasses of one class
        ([0, 1, 2, 3, 0, 1, 2, 3], False),  # an index within each class
    ],
)
def test_plausible_groups_repeat_within_classes_and_are_not_labels(groups, expected):
    assert leakage.is_plausible_grouping(np.arange(8) // 4, np.array(groups)) == expected


def test_smaller_training_set_is_not_leakage():
    rows = np.arange(600)
    labels, halves = rows % 30, rows // 300
    features = make_features(labels, halves, 0.17, 0)
    accuracies = [
        np.mean(dual.held_out.scores.argmax(axis=1) == labels)
        for groups in (None, halves)
        for dual in [tuning.fit_balanced_ridge(features @ features.T, labels, 0.02, 0, groups)]
    ]
    assert accuracies[0] > accuracies[1] + 0.1
    assert find_leakages(features, labels, halves, rows // 60) == []


def test_grouping_is_found_even_if_a_random_subset_separates_siblings(monkeypatch):
    monkeypatch.setattr(leakage, "_SAMPLE_SIZE_BOUNDS", (100, 100))
    groups = np.random.default_rng(0).permutation(6000) // 2
    labels, unrelated = groups % 2, np.arange(6000) % 7
    (found,) = find_leakages(make_features(labels, groups, 0, 3), labels, unrelated, groups)
    assert found.grouping_index == 1
    assert found.grouped_accuracy < 0.7 and found.shuffled_accuracy > 0.9
