"""Class-balanced kernel ridge classification, tuned on its closed-form leave-one-out scores."""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from dsc.classifiers.calibration import compute_balanced_weights
from dsc.classifiers.class_imbalance import compute_class_scales
from dsc.classifiers.dual import LEAVE_ONE_OUT, DualModel, HeldOutScores
from dsc.classifiers.metrics import (
    INVERSE_TEMPERATURE_BOUNDS,
    compute_log_loss_gradient,
    compute_log_losses,
    shift_to_float32,
)
from dsc.classifiers.ridge import KernelRidgeFit, extract_diagonal_blocks, fit_kernel_ridge
from dsc.features.coding.products import compute_inner_products
from dsc.types import Array

DEFAULT_RIDGE = 0.02  # for a kernel with a unit diagonal
MIN_RIDGE = 1e-3  # keeps float32 kernels of identical images positive definite
# The precision of the Gaussian prior on the log weights and the log ridge. An offset of 1 from
# either's initial value costs half of this in summed log-loss.
PRIOR_PRECISION = 3.0
SMOOTHING_RIDGE = 0.6  # added to the ridge in the smooth fit: see `fit_balanced_ridge`
# The mean, the upper bound and the precision of the prior on the sharpening.
DEFAULT_SHARPENING, MAX_SHARPENING, _SHARPENING_PRECISION = 0.25, 0.95, 10.0
_MAX_SHARPENED_GROUP_SHARE = 0.2  # of the samples
_MAX_FIT_COUNT = 5  # enough to bring the loss within 1% of its minimum
# Where the loss is flat, the optimizer may try a step that overflows. Bounds would lengthen its
# first step, so the offsets are clipped instead, and the prior's gradient leads back.
_MAX_LOG_OFFSET = 10.0


class TuningResult(NamedTuple):
    """The tuned kernel weights and ridge penalty."""

    weights: Array  # (block,), summing to 1
    ridge: float
    scores: Array  # (sample, class) leave-one-out scores


class IndicatorFit(NamedTuple):
    """A ridge regression on class indicators."""

    dual: Array
    scores: Array  # (sample, class), held out
    class_fractions: Array  # (sample, class): class frequencies among the other samples
    scales: Array  # (sample, class): the factors from held-out predictions to `scores`
    inverse_factor: Array  # R, where R'R maps the targets to the dual
    residuals: Array  # (sample, class): the indicators minus their held-out predictions
    diagonal_blocks: list[tuple[Array, Array]]  # see `extract_diagonal_blocks`


def fit_balanced_ridge(
    gram: Array, labels: Array, ridge: float, sharpening: float = 0.0, groups: Array | None = None
) -> DualModel:
    """Minimize `ridge (‖w‖² + b²) + Σ (w'x + b − target)²` for each class.

    The target is the class's indicator minus its frequency, and smaller classes' scores are scaled
    up. A sample's held-out scores are exactly those of a fit without it: its label affects neither
    the frequencies nor the scales.

    Parameters
    ----------
    gram : array of shape (sample, sample)
    labels : array of shape (sample,)
        Consecutive class indices from 0.
    ridge : float
    sharpening : float
        The fraction of a smoother fit to subtract. With far more features than samples, feature
        noise acts as an implicit ridge, and even `ridge=0` relies too much on the leading principal
        components. The smoother fit consists mostly of those.
    groups : array of shape (sample,), optional
        Samples that share a group id are held out together.
    """
    coefficients, scores = _fit_indicators(gram + 1, labels, ridge, groups)[:2]
    if sharpening:
        smooth_fit = _fit_indicators(gram + 1, labels, ridge + SMOOTHING_RIDGE, groups)
        coefficients -= sharpening * smooth_fit.dual
        scores -= sharpening * smooth_fit.scores
    class_sizes = np.bincount(labels)
    centred = coefficients - coefficients.sum(axis=1, keepdims=True) * (class_sizes / len(labels))
    dual = centred * compute_class_scales(class_sizes, len(labels))
    held_out = HeldOutScores(np.arange(len(labels)), scores, LEAVE_ONE_OUT)
    return DualModel(dual, dual.sum(axis=0), held_out)


