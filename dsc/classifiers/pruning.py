"""Removal of lightly weighted channels from a tuned kernel, so that prediction can omit them."""

from collections.abc import Sequence

import numpy as np

from dsc.classifiers.rotation_invariance import MIN_LOG_LOSS_GAIN, estimate_log_loss_gain
from dsc.features.blocks import FeatureBlock
from dsc.types import Array
lazy from dsc.classifiers.tuning import TuningResult, fit_balanced_ridge

# Fractions of the kernel weight. They limit the effect on images unlike the training images, which
# no held-out score measures.
MAX_COMPONENT_WEIGHT, MAX_PRUNED_WEIGHT = 1 / 8, 1 / 4
MIN_SAMPLE_COUNT = 50  # for a usable standard error


def prune_components(
    tuned: TuningResult,
    blocks: Sequence[FeatureBlock],
    block_grams: Array,
    labels: Array,
    groups: Array | None = None,
) -> TuningResult:
    """Set the weights of the lightest components to 0, if the held-out log-loss barely rises.

    The rise plus its standard error must be below `MIN_LOG_LOSS_GAIN`. If it is not, fewer
    components are tried.

    Parameters
    ----------
    tuned : TuningResult
    blocks : sequence of FeatureBlock
        Those with the same `component` are removed together, and those without one are kept.
    block_grams : array of shape (block, sample, sample)
    labels : array of shape (sample,)
    groups : array of shape (sample,), optional
        Samples that share a group id are held out together.
    """
    if np.count_nonzero(np.bincount(labels)[labels] > 1) < MIN_SAMPLE_COUNT:
        return tuned
    candidates = _list_light_components(blocks, tuned.weights)
    while candidates:
        weights = tuned.weights * [block.component not in candidates for block in blocks]
        weights /= weights.sum()
        gram = np.tensordot(weights.astype(block_grams.dtype), block_grams, 1)
        held_out = fit_balanced_ridge(gram, labels, tuned.ridge, 0.0, groups).held_out
        assert held_out
        gain, standard_error = estimate_log_loss_gain(tuned.scores, held_out.scores, labels)
        if gain + standard_error < MIN_LOG_LOSS_GAIN:
            return TuningResult(weights, tuned.ridge, held_out.scores)
        candidates = candidates[: 2 * len(candidates) // 3]
    return tuned


def _list_light_components(blocks: Sequence[FeatureBlock], weights: Array) -> list[int]:
    """Return the components that the weight limits allow to be removed, the lightest first."""
    indices = [index for index, block in enumerate(blocks) if block.component is not None]
    totals = np.bincount(np.array([blocks[i].component for i in indices], int), weights[indices])
    order = np.argsort(totals, stable=True)
    totals = totals[order]
    is_light = (totals < MAX_COMPONENT_WEIGHT) & (totals.cumsum() < MAX_PRUNED_WEIGHT)
    return order[is_light & (totals > 0)].tolist()
