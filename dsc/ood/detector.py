"""An out-of-distribution (OOD) score, scaled and thresholded on held-out training images.

It combines three signals: the Mahalanobis distance of the image statistics from the predicted
class; the cosine similarity to the nearest landmarks, standardized per class; and the fraction of
the features that the landmarks reconstruct. After scaling, the score is the maximum of the first
signal and half the sum of all three.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dsc.classifiers.calibration import compute_balanced_weights
from dsc.ood.gaussians import ClassGaussians
from dsc.ood.image_statistics import is_empty_image
from dsc.ood.landmarks import CountSketch, Landmarks
from dsc.ood.shift import ShiftTest
from dsc.types import Array

MAX_FALSE_POSITIVE_RATE = 0.01  # on held-out images
MIN_HELD_OUT_IMAGES = 8  # needed to estimate a threshold
MAX_OOD_PROBABILITY = 0.58  # the highest class probability of an OOD image
OOD_FOLD_COUNT = 20
MAX_OOD_EXAMPLES = 10_000  # images that the class Gaussians are fitted to
_MIN_SIGNAL_SPREADS = np.array([0.25, 0.25, 0.02])  # for nearly uniform data sets
_SMOOTHING_AT_THRESHOLD = 0.1  # probability mass redistributed uniformly just below the threshold


class OodExamples(NamedTuple):
    """The image statistics, labels and cross-validation folds of training images."""

    image_statistics: Array  # (image, statistic), from `compute_image_statistics`
    labels: Array
    folds: Array  # images of one group share a fold


class HeldOutPredictions(NamedTuple):
    """A classifier's predictions for held-out training images."""

    probabilities: Array  # (image, class)
    is_correct: Array
    labels: Array  # the true labels, in any numbering


@dataclass(frozen=True, eq=False)
class OodScoreScaler:
    """Standardizes the three OOD signals by their median and spread on held-out images."""

    class_means: Array  # of the cosine similarity to the nearest landmarks
    class_stds: Array
    medians: Array  # (3,)
    spreads: Array

    @classmethod
    def fit(cls, signals: Array, predicted_labels: Array, class_count: int) -> OodScoreScaler:
        nearest_cosines, class_sizes = (
            signals[:, 1],
            np.bincount(predicted_labels, minlength=class_count),
        )
        # Shrink towards the global estimates, with a prior weight of 1 image for the mean and 10
        # for the variance.
        means = (
            np.bincount(predicted_labels, nearest_cosines, class_count) + nearest_cosines.mean()
        ) / (class_sizes + 1)
        squared_errors = (nearest_cosines - means[predicted_labels]) ** 2
        variances = (
            np.bincount(predicted_labels, squared_errors, class_count) + 10 * squared_errors.mean()
        ) / (class_sizes + 10)
        scaler = cls(means, np.sqrt(variances + 1e-4), np.zeros(3), np.ones(3))
        medians, upper_deciles = np.quantile(scaler(signals, predicted_labels), [0.5, 0.9], axis=0)
        return replace(
            scaler,
            medians=medians,
            spreads=np.maximum(upper_deciles - medians, _MIN_SIGNAL_SPREADS),
        )

    def __call__(self, signals: Array, predicted_labels: Array) -> Array:
        """Scale raw (image, 3) signals, negating the similarities so that higher means more OOD."""
        nearest_cosines = (signals[:, 1] - self.class_means[predicted_labels]) / self.class_stds[
            predicted_labels
        ]
        signals = np.column_stack([signals[:, 0], -nearest_cosines, -signals[:, 2]])
        return (signals - self.medians) / self.spreads


