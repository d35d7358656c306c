"""Quantification: estimating how many images of each class a sample holds, under label shift.

The estimator has two steps. Expectation maximization (Saerens, Latinne and Decaestecker, 2002) on
recalibrated scores gives approximate class proportions. The sample's mean posterior under those
priors is then corrected by the soft confusion matrix of held-out images. The second step is linear
in the class counts, so it needs one pass over the sample, and the delta method gives its variance.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from dsc.classifiers.calibration import compute_balanced_weights, compute_probabilities
from dsc.classifiers.dual import rank_in_class
from dsc.types import Array

MAX_QUANTIFIED_CLASSES = 1000
MIN_HELD_OUT_SCORES = 8
_MAX_HELD_OUT_IMAGES, _MAX_HELD_OUT_VALUES = 2**14, 2**22
_MAX_EM_IMAGES = 2000  # of a sample; the second step reads them all
_MAX_EM_ITERATIONS, _EM_TOLERANCE = 100, 2e-5
# The precisions of the Gaussian priors on the log of the temperature's factor, and on each bias.
_TEMPERATURE_PRECISION, _BIAS_PRECISION = 4.0, 10.0
_PRIOR_SMOOTHING = 0.1  # mass added uniformly to the priors, so that an absent class is measurable
# A class's confusions are shrunk towards those that the calibrated scores imply, with the weight
# of this many images.
_CONFUSION_PRIOR_IMAGES = 60
_PSEUDO_ERROR_COUNT = 0.5  # per class, since no held-out error does not imply no error
_Z_95 = 1.96


class CountEstimate(NamedTuple):
    """Each class's estimated count, with its 95% confidence interval."""

    counts: Array  # (class,): sums to the number of images
    lows: Array  # (class,) int
    highs: Array


