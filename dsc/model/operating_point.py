"""`--false-positive-rate` for a two-class model: its normal class and its decision threshold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dsc.anomaly.metrics import compute_threshold
from dsc.errors import InputError
from dsc.model.model import Model
from dsc.storage.urls import format_truncated_list
from dsc.types import Array

SUMMARY_KEY = "operating_point"
# A class with one of these names is the normal class, unless --normal-label is given.
NORMAL_NAMES = {"good", "normal", "ok", "pass", "negative", "healthy", "uninfected", "benign"}


class OperatingPoint(NamedTuple):
    """A threshold on the margin: the positive class's score minus the normal class's."""

    normal_index: int
    threshold: float
    false_positive_rate: float  # the requested one
    recall: float  # of the held-out positive images

    def predict_classes(self, scores: Array) -> Array:
        """Return the (image,) class indices for (image, 2) scores."""
        is_positive = compute_margins(scores, self.normal_index) > self.threshold
        return is_positive ^ self.normal_index

    def store_in(self, model: Model) -> Model:
        """Return `model` with this operating point as its default."""
        record = {
            "normal_label": model.classes[self.normal_index],
            "false_positive_rate": self.false_positive_rate,
            "recall": self.recall,
        }
        return replace(model, summary=model.summary | {SUMMARY_KEY: record})

    def format_description(self, classes: Sequence[str]) -> str:
        return (
            f"At a false positive rate of {100 * self.false_positive_rate:g}% on "
            f"{classes[self.normal_index]!r}, the held-out recall of "
            f"{classes[1 - self.normal_index]!r} is {self.recall:.1%}."
        )


def compute_margins(scores: Array, normal_index: int) -> Array:
    return scores[:, 1 - normal_index] - scores[:, normal_index]


def find_normal_index(
    classes: Sequence[str], normal_label: str | None, false_positive_rate: float | None
) -> int | None:
    """Validate the two options, and return the index of the normal class if a rate is given."""
    if false_positive_rate is None:
        if normal_label is not None:
            raise InputError("For a classifier, --normal-label needs --false-positive-rate.")
        return None
    names = format_truncated_list(classes, 10)
    if len(classes) != 2:
        raise InputError(f"--false-positive-rate needs 2 classes, not {len(classes):,}: {names}.")
    if normal_label is None:
        candidates = [name for name in classes if name.casefold() in NORMAL_NAMES]
        if len(candidates) != 1:
            raise InputError(f"--false-positive-rate needs --normal-label, one of {names}.")
        return classes.index(candidates[0])
    if normal_label not in classes:
        raise InputError(f"--normal-label is {normal_label!r}, but the classes are {names}.")
    return classes.index(normal_label)


def find_operating_point(
    model: Model, normal_label: str | None = None, false_positive_rate: float | None = None
) -> OperatingPoint | None:
    """Return the operating point of the options, which default to those given to `dsc train`."""
    defaults = model.summary.get(SUMMARY_KEY, {})
    normal_label = normal_label or defaults.get("normal_label")
    rate = false_positive_rate or defaults.get("false_positive_rate")
    if (normal_index := find_normal_index(model.classes, normal_label, rate)) is None:
        return None
    quantifier = model.get_quantifier("--false-positive-rate")
    margins = compute_margins(quantifier.scores, normal_index)
    is_normal = quantifier.labels == normal_index
    if (normal_count := int(is_normal.sum())) < (min_count := math.ceil(1 / rate - 1 - 1e-9)):
        raise InputError(
            f"--false-positive-rate {rate:g} needs {min_count:,} held-out images of "
            f"{model.classes[normal_index]!r}, not {normal_count:,}. Give a higher rate."
        )
    threshold = compute_threshold(np.sort(margins[is_normal]), rate)
    recall = (margins[~is_normal] > threshold).sum() / max((~is_normal).sum(), 1)
    return OperatingPoint(normal_index, threshold, rate, float(recall))
