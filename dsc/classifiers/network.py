"""A softmax classifier with one hidden layer, for many samples and a low cost per prediction."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dsc._native.arrays import allocate_aligned
from dsc._native.float16 import convert_to_float32
from dsc._native.jit import inline_kernel, kernel
from dsc._native.simd import broadcast_element, load_vector, maximum, store_vector
from dsc.types import Array

RUN_LENGTH = 64  # pixels that `score_planes` computes at once
_BATCH_SIZE = 128
_LEARNING_RATE = 3e-3
_MOMENT_DECAYS = 0.9, 0.99
_WEIGHT_DECAY = 0.1
_STD_FLOOR = 0.1  # as a fraction of the mean standard deviation of the features


@dataclass(frozen=True, eq=False)
class Network:
    """A multilayer perceptron with one layer of rectified linear units."""

    hidden_weights: Array  # (unit, feature)
    hidden_bias: Array  # (unit, 1)
    output_weights: Array  # (class, unit)
    output_bias: Array  # (class, 1)

    def compute_scores(self, features: Array) -> Array:
        """Return the (class, sample) logits of (feature, sample) float32 `features`."""
        hidden = self.hidden_weights @ features
        hidden += self.hidden_bias
        return self.output_weights @ np.maximum(hidden, 0, out=hidden) + self.output_bias

    def score_planes(self, planes: Array, top: int, left: int, out: Array) -> None:
        """Score a rectangle of the contiguous (feature, row, column) float32 `planes`.

        `out` is (row, class, column), and its width is a multiple of `RUN_LENGTH`. Logits beyond
        the last column of `planes` are meaningless.
        """
        units, end = (
            len(self.hidden_bias),
            (top + len(out) - 1) * planes.shape[2] + left + out.shape[2],
        )
        shapes = self.hidden_weights.shape, self.output_weights.shape, self.output_bias.shape
        if (
            shapes != ((units, len(planes)), (out.shape[1], units), (out.shape[1], 1))
            or end > planes[0].size
        ):
            raise ValueError(f"Planes of shape {planes.shape} do not fit the network or `out`.")
        layers = (np.ascontiguousarray(array, np.float32) for array in vars(self).values())
        _score_planes(*layers, planes, top, left, out)

    def scale_scores(self, factor: float, offsets: Array | float = 0.0) -> Network:
        """Return the network whose logits are multiplied by `factor`, plus (class, 1) `offsets`."""
        weights, bias = factor * self.output_weights, factor * self.output_bias + offsets
        return Network(
            self.hidden_weights, self.hidden_bias, weights.astype("f4"), bias.astype("f4")
        )


@kernel
def _score_planes(
    hidden_weights: Array,
    hidden_bias: Array,
    output_weights: Array,
    output_bias: Array,
    planes: Array,
    top: int,
    left: int,
    out: Array,
) -> None:
    (feature_count, height, width), unit_count = planes.shape, len(hidden_weights)
    inputs = allocate_aligned(feature_count * RUN_LENGTH, np.float32)
    hidden = allocate_aligned(unit_count * RUN_LENGTH, np.float32)
    for y in range(len(out)):
        for x in range(0, out.shape[2], RUN_LENGTH):
            for k in range(feature_count):
                run = load_vector(planes, (k * height + top + y) * width + left + x, RUN_LENGTH)
                store_vector(inputs, k * RUN_LENGTH, run)
            for unit in range(unit_count):
                total = _apply_unit(hidden_weights, hidden_bias, unit, inputs)
                store_vector(hidden, unit * RUN_LENGTH, maximum(total, 0))
            for k in range(out.shape[1]):
                total = _apply_unit(output_weights, output_bias, k, hidden)
                store_vector(out, (y * out.shape[1] + k) * out.shape[2] + x, total)


@inline_kernel
def _apply_unit(weights: Array, bias: Array, unit: int, inputs: Array) -> Any:
    total = broadcast_element(bias, unit, RUN_LENGTH)
    for k in range(weights.shape[1]):
        weight = broadcast_element(weights, unit * weights.shape[1] + k, RUN_LENGTH)
        total = total + load_vector(inputs, k * RUN_LENGTH, RUN_LENGTH) * weight
    return total


class NetworkSettings(NamedTuple):
    unit_count: int
    step_count: int
    noise: float  # the deviation of the Gaussian noise that regularizes the standardized features


def fit_network(
    settings: NetworkSettings,
    features: Array,
    labels: Array,
    weights: Array,
    permutations: Array,
    class_count: int,
    seed: int,
) -> Network:
    """Minimize the cross-entropy by AdamW (Loshchilov and Hutter, 2019) with a linear decay.

    Parameters
    ----------
    settings : NetworkSettings
    features : float16 array of shape (sample, feature)
    labels : array of shape (sample,)
        Class indices below `class_count`.
    weights : array of shape (sample,)
        Batches are drawn in proportion to these. A sample with weight 0 has no effect.
    permutations : array of shape (permutation, feature)
        A group of column orders that preserve the label. Batches use them in turn.
    class_count, seed : int
    """
    rng, feature_count = np.random.default_rng(seed), features.shape[1]
    batches = rng.choice(len(labels), (settings.step_count, _BATCH_SIZE), p=weights / weights.sum())
    subset = convert_to_float32(features[batches[:16].ravel()])
    mean = subset.mean(axis=0)[permutations].mean(axis=0)
    std = np.sqrt(((subset - mean) ** 2).mean(axis=0)[permutations].mean(axis=0))
    scale = 1 / (std + _STD_FLOOR * std.mean() + np.float32(1e-6))
    noise = settings.noise * rng.standard_normal(8 * _BATCH_SIZE * feature_count, np.float32)

    shapes = (settings.unit_count, feature_count), (class_count, settings.unit_count)
    hidden_weights, output_weights = (
        rng.standard_normal(shape, np.float32) * (0.5 / shape[1] ** 0.5) for shape in shapes
    )
    hidden_bias, output_bias = (np.zeros((shape[0], 1), np.float32) for shape in shapes)
    optimizer = _AdamW([hidden_weights, hidden_bias, output_weights, output_bias])
    for step, batch in enumerate(batches):
        inputs = convert_to_float32(features[batch])
        if len(permutations) > 1:
            inputs = inputs.take(permutations[step % len(permutations)], axis=1)
        inputs -= mean
        inputs *= scale
        inputs += noise[rng.integers(len(noise) - inputs.size) :][: inputs.size].reshape(
            inputs.shape
        )
        hidden = np.maximum(hidden_weights @ inputs.T + hidden_bias, 0)
        scores = output_weights @ hidden + output_bias
        # The floor keeps gradients from becoming subnormal, which is slow.
        errors = np.exp(np.maximum(scores - scores.max(axis=0), -20))
        errors /= errors.sum(axis=0)
        errors[labels[batch], np.arange(_BATCH_SIZE)] -= 1
        hidden_errors = (output_weights.T @ errors) * (hidden > 0)
        gradients = [
            hidden_errors @ inputs,
            hidden_errors.sum(axis=1, keepdims=True),
            errors @ hidden.T,
            errors.sum(axis=1, keepdims=True),
        ]
        # A narrow layer needs larger steps to change its output by as much.
        rate = _LEARNING_RATE * max(16 / feature_count**0.5, 1)
        optimizer.update_parameters(gradients, rate * (1 - step / len(batches)))
    hidden_weights *= scale
    return Network(
        hidden_weights, hidden_bias - hidden_weights @ mean[:, None], output_weights, output_bias
    )


class _AdamW:
    """Updates `parameters` in place."""

    def __init__(self, parameters: list[Array]) -> None:
        self._parameters, self._step_count = parameters, 0
        self._moments = [np.zeros((2, *array.shape), np.float32) for array in parameters]

    def update_parameters(self, gradients: list[Array], rate: float) -> None:
        self._step_count += 1
        # Without the correction of the first moment's bias, the first steps are a warm-up.
        step_size = rate * (1 - _MOMENT_DECAYS[1] ** self._step_count) ** 0.5
        for array, moments, gradient in zip(
            self._parameters, self._moments, gradients, strict=True
        ):
            _apply_adam_step(
                array.ravel(),
                moments.reshape(2, -1),
                gradient.ravel(),
                step_size,
                1 - rate * _WEIGHT_DECAY,
            )


@kernel
def _apply_adam_step(
    values: Array, moments: Array, gradient: Array, step_size: float, shrinkage: float
) -> None:
    f32 = np.float32
    for k in range(len(values)):
        slope = gradient[k] + f32(1e-12)  # keeps the moments of an inactive unit normal numbers
        moments[0, k] += f32(1 - _MOMENT_DECAYS[0]) * (slope - moments[0, k])
        moments[1, k] += f32(1 - _MOMENT_DECAYS[1]) * (slope * slope - moments[1, k])
        step = f32(step_size) * moments[0, k] / (np.sqrt(moments[1, k]) + f32(1e-6))
        values[k] = f32(shrinkage) * values[k] - step
