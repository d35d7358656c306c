import numpy as np
import pytest
from sklearn.svm import LinearSVC

from dsc.classifiers.adaptive import AutoTunedRidge, BalancedRidge
from dsc.classifiers.calibration import (
    compute_calibration_error,
    compute_probabilities,
    fit_inverse_temperature,
)
from dsc.classifiers.dual import extract_submatrix, sample_by_class
from dsc.classifiers.intersection import compute_intersection_kernel
from dsc.classifiers.joint_spaces import JointSpaces
from dsc.classifiers.svm import Svm
from dsc.classifiers.tuning import tune_weights_and_ridge
from dsc.classifiers.working_set import train_on_working_sets
from dsc.features.coding.pca import normalize_rows


def make_clusters(class_count, sample_count=150, noise=1.5, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(sample_count) % class_count
    rows = rng.standard_normal((class_count, 40))[labels] + noise * rng.standard_normal(
        (sample_count, 40)
    )
    return normalize_rows(rows + 1).astype(np.float32), labels


@pytest.mark.parametrize("class_count", [2, 19])
@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
def test_svm_matches_liblinear(loss, class_count):
    X, y = make_clusters(class_count)
    dual = Svm(5, loss == "squared_hinge").fit(X @ X.T, y)
    reference = LinearSVC(C=5, loss=loss, dual=True, tol=1e-6, max_iter=10**6).fit(X, y)
    scores = X @ X.T @ dual.coefficients + dual.bias
    np.testing.assert_allclose(
        scores[:, 1] if class_count == 2 else scores, reference.decision_function(X), atol=0.02
    )


@pytest.mark.parametrize("tile_size", [2048, 60])
def test_joint_spaces_match_two_stages_of_liblinear(tile_size, monkeypatch):
    monkeypatch.setattr("dsc.classifiers.solver.grams.TILE_ROW_COUNT", tile_size)
    monkeypatch.setattr("dsc.classifiers.joint_spaces._MAX_SHARED_GRAM_SAMPLES", tile_size)
    monkeypatch.setattr("dsc.classifiers.joint_spaces._CLASSES_PER_TASK", 3)
    X, y = make_clusters(4, 200)
    (X, X_test), y = np.split(X, [160]), y[:160]
    head = JointSpaces(spaces=5)
    first_stage_svms = [
        LinearSVC(C=head.C, loss="hinge", tol=1e-6, max_iter=10**6).fit(X[rows], y[rows])
        for rows in head.sample_subsets(y, 3)
    ]
    train_scores, test_scores = (
        np.hstack([svm.decision_function(x) for svm in first_stage_svms]) for x in (X, X_test)
    )
    mean = train_scores.mean(axis=0)
    scale = np.sqrt(((train_scores - mean) ** 2).sum(axis=1).mean() / 0.04)
    final_svm = LinearSVC(C=head.final_C, tol=1e-6).fit((train_scores - mean) / scale, y)
    dual = head.fit(X @ X.T, y, seed=3)
    scores = X_test @ X.T @ dual.coefficients + dual.bias
    np.testing.assert_allclose(
        scores, final_svm.decision_function((test_scores - mean) / scale), atol=0.02
    )


@pytest.mark.parametrize(("class_count", "noise"), [(3, 1.5), (30, 0.5), (30, 5)])
def test_working_set_svms_match_svms_on_all_rows(class_count, noise, monkeypatch):
    monkeypatch.setattr("dsc.classifiers.working_set.INITIAL_NEGATIVE_COUNT", 4)
    X, y = make_clusters(class_count, 600, noise)
    X, class_indices = X.astype(np.float16), np.arange(1, 3)
    initial_scores = np.random.default_rng(0).random((2, 600))
    weights, biases = train_on_working_sets(
        Svm(), np.split(X, [100, 450]), y, class_indices, initial_scores
    )
    X = X.astype(np.float32)
    expected = Svm().fit(X @ X.T, y).compute_scores(X @ X.T)[:, class_indices]
    np.testing.assert_allclose(X @ weights.T + biases, expected, atol=0.01)


def test_sample_by_class_includes_every_class():
    labels = np.repeat([0, 1, 2], [100, 10, 1])
    rows = sample_by_class(labels, 0.3, np.random.default_rng(0))
    assert np.bincount(labels[rows]).tolist() == [30, 3, 1]


def test_intersection_kernel_matches_definition():
    rng = np.random.default_rng(0)
    left, right = (np.maximum(rng.standard_normal((n, 50), np.float32), 0) for n in (7, 70))
    expected = np.minimum(left[:, None], right).sum(axis=2)
    np.testing.assert_allclose(compute_intersection_kernel(left, right), expected, rtol=1e-5)


def test_extract_submatrix_matches_fancy_indexing():
    gram, rows = np.random.default_rng(0).random((200, 200)), np.arange(199, 0, -2)
    assert np.array_equal(extract_submatrix(gram, rows, rows[:9]), gram[np.ix_(rows, rows[:9])])


def test_probabilities_are_calibrated_on_test_samples():
    X, y = make_clusters(5, 6300, noise=4)
    dual = Svm().fit(X[:300] @ X[:300].T, y[:300])
    scores = X @ X[:300].T @ dual.coefficients + dual.bias
    class_probabilities = compute_probabilities(
        scores[3000:], fit_inverse_temperature(scores[300:3000], y[300:3000])
    )
    is_correct = class_probabilities.argmax(axis=1) == y[3000:]
    assert 0.4 < is_correct.mean() < 0.9
    assert compute_calibration_error(class_probabilities.max(axis=1), is_correct) < 0.04
    assert compute_calibration_error(np.ones(len(is_correct)), is_correct) == pytest.approx(
        1 - is_correct.mean()
    )


def test_calibration_limits_confidence_on_small_samples():
    scores = np.array([[1.0, -1], [-1, 1], [1, -1]])
    assert (
        compute_probabilities(scores, fit_inverse_temperature(scores, np.array([0, 1, 0]))).max()
        < 0.9
    )


def tune_and_select_head(classifier, gram, labels):
    return classifier.select_head(
        tune_weights_and_ridge(gram, labels, np.full(1, 0.25)), gram, labels, 0
    )


def test_joint_spaces_replace_ridge_only_if_more_accurate():
    X, y = make_clusters(3, 300)
    assert isinstance(tune_and_select_head(AutoTunedRidge(), (X @ X.T)[None], y), BalancedRidge)
    # Least squares masks the middle classes if the class means are collinear.
    y = np.arange(600) % 5
    collinear_features = np.column_stack([y - 2.0, 0 * y]) + np.random.default_rng(0).normal(
        0, 0.05, (600, 2)
    )
    gram = (collinear_features @ collinear_features.T).astype(np.float32)[None]
    assert isinstance(tune_and_select_head(AutoTunedRidge(), gram, y), JointSpaces)
    assert isinstance(tune_and_select_head(AutoTunedRidge("never"), gram, y), BalancedRidge)