@dataclass(frozen=True, eq=False)
class Quantifier:
    """A bounded sample of a classifier's held-out scores, from which counts are estimated."""

    scores: Array  # (image, class) float32, before the softmax
    labels: Array  # (image,)
    groups: Array | None  # (image,), if the training images have groups
    class_sizes: Array  # (class,): of the training set
    inverse_temperature: float  # the classifier's

    def __post_init__(self) -> None:
        shape = len(self.labels), len(self.class_sizes)
        if self.scores.shape != shape:
            raise ValueError(
                f"the held-out scores have shape {self.scores.shape}, expected {shape}"
            )
        if self.labels.dtype.kind != "i" or not np.isin(self.labels, range(shape[1])).all():
            raise ValueError(f"the held-out labels are not all integers from 0 to {shape[1] - 1}")
        if self.groups is not None and self.groups.shape != self.labels.shape:
            raise ValueError(f"the held-out groups have shape {self.groups.shape}")

    @classmethod
    def fit(
        cls,
        scores: Array,
        labels: Array,
        groups: Array | None,
        class_sizes: Array,
        inverse_temperature: float,
    ) -> Quantifier | None:
        """Retain a stratified sample of held-out images, which must be in random order.

        Return None if there are too few images or too many classes. The parameters are the fields.
        """
        class_count = len(class_sizes)
        if len(labels) < MIN_HELD_OUT_SCORES or class_count > MAX_QUANTIFIED_CLASSES:
            return None
        max_count = min(_MAX_HELD_OUT_IMAGES, _MAX_HELD_OUT_VALUES // class_count)
        rows = np.argsort(rank_in_class(labels), kind="stable")[:max_count]
        # A class that a fold's training set lacks scores -inf.
        scores = np.maximum(scores[rows], scores[np.isfinite(scores)].min()).astype(np.float32)
        groups = None if groups is None else np.unique(groups[rows], return_inverse=True)[1]
        return cls(scores, labels[rows].astype(int), groups, class_sizes, inverse_temperature)

    def compute_posteriors(self, scores: Array, priors: Array | float = 1.0) -> Array:
        """Return the (image, class) probabilities under unnormalized `priors`.

        `priors` has shape (class,) or (image, class). The default is uniform.
        """
        scale, biases = self._calibration
        return _apply_priors(compute_probabilities(scale * scores + biases, 1), priors)

    def estimate_counts(
        self, iter_scores: Callable[[], Iterable[Array]], image_count: int, group_count: int = 1
    ) -> CountEstimate:
        """Estimate the class counts of a sample, in two passes and constant memory.

        Parameters
        ----------
        iter_scores : returns the sample's scores in chunks of shape (image, class).
        image_count : the number of images in the sample.
        group_count : the number of groups that they come from.
        """
        subsample = _take_evenly(iter_scores(), image_count // _MAX_EM_IMAGES + 1)
        priors = _estimate_priors(self.compute_posteriors(subsample))
        priors = priors + _PRIOR_SMOOTHING / len(priors)
        totals = sum(self.compute_posteriors(chunk, priors).sum(axis=0) for chunk in iter_scores())
        likelihoods, weights = self._reference
        posteriors = _apply_priors(likelihoods, priors)
        # (posterior, true class). The ridge keeps it invertible for an uninformative classifier.
        confusions = posteriors.T @ weights + 1e-9 * np.eye(len(priors))
        counts = _solve_nonnegative(confusions, np.asarray(totals))
        # Each held-out image's contribution to the estimate. Its mean in class c is unit vector c.
        contributions = np.linalg.solve(confusions, posteriors.T).T
        variances = self._compute_variances(contributions, counts)
        if self.groups is not None:
            variances += self._compute_group_variances(contributions, counts, group_count)
        # The mean is lower for a class that the scores cannot tell from another.
        is_identifiable = (self._held_out_sizes > 0) & ((weights * contributions).sum(axis=0) > 0.9)
        margins = np.where(is_identifiable, _Z_95 * np.sqrt(variances), image_count)
        lows, highs = np.floor(counts - margins), np.ceil(counts + margins)
        return CountEstimate(
            counts, lows.clip(0, None).astype(int), highs.clip(None, image_count).astype(int)
        )

    def _compute_variances(self, contributions: Array, counts: Array) -> Array:
        """Return each count's variance, from the noise in the sample and in the held-out images."""
        sizes = self._held_out_sizes.clip(1)
        multipliers = counts + counts**2 / sizes  # of each true class's covariance
        variances = (self._reference[1] @ multipliers) @ contributions**2 - multipliers
        errors = _PSEUDO_ERROR_COUNT * multipliers / sizes
        return variances.clip(0) + errors + (errors.sum() - errors) / (len(counts) - 1)

    def _compute_group_variances(
        self, contributions: Array, counts: Array, group_count: int
    ) -> Array:
        """Return each count's variance from a random effect of the group on the scores.

        The effect's variance is the covariance between images of one class and group. The effects
        on different classes are assumed to be perfectly correlated, which is an upper bound.
        """
        assert self.groups is not None
        stds = np.zeros(len(counts))
        for label in np.flatnonzero(self._held_out_sizes):
            rows = np.flatnonzero(self.labels == label)
            residuals = contributions[rows] - contributions[rows].mean(axis=0)
            _, groups, sizes = np.unique(self.groups[rows], return_inverse=True, return_counts=True)
            sums = np.zeros((len(sizes), len(counts)))
            np.add.at(sums, groups, residuals)
            products = (sums**2).sum(axis=0) - (residuals**2).sum(axis=0)
            variances = products.clip(0) / max(sizes @ (sizes - 1), 1)
            stds += counts[label] * np.sqrt(variances * (1 / group_count + 1 / len(sizes)))
        return stds**2

    @cached_property
    def _held_out_sizes(self) -> Array:
        return np.bincount(self.labels, minlength=len(self.class_sizes))

    @cached_property
    def _calibration(self) -> tuple[float, Array]:
        """The scale and the (class,) biases that maximize the class-balanced held-out posterior."""
        logits = self.inverse_temperature * self.scores.astype(float)
        weights, rows = compute_balanced_weights(self.labels), np.arange(len(logits))
        precisions = np.r_[_TEMPERATURE_PRECISION, np.full(logits.shape[1], _BIAS_PRECISION)]

        def compute_loss_and_gradient(parameters: Array) -> tuple[float, Array]:
            scaled_logits = np.exp(parameters[0]) * logits
            errors = compute_probabilities(scaled_logits + parameters[1:], 1)
            loss = -weights @ np.log(errors[rows, self.labels] + 1e-300)
            errors[rows, self.labels] -= 1
            gradient = np.r_[weights @ (errors * scaled_logits).sum(axis=1), weights @ errors]
            return loss + precisions @ parameters**2 / 2, gradient + precisions * parameters

        start = np.zeros(len(precisions))
        parameters = minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B").x
        return self.inverse_temperature * np.exp(parameters[0]), parameters[1:]

    @cached_property
    def _reference(self) -> tuple[Array, Array]:
        """The held-out likelihoods, and each class's distribution over those images.

        Both have shape (image, class). A class without held-out images gets an unambiguous one.
        """
        identity = np.eye(len(self.class_sizes))
        missing_labels = np.flatnonzero(self._held_out_sizes == 0)
        labels = np.r_[self.labels, missing_labels]
        likelihoods = np.r_[self.compute_posteriors(self.scores), identity[missing_labels]]
        implied_weights = compute_balanced_weights(labels)[:, None] * likelihoods + 1e-300
        implied_weights *= _CONFUSION_PRIOR_IMAGES / implied_weights.sum(axis=0)
        weights = identity[labels] + implied_weights
        return likelihoods, weights / weights.sum(axis=0)


def _apply_priors(likelihoods: Array, priors: Array | float) -> Array:
    products = likelihoods * priors
    return products / products.sum(axis=1, keepdims=True)


def _take_evenly(chunks: Iterable[Array], step: int) -> Array:
    """Return every `step`-th row of the concatenated `chunks`."""
    selected_rows, row_count = [], 0
    for chunk in chunks:
        selected_rows.append(chunk[-row_count % step :: step].copy())
        row_count += len(chunk)
    return np.concatenate(selected_rows)


def _estimate_priors(likelihoods: Array) -> Array:
    """Return the maximum likelihood class proportions of (image, class) `likelihoods`, by EM."""
    priors = np.full(likelihoods.shape[1], 1 / likelihoods.shape[1])
    for _ in range(_MAX_EM_ITERATIONS):
        previous = priors
        priors = priors * (1 / (likelihoods @ priors) @ likelihoods) / len(likelihoods)
        if np.abs(priors - previous).max() < _EM_TOLERANCE:
            break
    return priors


def _solve_nonnegative(confusions: Array, totals: Array) -> Array:
    """Solve `confusions @ counts = totals`, dropping the classes whose counts are negative."""
    counts, is_present = np.zeros(len(totals)), np.ones(len(totals), bool)
    while True:
        solution = np.linalg.solve(confusions[np.ix_(is_present, is_present)], totals[is_present])
        if solution.min() >= 0:
            counts[is_present] = solution
            return counts * totals.sum() / solution.sum()
        is_present[is_present] = (solution > 0) | (solution == solution.max())