def tune_weights_and_ridge(
    block_grams: Array, labels: Array, prior: Array | float = 1.0, groups: Array | None = None
) -> TuningResult:
    """Minimize the leave-one-out log-loss over the kernel weights and the ridge, by L-BFGS-B.

    `block_grams` has shape (block, sample, sample). The weights start in proportion to `prior`, and
    are shrunk towards it. Samples that share an id in `groups` are held out together.
    """
    trials: list[tuple[float, TuningResult]] = []

    def evaluate_trial(log_offsets: Array) -> tuple[float, Array]:
        loss, gradient, scores = _evaluate_objective(
            log_offsets, block_grams, labels, prior, groups
        )
        trials.append((loss, TuningResult(*_decode_hyperparameters(log_offsets, prior), scores)))
        return loss, gradient

    log_offsets = np.zeros(len(block_grams) + 1)
    if not _can_hold_out(labels):
        weights, ridge = _decode_hyperparameters(log_offsets, prior)
        return TuningResult(
            weights,
            ridge,
            _fit_indicators(_combine_kernels(weights, block_grams), labels, ridge).scores,
        )
    options = {"maxfun": _MAX_FIT_COUNT - 1, "maxls": _MAX_FIT_COUNT}
    minimize(evaluate_trial, log_offsets, method="L-BFGS-B", jac=True, options=options)
    return min(trials, key=lambda trial: trial[0])[1]


def tune_sharpening(
    block_grams: Array, labels: Array, tuned: TuningResult, groups: Array | None = None
) -> float:
    """Return the `sharpening` of `fit_balanced_ridge` for `tuned`, by leave-one-out log-loss.

    It is 0 for a few large `groups`: their loss favours sharpening, but their accuracy does not.
    """
    if groups is not None and np.bincount(groups).max() > _MAX_SHARPENED_GROUP_SHARE * len(groups):
        return 0.0
    smooth_fit = _fit_indicators(
        _combine_kernels(tuned.weights, block_grams), labels, tuned.ridge + SMOOTHING_RIDGE, groups
    )
    return optimize_sharpening(tuned.scores, smooth_fit.scores, labels)


def optimize_sharpening(plain_scores: Array, smooth_scores: Array, labels: Array) -> float:
    """Return the fraction of `smooth_scores` to subtract from `plain_scores`.

    Both are held-out scores of shape (sample, class).
    """
    if not _can_hold_out(labels):
        return DEFAULT_SHARPENING

    def compute_loss(sharpening: float) -> float:
        scores = plain_scores - sharpening * smooth_scores
        scores *= plain_scores.std() / max(scores.std(), 1e-12)  # the temperature has bounds
        penalty = _SHARPENING_PRECISION / 2 * (sharpening - DEFAULT_SHARPENING) ** 2
        return _compute_calibrated_loss(scores, labels)[0] + penalty

    bounds, options = (0, MAX_SHARPENING), {"xatol": 0.03}
    return round(float(minimize_scalar(compute_loss, bounds=bounds, options=options).x), 2)


def _can_hold_out(labels: Array) -> bool:
    """Return whether at least two classes have enough samples for held-out scores."""
    return bool(np.count_nonzero(np.bincount(labels) > 1) > 1)


def _combine_kernels(weights: Array, block_grams: Array) -> Array:
    kernel = np.tensordot(weights.astype(block_grams.dtype), block_grams, 1)
    kernel += 1  # the bias
    return kernel


def _decode_hyperparameters(log_offsets: Array, prior: Array | float) -> tuple[Array, float]:
    """Convert the (block + 1,) `log_offsets` from the prior to kernel weights and a ridge."""
    log_offsets = log_offsets.clip(-_MAX_LOG_OFFSET, _MAX_LOG_OFFSET)
    weights = prior * np.exp(log_offsets[:-1])
    return weights / weights.sum(), MIN_RIDGE + DEFAULT_RIDGE * float(np.exp(log_offsets[-1]))


def _evaluate_objective(
    log_offsets: Array,
    block_grams: Array,
    labels: Array,
    prior: Array | float = 1.0,
    groups: Array | None = None,
) -> tuple[float, Array, Array]:
    """Return the penalized leave-one-out log-loss, its gradient, and the scores."""
    weights, ridge = _decode_hyperparameters(log_offsets, prior)
    fit = _fit_indicators(_combine_kernels(weights, block_grams), labels, ridge, groups)
    loss, score_gradient = _compute_calibrated_loss(fit.scores, labels)
    kernel_gradient = _compute_kernel_gradient(fit, score_gradient)
    weight_gradient = block_grams.reshape(len(block_grams), -1) @ kernel_gradient.ravel()
    ridge_gradient = (ridge - MIN_RIDGE) * kernel_gradient.trace()
    gradient = np.append(weights * (weight_gradient - weights @ weight_gradient), ridge_gradient)
    gradient[abs(log_offsets) > _MAX_LOG_OFFSET] = 0
    return (
        loss + PRIOR_PRECISION / 2 * float(log_offsets @ log_offsets),
        gradient + PRIOR_PRECISION * log_offsets,
        fit.scores,
    )


