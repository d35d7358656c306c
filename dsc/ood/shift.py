"""A test of whether a batch differs from the training images by more than its class mix explains.

Each image is compared with the mean of the held-out images that have the same predicted class, so
the class proportions cancel. The batch's mean residual gives two effect sizes: the squared
displacement of the features (a linear maximum mean discrepancy), and the loss of confidence.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dsc.types import Array

MIN_SHIFT_TEST_IMAGES = 20
SHIFT_SKETCH_WIDTH = 64  # preserves a squared norm to about 18%
_MIN_DEGREES_OF_FREEDOM = 8
# Displacements are relative to the variance within a class.
_MIN_DISPLACEMENT = 0.015
_DECISIVE_DISPLACEMENT = 1.0  # a shift even if the classifier is confident
_NOISE_FACTOR = 1.5  # times the displacement that sampling noise gives on average
_MIN_CONFIDENCE_LOSS = 0.025


@dataclass(frozen=True, eq=False)
class ShiftTest:
    """The held-out images' mean sketch and confidence, for each predicted class."""

    class_means: Array  # (class, statistic): the folded sketch, then the confidence
    class_sizes: Array  # (class,): the images behind each mean, at least 1
    variance: float  # of the folded sketches within a class, summed over their columns

    def __post_init__(self) -> None:
        shape = len(self.class_sizes), SHIFT_SKETCH_WIDTH + 1
        if self.class_means.shape != shape:
            raise ValueError(f"the class means have shape {self.class_means.shape}, not {shape}")
        if not (self.variance > 0 and self.class_sizes.min() >= 1):
            raise ValueError("the shift test has a variance or a class size that is not positive")

    @classmethod
    def fit(cls, sketches: Array, probabilities: Array) -> ShiftTest | None:
        """Fit to held-out (image, width) `sketches` and (image, class) `probabilities`.

        Return None if too few images share a class to estimate the variance.
        """
        statistics, labels = (
            _stack_statistics(sketches, probabilities),
            probabilities.argmax(axis=1),
        )
        sizes = np.bincount(labels, minlength=probabilities.shape[1])
        if (degrees_of_freedom := len(labels) - np.count_nonzero(sizes)) < _MIN_DEGREES_OF_FREEDOM:
            return None
        sums = np.outer(sizes == 0, statistics.mean(axis=0))
        np.add.at(sums, labels, statistics)
        means = sums / sizes.clip(1)[:, None]
        variance = np.square(statistics - means[labels])[:, :-1].sum() / degrees_of_freedom
        return cls(means.astype(np.float32), sizes.clip(1), max(float(variance), 1e-6))

    def compute_residuals(self, sketches: Array, probabilities: Array) -> Array:
        """Return the (image, statistic) float16 differences from the predicted class's mean."""
        class_means = self.class_means[probabilities.argmax(axis=1)]
        return (_stack_statistics(sketches, probabilities) - class_means).astype(np.float16)

    def detect_shift(self, residual_sum: Array, predicted_counts: Mapping[int, int]) -> bool | None:
        """Return whether a batch is shifted, or None if it has too few images.

        A batch is shifted if its features have moved and the classifier has lost confidence, or if
        its features have moved further than a class's radius. The thresholds do not vanish as the
        batch grows, so a large batch with a negligible difference passes.

        Parameters
        ----------
        residual_sum : array of shape (statistic,)
            The sum of `compute_residuals` over the batch.
        predicted_counts : the number of images by predicted class index.
        """
        if (image_count := sum(predicted_counts.values())) < MIN_SHIFT_TEST_IMAGES:
            return None
        mean_residual = residual_sum / image_count
        noise = 1 / image_count + sum(
            (count / image_count) ** 2 / self.class_sizes[label]
            for label, count in predicted_counts.items()
        )
        displacement = np.square(mean_residual[:-1]).sum() / self.variance - _NOISE_FACTOR * noise
        has_lost_confidence = -mean_residual[-1] > _MIN_CONFIDENCE_LOSS
        return bool(
            displacement > (_MIN_DISPLACEMENT if has_lost_confidence else _DECISIVE_DISPLACEMENT)
        )


def _stack_statistics(sketches: Array, probabilities: Array) -> Array:
    """Fold the count sketches to SHIFT_SKETCH_WIDTH columns, and append the confidence."""
    padded = np.pad(sketches, ((0, 0), (0, -sketches.shape[1] % SHIFT_SKETCH_WIDTH)))
    folded = padded.reshape(len(sketches), -1, SHIFT_SKETCH_WIDTH).sum(axis=1)
    return np.column_stack([folded, probabilities.max(axis=1)])
