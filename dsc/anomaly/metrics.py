"""Conformal p-values and thresholds, and the area under the ROC curve (AUROC)."""

import cv2
import numpy as np

from dsc.types import Array

_HISTOGRAM_RANGE, _BIN_COUNT = (-64, 192), 2**15  # of map values


def compute_p_values(scores: Array, normal_scores: Array) -> Array:
    """Return the conformal p-value of each score, given the sorted held-out `normal_scores`."""
    higher_counts = len(normal_scores) - np.searchsorted(normal_scores, scores, side="left")
    return (higher_counts + 1) / (len(normal_scores) + 1)


def compute_threshold(normal_scores: Array, false_positive_rate: float) -> float:
    """Return the score above which the p-value is at most `false_positive_rate`.

    If the sorted `normal_scores` are too few for that rate, return their maximum.
    """
    rank = int(false_positive_rate * (len(normal_scores) + 1) + 1e-9)
    return float(normal_scores[-min(max(rank, 1), len(normal_scores))])


def compute_auroc(scores: Array, is_anomalous: Array) -> float | None:
    """Return the AUROC, or None unless there are both normal and anomalous images."""
    _, ranks = np.unique(scores, return_inverse=True)
    return compute_histogram_auroc(
        np.array([np.bincount(ranks, mask) for mask in (~is_anomalous, is_anomalous)])
    )


def compute_histogram_auroc(counts: Array) -> float | None:
    """Return the AUROC of (2, bin) `counts`, normal and then anomalous. A tie counts half."""
    normal, anomalous = counts.astype(float)
    if not (pair_count := normal.sum() * anomalous.sum()):
        return None
    return float(anomalous @ (np.cumsum(normal) - normal / 2) / pair_count)


def count_pixel_scores(anomaly_map: Array, is_defect: Array) -> Array:
    """Return the (2, bin) histograms of a float32 map, outside and inside the mask `is_defect`."""
    low, high = _HISTOGRAM_RANGE
    values = anomaly_map.clip(low, high - 1)
    histograms = [
        cv2.calcHist([values], [0], mask.view(np.uint8), [_BIN_COUNT], [low, high]).ravel()
        for mask in (~is_defect, is_defect)
    ]
    return np.array(histograms, np.int64)