@dataclass(frozen=True, eq=False)
class OodDetector:
    """A fitted OOD detector. Its size is independent of the number of training images."""

    sketcher: CountSketch
    landmarks: Landmarks
    gaussians: ClassGaussians
    scale: OodScoreScaler
    median_score: float  # of held-out images
    threshold: float
    allows_empty_images: bool  # whether the training set has blank or white-noise images
    temperature_slope: float = 0.0  # increase of the log temperature per unit of feature novelty
    inverse_temperature: float = 1.0  # compensates, so that the mean confidence is unchanged
    shift_test: ShiftTest | None = None  # for batches; absent before format 3

    def __post_init__(self) -> None:
        class_count = len(self.gaussians.means)
        if self.shift_test and (count := len(self.shift_test.class_sizes)) != class_count:
            raise ValueError(f"the shift test has {count} classes, expected {class_count}")

    def compute_shift_residuals(self, features: Array, probabilities: Array) -> Array | None:
        """Return the (image, statistic) input of `shift_test`, or None if there is no such test.

        `probabilities` are the classifier's, before `detect_and_calibrate`.
        """
        if self.shift_test is None:
            return None
        return self.shift_test.compute_residuals(self.sketcher(features), probabilities)

    def detect_and_calibrate(
        self, features: Array, image_statistics: Array, probabilities: Array
    ) -> tuple[Array, Array]:
        """Return the calibrated probabilities, and a boolean mask of the OOD images.

        Probabilities move towards uniform as the OOD score increases. The ranking of the classes is
        preserved.

        Parameters
        ----------
        features : array of shape (image, feature)
        image_statistics : array of shape (image, statistic)
        probabilities : array of shape (image, class)
        """
        predicted_labels = probabilities.argmax(axis=1)
        similarities = self.landmarks.compute_similarities(self.sketcher(features))
        signals = np.column_stack(
            [self.gaussians.compute_log_distances(image_statistics, predicted_labels), similarities]
        )
        signals = self.scale(signals, predicted_labels)
        if not self.allows_empty_images:  # even if a small training set gave a high threshold
            signals[is_empty_image(image_statistics), 0] = 3 * self.threshold
        return self._apply_signals(signals, probabilities)

    def _apply_signals(self, signals: Array, probabilities: Array) -> tuple[Array, Array]:
        novelty = signals[:, 1:].mean(axis=1, keepdims=True).clip(-2, 4)
        probabilities = probabilities ** (
            self.inverse_temperature * np.exp(-self.temperature_slope * novelty)
        )
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        # 0 at the median score, and 1 at the threshold.
        relative_scores = (compute_ood_score(signals) - self.median_score) / (
            self.threshold - self.median_score
        )
        uniform = 1 / probabilities.shape[1]
        retained_fractions = np.where(  # the remainder is distributed uniformly over the classes
            relative_scores > 1,
            (MAX_OOD_PROBABILITY - uniform) / (1 - uniform) / np.maximum(relative_scores, 1),
            1 - _SMOOTHING_AT_THRESHOLD * np.exp(5 * np.minimum(relative_scores - 1, 0)),
        )
        return uniform + retained_fractions[:, None] * (
            probabilities - uniform
        ), relative_scores > 1

    @classmethod
    def fit(
        cls,
        sketcher: CountSketch,
        landmarks: Landmarks,
        examples: OodExamples,
        signals: Array,
        predictions: HeldOutPredictions,
    ) -> OodDetector:
        """Fit to the `signals` of `compute_held_out_signals` and the same images' `predictions`."""
        predicted_labels, class_count = (
            predictions.probabilities.argmax(axis=1),
            predictions.probabilities.shape[1],
        )
        scaler = OodScoreScaler.fit(signals, predicted_labels, class_count)
        signals = scaler(signals, predicted_labels)
        scores = compute_ood_score(signals)
        # New images may follow the training set's class proportions, or be balanced.
        weightings = np.ones(len(scores)), compute_balanced_weights(predictions.labels)
        threshold = max(_estimate_threshold(scores, weights) for weights in weightings)
        gaussians = ClassGaussians.fit(examples.image_statistics, examples.labels, class_count)
        allows_empty_images = bool(
            is_empty_image(examples.image_statistics).mean() > MAX_FALSE_POSITIVE_RATE / 2
        )
        median_score = float(np.median(scores))
        detector = cls(
            sketcher, landmarks, gaussians, scaler, median_score, threshold, allows_empty_images
        )
        return detector._fit_temperature(signals, predictions)

    def _fit_temperature(self, signals: Array, predictions: HeldOutPredictions) -> OodDetector:
        """Return a copy with the largest `temperature_slope` that barely raises the Brier score.

        `inverse_temperature` is found by bisection, to preserve the mean confidence.
        """
        probabilities, is_correct, labels = predictions
        original_confidences, weighted_mean = (
            probabilities.max(axis=1),
            partial(np.average, weights=compute_balanced_weights(labels)),
        )
        for temperature_slope in (0.25, 0.15, 0.08, 0.0):
            low, high = 0.8, 1.2
            for _ in range(8):
                candidate = replace(
                    self, temperature_slope=temperature_slope, inverse_temperature=(low + high) / 2
                )
                confidences = candidate._apply_signals(signals, probabilities)[0].max(axis=1)
                is_overconfident = weighted_mean(confidences) > weighted_mean(original_confidences)
                low, high = (
                    (low, candidate.inverse_temperature)
                    if is_overconfident
                    else (candidate.inverse_temperature, high)
                )
            if (
                weighted_mean((confidences - is_correct) ** 2)
                < weighted_mean((original_confidences - is_correct) ** 2) + 0.005
            ):
                break
        return candidate


def compute_ood_score(scaled_signals: Array) -> Array:
    """Combine (image, 3) scaled signals into one score per image. Higher means more OOD."""
    return np.maximum(scaled_signals[:, 0], scaled_signals.sum(axis=1) / 2)


def _estimate_threshold(scores: Array, weights: Array) -> float:
    quantiles = [0.5, 0.9, 1 - MAX_FALSE_POSITIVE_RATE]
    median_score, upper_decile, tail_score = np.quantile(
        scores, quantiles, weights=weights, method="inverted_cdf"
    )
    # A small sample underestimates the tail, so extrapolate it from lower quantiles too.
    return max(
        tail_score,
        upper_decile + max(upper_decile - median_score, 0.5) * (0.7 + 30 / weights.sum()),
    )


def compute_held_out_signals(
    landmarks: Landmarks,
    landmark_folds: Array,
    examples: OodExamples,
    queries: OodExamples,
    sketches: Array,
    class_count: int,
) -> Array:
    """Return the raw (image, 3) OOD signals of `queries`, relative to their labels.

    Each query is compared only with the `examples` and `landmarks` of other folds. `sketches` are
    the queries' feature sketches.
    """
    signals = np.empty((len(sketches), 3))
    for fold in np.unique(queries.folds):
        query_mask, training_mask = queries.folds == fold, examples.folds != fold
        gaussians = ClassGaussians.fit(
            examples.image_statistics[training_mask], examples.labels[training_mask], class_count
        )
        signals[query_mask, 0] = gaussians.compute_log_distances(
            queries.image_statistics[query_mask], queries.labels[query_mask]
        )
        signals[query_mask, 1:] = landmarks.compute_similarities(
            sketches[query_mask], landmark_folds == fold
        )
    return signals
