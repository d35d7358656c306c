"""A classifier's accuracy on a pool, estimated from labels that were chosen for being hard."""

import numpy as np

from dsc.classifiers.calibration import compute_probabilities
from dsc.classifiers.metrics import compute_log_losses
from dsc.types import Array

_INVERSE_TEMPERATURES = np.geomspace(1, 40, 30)
# The calibrated estimate counts as this many randomly drawn images that agree with it.
_PRIOR_SAMPLE_COUNT = 60


def estimate_pool_accuracy(
    held_out_scores: Array, labels: Array, is_random: Array, pool_scores: Array
) -> float:
    """Return the mean calibrated confidence on the pool, corrected on the random labelled images.

    Selecting images by their scores biases their accuracy, but hardly the probability of a label
    given the scores. So the temperature is fitted to all labels by maximum likelihood. The mean
    error of the confidence on the random images then removes the bias that remains, as they grow
    in number.

    Parameters
    ----------
    held_out_scores : array of shape (labelled image, class)
        Leave-one-out scores.
    labels, is_random : arrays of shape (labelled image,)
        The class indices, and whether each image belongs to a uniform sample of the pool.
    pool_scores : array of shape (image, class)
        The scores of a uniform sample of the unlabelled images.
    """
    is_testable = np.bincount(labels)[labels] > 1  # held out, a singleton's class is unknown
    scores, testable_labels = held_out_scores[is_testable], labels[is_testable]
    inverse_temperature = min(
        _INVERSE_TEMPERATURES,
        key=lambda value: compute_log_losses(value * scores, testable_labels).sum(),
    )
    random_probabilities = compute_probabilities(held_out_scores[is_random], inverse_temperature)
    is_correct = random_probabilities.argmax(axis=1) == labels[is_random]
    residuals = is_correct - random_probabilities.max(axis=1)
    confidence = compute_probabilities(pool_scores, inverse_temperature).max(axis=1).mean()
    return float(
        np.clip(confidence + residuals.sum() / (len(residuals) + _PRIOR_SAMPLE_COUNT), 0, 1)
    )
