"""Fitting the pixel and window networks, and weighing them on held-out samples."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import log_softmax

from dsc._native.float16 import convert_to_float32
from dsc.batches import split_into_batches
from dsc.classifiers.network import Network, NetworkSettings, fit_network
from dsc.features.dense.windows import WindowPooling
from dsc.parallel import Executor
from dsc.pipeline.evaluation.intervals import compute_accuracy_interval
from dsc.pipeline.regions.samples import Folds, Samples, compute_class_fractions
from dsc.types import Array

PIXEL_SETTINGS = NetworkSettings(unit_count=48, step_count=800, noise=0.1)
TEXTURE_SETTINGS = NetworkSettings(unit_count=128, step_count=600, noise=0.8)
DETECTION_SETTINGS = NetworkSettings(unit_count=128, step_count=1800, noise=0.7)
_DEFAULT_BLOCK_WEIGHT = 0.5
_PRIOR_PRECISION = 1.0  # of the block weights, relative to one held-out unit
_HARD_NEGATIVE_FRACTION = 0.6  # of the normal samples in a batch


class TrainingSet(NamedTuple):
    """The samples of one network. The last `hard_count` are hard negatives."""

    features: Array  # (sample, feature) float16
    labels: Array
    pooling: WindowPooling | None  # None for pixel features
    class_count: int
    normal_class: int | None
    hard_count: int = 0

    def fit_network(self, settings: NetworkSettings, seed: int, mask: Array) -> Network:
        """Fit on the samples in `mask`, in the proportions of `compute_class_fractions`."""
        is_hard = np.arange(len(mask)) >= len(mask) - self.hard_count
        strata = np.where(is_hard, self.class_count, self.labels)
        fractions = np.append(compute_class_fractions(self.class_count, self.normal_class), 0)
        if (is_hard & mask).any():
            fractions[-1] = _HARD_NEGATIVE_FRACTION * fractions[self.normal_class]
            fractions[self.normal_class] -= fractions[-1]
        weights = mask * fractions[strata] / np.bincount(strata, mask).clip(1)[strata]
        width = self.features.shape[1]
        poses = (
            self.pooling.list_pose_permutations(width) if self.pooling else np.arange(width)[None]
        )
        return fit_network(
            settings, self.features, self.labels, weights, poses, self.class_count, seed
        )

    def fit_networks(
        self, executor: Executor, settings: NetworkSettings, seed: int, masks: Sequence[Array]
    ) -> list[Network]:
        return list(executor(partial(self.fit_network, settings, seed), masks))

    def score_held_out(self, networks: Sequence[Network], folds: Folds) -> Array:
        """Return each sample's (sample, class) logits from the network of its fold."""
        scores = np.zeros((len(folds.indices), self.class_count), np.float32)
        for fold, network in enumerate(networks):
            indices = np.flatnonzero(folds.indices == fold)
            for batch in split_into_batches(indices, 1024):
                scores[batch] = network.compute_scores(convert_to_float32(self.features[batch]).T).T
        return scores


def find_testable_samples(samples: Samples, folds: Folds, training_masks: Array) -> Array:
    """Return the mask of the samples whose fold trains on their class and on another."""
    class_count = samples.labels.max() + 1
    has_class = np.array(
        [np.bincount(samples.labels, mask, class_count) > 0 for mask in training_masks]
    )
    is_testable = (has_class & (has_class.sum(axis=1, keepdims=True) > 1))[
        folds.indices, samples.labels
    ]
    return is_testable & (len(np.unique(samples.labels[is_testable])) > 1)


def fit_block_weights(block_scores: Array, samples: Samples, units: Array) -> tuple[Array, Array]:
    """Weigh held-out (block, sample, class) logits, so that their sum has the least log-loss.

    Return the non-negative (block,) weights, and each sample's loss.
    """
    weights, indices = samples.compute_balanced_weights(), np.arange(len(samples))
    precision = _PRIOR_PRECISION * float(np.sum(np.bincount(units, weights) ** 2))
    true_scores = block_scores[:, indices, samples.labels]

    def compute_log_probabilities(block_weights: Array) -> Array:
        return log_softmax(np.tensordot(block_weights.astype("f4"), block_scores, 1), axis=1)

    def evaluate_loss(block_weights: Array) -> tuple[float, Array]:
        log_probabilities = compute_log_probabilities(block_weights)
        expected_scores = np.einsum("bsc,sc->bs", block_scores, np.exp(log_probabilities))
        offsets = block_weights - _DEFAULT_BLOCK_WEIGHT
        loss = (
            precision / 2 * offsets @ offsets - weights @ log_probabilities[indices, samples.labels]
        )
        return loss, (expected_scores - true_scores) @ weights + precision * offsets

    start = np.full(len(block_scores), _DEFAULT_BLOCK_WEIGHT)
    result = minimize(evaluate_loss, start, jac=True, bounds=[(0, 2)] * len(start), tol=1e-4)
    return result.x, -compute_log_probabilities(result.x)[indices, samples.labels]


def select_smallest_adequate(losses: Array, weights: Array, units: Array) -> int:
    """Return the first row of (candidate, sample) `losses` within a standard error of the best.

    The error is that of the paired difference, with `units` as the independent observations.
    """
    differences = losses - losses[np.argmin(losses @ weights)]
    means = differences @ weights
    errors = [
        np.linalg.norm(np.bincount(units, weights * (difference - mean)))
        for difference, mean in zip(differences, means, strict=True)
    ]
    return int(np.argmax(means <= errors))


def fit_normal_offset(scores: Array, samples: Samples, normal_class: int) -> float:
    """Return the offset of the normal class's logit with which it gets its labelled area."""
    margins = np.delete(scores, normal_class, axis=1).max(axis=1) - scores[:, normal_class]
    fraction = np.average(samples.labels == normal_class, weights=samples.areas)
    return float(np.quantile(margins, fraction, weights=samples.areas, method="inverted_cdf"))


def summarize_accuracy(
    predicted: Array, samples: Samples, units: Array, held_out_fraction: float
) -> dict[str, Any]:
    """Return the accuracy by area and its mean over classes, each with a 95% interval."""
    summary: dict[str, Any] = {}
    for name, weights in (
        ("accuracy", samples.areas / samples.areas.sum()),
        ("balanced_accuracy", samples.compute_balanced_weights()),
    ):
        mean, *interval = compute_accuracy_interval(
            predicted == samples.labels, weights, units, held_out_fraction
        )
        summary |= {name: round(mean, 12), f"{name}_interval": interval}
    return summary