def _compute_kernel_gradient(fit: IndicatorFit, score_gradient: Array) -> Array:
    """Convert a loss's gradient by `fit.scores` to its (sample, sample) gradient by the kernel."""
    # With P the map from targets to the dual, the residuals are inv(D) @ dual, where D is the block
    # diagonal of P. A change dK in the kernel changes P by −P dK P. The gradient needs only a few
    # digits, so the two cubic-time products use integer arithmetic, except with groups: the
    # inverse of a block would amplify the rounding errors.
    multiply_rows: Any = np.inner if fit.diagonal_blocks else compute_inner_products
    factor = fit.inverse_factor.T
    inverse = multiply_rows(factor, factor)
    diagonal, centred_gradient = inverse.diagonal(), score_gradient * fit.scales
    prediction_gradient = centred_gradient - (centred_gradient * fit.class_fractions).sum(
        axis=1, keepdims=True
    )
    scaled_gradient = (prediction_gradient / diagonal[:, None]).astype(fit.dual.dtype)
    # P times the gradient by D.
    block_product = inverse * ((scaled_gradient * fit.dual).sum(axis=1) / diagonal)
    for members, matrices in fit.diagonal_blocks:
        scaled_gradient[members] = np.linalg.solve(matrices, prediction_gradient[members])
        factors = fit.residuals[members], scaled_gradient[members], inverse[members]
        if members.shape[1] > fit.dual.shape[1]:  # the cheaper order of multiplication
            block_product.T[members] = factors[0] @ (factors[1].mT @ factors[2])
        else:
            block_product.T[members] = factors[0] @ factors[1].mT @ factors[2]
    kernel_gradient: Array = factor @ (fit.inverse_factor @ scaled_gradient) @ fit.dual.T
    kernel_gradient -= multiply_rows(block_product, inverse)
    return kernel_gradient


def _compute_calibrated_loss(scores: Array, labels: Array) -> tuple[float, Array]:
    """Return the summed log-loss at the optimal temperature, and its gradient by `scores`."""
    # All classes have equal weight, except singleton classes, which cannot be predicted.
    is_testable = np.bincount(labels)[labels] > 1
    weights = np.zeros(len(labels))
    weights[is_testable] = compute_balanced_weights(labels[is_testable])
    shifted = shift_to_float32(scores)
    result = minimize_scalar(
        lambda inverse_temperature: float(
            weights @ compute_log_losses(shifted, labels, inverse_temperature)
        ),
        bounds=INVERSE_TEMPERATURE_BOUNDS,
        options={"xatol": 0.01},
    )
    return result.fun, compute_log_loss_gradient(scores, labels, weights, result.x)


def _fit_indicators(
    kernel: Array, labels: Array, ridge: float, groups: Array | None = None
) -> IndicatorFit:
    """Regress on class indicators, holding out each sample or group. Overwrites `kernel`."""
    targets = np.eye(labels.max() + 1, dtype=kernel.dtype)[labels]
    return hold_out_groups(fit_kernel_ridge(kernel, targets, ridge), labels, groups)


def hold_out_groups(fit: KernelRidgeFit, labels: Array, groups: Array | None) -> IndicatorFit:
    """Compute leave-one-group-out scores from `fit`, a regression on the indicators of `labels`.

    `groups` holds (sample,) group ids. If it is None, each sample is held out alone.
    """
    dual, predicted, inverse_factor = fit.dual, fit.leave_one_out.copy(), fit.inverse_factor
    targets = np.eye(labels.max() + 1, dtype=dual.dtype)[labels]
    other_class_sizes = targets.sum(axis=0) - targets
    blocks = [] if groups is None else extract_diagonal_blocks(inverse_factor, groups)
    for members, matrices in blocks:
        predicted[members] = targets[members] - np.linalg.solve(matrices, dual[members])
        other_class_sizes[members] -= targets[members].sum(axis=1, keepdims=True) - targets[members]
    scores, class_fractions, scales = convert_to_scores(predicted, other_class_sizes)
    return IndicatorFit(
        dual, scores, class_fractions, scales, inverse_factor, targets - predicted, blocks
    )


def convert_to_scores(predicted: Array, class_sizes: Array) -> tuple[Array, Array, Array]:
    """Convert predicted class indicators to class-balanced scores.

    `class_sizes` are those of the fit behind each prediction. Returns the scores, the class
    fractions and the scales. All arrays have shape (sample, class).
    """
    sample_counts = class_sizes.sum(axis=1, keepdims=True)
    class_fractions = class_sizes / sample_counts
    scales = compute_class_scales(class_sizes, sample_counts)
    # Regression is linear in the targets, and the indicators sum to one.
    centred = predicted - predicted.sum(axis=1, keepdims=True) * class_fractions
    return centred * scales, class_fractions, scales
