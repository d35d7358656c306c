"""The shift test, on Gaussian sketches with one mean for each class."""

from collections import Counter

import numpy as np
import pytest

from dsc.ood.shift import ShiftTest

WIDTH = 200
CLASS_MEANS = 2 * np.random.default_rng(0).normal(size=(3, WIDTH))


def draw_batch(rng, counts, displacement=0.0, confidence_loss=0.0):
    """Return sketches and probabilities. `displacement` is relative to a class's variance."""
    labels = np.repeat(np.arange(3), counts)
    sketches = CLASS_MEANS[labels] + rng.normal(size=(len(labels), WIDTH))
    sketches += np.sqrt(displacement) * rng.choice([-1, 1], WIDTH)
    confidence = np.array([0.9, 0.8, 0.6])[labels] + rng.uniform(-0.1, 0.1, len(labels))
    return sketches, np.eye(3)[labels] * (confidence - confidence_loss)[:, None]


def detect_shift(shift_test, sketches, probabilities):
    residual_sum = shift_test.compute_residuals(sketches, probabilities).sum(axis=0, dtype=float)
    return shift_test.detect_shift(residual_sum, Counter(probabilities.argmax(axis=1).tolist()))


@pytest.mark.parametrize(
    ("counts", "displacement", "confidence_loss", "expected"),
    [
        ((34, 33, 33), 0, 0, False),
        ((0, 0, 100), 0, 0, False),  # another class mix, of the least confident class
        ((0, 0, 100), 0, 0.1, False),  # familiar but ambiguous images
        ((34, 33, 33), 0.3, 0, False),  # a harmless change
        ((3000, 3000, 3000), 0.005, 0.1, False),  # significant, but negligible
        ((34, 33, 33), 0.1, 0.05, True),
        ((34, 33, 33), 3, 0, True),  # confident about foreign images
        ((19, 0, 0), 3, 0.1, None),
    ],
)
def test_verdict_depends_on_effect_sizes(counts, displacement, confidence_loss, expected):
    rng = np.random.default_rng(1)
    shift_test = ShiftTest.fit(*draw_batch(rng, (50, 50, 50)))
    for _ in range(5):
        batch = draw_batch(rng, counts, displacement, confidence_loss)
        assert detect_shift(shift_test, *batch) is expected


def test_too_few_held_out_images_give_no_test():
    assert ShiftTest.fit(*draw_batch(np.random.default_rng(0), (4, 3, 3))) is None
