"""Selection between features that are invariant to 90° rotations and ones that are not.

An upright feature block is one that changes when the image is rotated.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dsc.classifiers.calibration import compute_balanced_weights
from dsc.classifiers.class_imbalance import fit_correction
from dsc.classifiers.metrics import (
    INVERSE_TEMPERATURE_BOUNDS,
    compute_log_losses,
    passes_sign_test,
    shift_to_float32,
)
from dsc.features.blocks import FeatureBlock
from dsc.parallel import SERIAL_EXECUTOR, Executor
from dsc.types import Array
lazy from dsc.classifiers.tuning import TuningResult, tune_weights_and_ridge

RotationMode = Annotated[
    Literal["auto", "never", "always"],
    Field(
        description="whether an image and its quarter turns are treated alike: always, never, "
        "or unless the training images show that this costs accuracy"
    ),
]

# Of the mean log-loss. At 5 or more images per class, the upright blocks gain about 0.1 to 0.5 on
# objects, scenes and digits, and at most 0.01 on tiles, cells and textures.
MIN_LOG_LOSS_GAIN = 0.02
# Up to this median class size the comparison is unreliable. Ignoring a canonical orientation then
# costs 2 to 15 points of accuracy, and wrongly assuming one costs 1 or 2.
MAX_FEW_SHOT_CLASS_SIZE = 2
# If images have a canonical orientation, an upright block is more informative than an invariant
# one.
UPRIGHT_PRIOR_WEIGHT = 3.0
# With too few labels to tune the weights, a dozen other blocks would outweigh a network's two.
PRETRAINED_WEIGHT_FRACTION = 0.75


def tune_block_weights(
    turns: RotationMode,
    blocks: Sequence[FeatureBlock],
    block_grams: Array,
    labels: Array,
    executor: Executor = SERIAL_EXECUTOR,
    groups: Array | None = None,
) -> TuningResult:
    """Tune the kernel weights of all `blocks`, or only of those that are not upright.

    Parameters
    ----------
    turns : {"auto", "never", "always"}
    blocks : sequence of FeatureBlock
    block_grams : array of shape (block, sample, sample)
    labels : array of shape (sample,)
        Numbered from 0.
    executor : Executor
        Runs the two tunings of "auto". It must be in-process, as `block_grams` is large.
    groups : array of shape (sample,), optional
        Samples that share a group id are held out together.

    Returns
    -------
    TuningResult
        Excluded blocks have a weight of 0.
    """
    is_upright = _find_upright_blocks(blocks)
    tune_from_prior = partial(tune_weights_and_ridge, block_grams, labels, groups=groups)
    if turns == "never" or is_upright.all() or not is_upright.any():
        return tune_from_prior(_compute_prior(blocks))
    prior = np.zeros(len(blocks))
    prior[~is_upright] = _compute_prior(list(compress(blocks, ~is_upright)))
    if turns == "always":
        return tune_from_prior(prior)
    invariant, full = executor(tune_from_prior, (prior, _compute_prior(blocks)))
    is_few_shot = np.median(np.bincount(labels)) <= MAX_FEW_SHOT_CLASS_SIZE
    default, alternative = (full, invariant) if is_few_shot else (invariant, full)
    return (
        alternative
        if is_significantly_better(alternative.scores, default.scores, labels)
        else default
    )


def describe_rotation_handling(blocks: Sequence[FeatureBlock], weights: Array) -> str | None:
    """Describe the choice of `tune_block_weights`, or return None if `blocks` allowed no choice."""
    is_upright = _find_upright_blocks(blocks)
    if is_upright.all() or not is_upright.any():
        return None
    if weights[is_upright].any():
        return "told apart"
    pretrained = any(block.pretrained for block in blocks)
    return "ignored, except by the pretrained network" if pretrained else "ignored"


def is_significantly_better(scores: Array, baseline_scores: Array, labels: Array) -> bool:
    """Return whether the held-out (sample, class) `scores` significantly beat `baseline_scores`.

    All classes have equal weight. The log-loss is compared first, as it needs few samples. If both
    classifiers are nearly always correct it has little room to improve, and a sign test decides.
    """
    if np.bincount(labels).max() < 2:
        return False
    gain, standard_error = estimate_log_loss_gain(scores, baseline_scores, labels)
    return gain > max(MIN_LOG_LOSS_GAIN, standard_error) or passes_sign_test(
        *_correct_testable_scores(scores, baseline_scores, labels), z_threshold=2
    )


def estimate_log_loss_gain(
    scores: Array, baseline_scores: Array, labels: Array
) -> tuple[float, float]:
    """Return the class-balanced mean log-loss gain of held-out `scores`, and its standard error."""
    scores, baseline_scores, labels, weights = _correct_testable_scores(
        scores, baseline_scores, labels
    )
    gains = _compute_calibrated_losses(
        baseline_scores, labels, weights
    ) - _compute_calibrated_losses(scores, labels, weights)
    mean_gain = float(np.average(gains, weights=weights))
    return mean_gain, float(np.linalg.norm(weights * (gains - mean_gain)) / weights.sum())


def _correct_testable_scores(
    scores: Array, baseline_scores: Array, labels: Array
) -> tuple[Array, Array, Array, Array]:
    """Return both scores corrected for the class sizes, with their labels and balanced weights."""
    class_sizes = np.bincount(labels)
    is_testable = class_sizes[labels] > 1  # a singleton class cannot be predicted
    labels = labels[is_testable]
    scores, baseline_scores = (
        fit_correction(s[is_testable], labels, class_sizes)(s[is_testable])
        for s in (scores, baseline_scores)
    )
    return scores, baseline_scores, labels, compute_balanced_weights(labels)


def _compute_calibrated_losses(scores: Array, labels: Array, weights: Array) -> Array:
    """Return the per-sample losses at the grid's inverse temperature of minimum weighted loss."""
    shifted = shift_to_float32(scores)
    grid = np.geomspace(*INVERSE_TEMPERATURE_BOUNDS, 20, dtype=np.float32)
    losses = (compute_log_losses(shifted, labels, float(value)) for value in grid)
    return min(losses, key=lambda sample_losses: float(weights @ sample_losses))


def _find_upright_blocks(blocks: Sequence[FeatureBlock]) -> Array:
    """Return the (block,) mask of the blocks that `turns` can exclude."""
    return np.array([b.rotation_invariant is False and not b.pretrained for b in blocks])


def _compute_prior(blocks: Sequence[FeatureBlock]) -> Array:
    """Return the (block,) initial kernel weights, up to a common factor."""
    prior = np.where(_find_upright_blocks(blocks), UPRIGHT_PRIOR_WEIGHT, 1.0)
    prior *= [block.prior_weight for block in blocks]
    pretrained = np.array([block.pretrained for block in blocks])
    for mask, fraction in (
        (pretrained, PRETRAINED_WEIGHT_FRACTION),
        (~pretrained, 1 - PRETRAINED_WEIGHT_FRACTION),
    ):
        prior[mask] = fraction * prior[mask] / prior[mask].sum()
    return prior
