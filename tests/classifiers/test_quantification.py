"""Count estimates and their intervals, on Gaussian scores whose classes overlap."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from dsc.classifiers import quantification
from dsc.classifiers.quantification import Quantifier


def draw_scores(rng, counts, separation=2.5):
    """Return the scores and labels of a sample with the given class `counts`."""
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = rng.normal(size=(len(labels), len(counts)))
    return separation * np.eye(len(counts))[labels] + noise, labels


def fit_quantifier(scores, labels, groups=None):
    # The exact inverse temperature is the separation, so 1.5 is miscalibrated.
    return Quantifier.fit(scores, labels, groups, np.full(scores.shape[1], 50), 1.5)


def estimate_counts(quantifier, scores):
    return quantifier.estimate_counts(lambda: [scores], len(scores))


@pytest.mark.parametrize("counts", [(490, 10), (0, 300), (250, 0, 45, 5)])
def test_intervals_cover_and_estimates_beat_label_counts(counts):
    rng, records = np.random.default_rng(0), []
    for _ in range(60):
        quantifier = fit_quantifier(*draw_scores(rng, [100] * len(counts)))
        scores, _ = draw_scores(rng, counts)
        estimate = estimate_counts(quantifier, scores)
        assert estimate.counts.sum() == pytest.approx(sum(counts)) and estimate.counts.min() >= 0
        label_counts = np.bincount(scores.argmax(axis=1), minlength=len(counts))
        is_covered = (estimate.lows <= counts) & (counts <= estimate.highs)
        errors = abs(estimate.counts - counts), abs(label_counts - counts)
        records.append((is_covered, *errors, estimate.highs - estimate.lows))
    coverage, error, label_error, width = np.mean(records, axis=(0, 2))
    assert coverage >= 0.92 and error < label_error / 2 and width < 0.12 * sum(counts)


def test_em_matches_direct_likelihood_maximization():
    scores, _ = draw_scores(np.random.default_rng(0), (300, 60))
    likelihoods = np.exp(2.5 * scores)
    expected = minimize_scalar(
        lambda prior: -np.log(likelihoods @ [1 - prior, prior]).sum(), bounds=(0, 1)
    ).x
    assert quantification._estimate_priors(likelihoods)[1] == pytest.approx(expected, abs=1e-4)


def test_large_sample_is_counted_in_full_whatever_its_chunks():
    rng = np.random.default_rng(0)
    quantifier = fit_quantifier(*draw_scores(rng, (500, 500), separation=8))
    scores, _ = draw_scores(rng, (20_000, 3), separation=8)  # the EM subsample may miss the 3
    estimate = estimate_counts(quantifier, scores)
    chunked = quantifier.estimate_counts(lambda: np.array_split(scores, 77), len(scores))
    np.testing.assert_allclose(chunked.counts, estimate.counts)
    assert estimate.counts[1] == pytest.approx(3, abs=0.5)


def test_interval_covers_a_random_effect_of_the_group():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(60):
        scores, labels = draw_scores(rng, (300, 300))
        groups, offsets = np.arange(600) % 15, rng.normal(0, 0.8, 16)
        scores[:, 1] += offsets[groups]
        new_scores = draw_scores(rng, (400, 400))[0] + [0, offsets[15]]
        estimates = [
            estimate_counts(fit_quantifier(scores, labels, given_groups), new_scores)
            for given_groups in (groups, None)
        ]
        is_covered.append([estimate.lows[1] <= 400 <= estimate.highs[1] for estimate in estimates])
    grouped_coverage, ungrouped_coverage = np.mean(is_covered, axis=0)
    assert grouped_coverage >= 0.9 and ungrouped_coverage < 0.7


def test_interval_is_unbounded_without_information():
    rng = np.random.default_rng(0)
    scores, labels = draw_scores(rng, (30, 30, 0))
    scores[:5, 2] = -np.inf
    estimate = estimate_counts(fit_quantifier(scores, labels), draw_scores(rng, (40, 40, 20))[0])
    assert (estimate.lows[2], estimate.highs[2]) == (0, 100) and estimate.highs[0] < 70
    constant = estimate_counts(fit_quantifier(np.zeros((60, 2)), labels), np.zeros((100, 2)))
    assert constant.lows.tolist() == [0, 0] and constant.highs.tolist() == [100, 100]


def test_held_out_sample_is_bounded_and_stratified(monkeypatch):
    monkeypatch.setattr(quantification, "_MAX_HELD_OUT_IMAGES", 50)
    scores, labels = draw_scores(np.random.default_rng(0), (500, 10))
    assert np.bincount(fit_quantifier(scores, labels).labels).tolist() == [40, 10]
    assert fit_quantifier(scores[:7], labels[:7]) is None
