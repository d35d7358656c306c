"""Fusion of the channels' residual maps into one score and one map, fitted on held-out images."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import expit, softmax

from dsc.anomaly.metrics import compute_threshold
from dsc.types import Array

POOLED_SIDE = 32
_FOLD_COUNT = 5
_MAP_SIGMA = 2.0
_BASELINE_QUANTILE = 0.9  # of the normal residuals at each position
# Candidates for how much a baseline depends on position; the rest is its mean over the image.
_POSITION_WEIGHTS = (0.0, 0.5, 0.75)
# A channel's deviation is shrunk towards this one, as if that had been seen in so many images.
_PRIOR_DEVIATION, _PRIOR_IMAGE_COUNT = 0.1, 4
_WINSORIZED_QUANTILE = 0.95  # limits the effect of unmarked anomalies on a deviation
_WEIGHT_PENALTY = 0.125  # on the squared log-weights, per misranked known anomaly
_MAX_RANKED_IMAGES = 300  # normal ones, and as many anomalies


@dataclass(frozen=True, eq=False)
class ScoreFusion:
    """The statistics of normal images, by which each channel's log-residuals become z-scores."""

    baselines: Array  # (channel, POOLED_SIDE, POOLED_SIDE): the normal level at each position
    medians: Array  # (channel,): of an image's largest excess over the baseline
    deviations: Array  # (channel,): of the same
    weights: Array  # (channel,), with a sum of 1

    def compute_scores(self, pooled: Array) -> Array:
        """Return the (image,) anomaly scores of stacked `pool_maps`."""
        return self.combine_peaks((pooled - self.baselines).max(axis=(2, 3)))

    def combine_peaks(self, peaks: Array) -> Array:
        """Return the soft maximum of the z-scores of (..., channel) excesses over the baselines."""
        z_scores = (peaks - self.medians) / self.deviations
        largest = z_scores.max(axis=-1)
        return largest + np.log(np.exp(z_scores - largest[..., None]) @ self.weights)

    def fuse_maps(self, maps: Array) -> tuple[Array, Array]:
        """Return two (row, column) maps of (channel, row, column) log-residuals.

        The first is the smoothed mean of the z-scores, which outlines a defect best. The second is
        their soft maximum, which peaks at the cause of the image's score.
        """
        baselines = np.stack([cv2.resize(each, maps.shape[:0:-1]) for each in self.baselines])
        excesses = np.moveaxis(maps - baselines, 0, -1)
        mean = ((excesses - self.medians) @ (self.weights / self.deviations)).astype(np.float32)
        smoothed = cv2.GaussianBlur(mean, (0, 0), _MAP_SIGMA, borderType=cv2.BORDER_REPLICATE)
        return smoothed, self.combine_peaks(excesses).astype(np.float32)


class Calibration(NamedTuple):
    fusion: ScoreFusion
    scores: Array  # (image,). No normal image is scored against a baseline that its group informed.
    recall: float | None  # cross-validated, if there are known anomalies


def pool_maps(maps: Array) -> Array:
    """Reduce (channel, row, column) maps to their maxima in `POOLED_SIDE`² blocks."""
    for axis in (1, 2):
        maps = np.maximum.reduceat(
            maps, np.arange(POOLED_SIDE) * maps.shape[axis] // POOLED_SIDE, axis
        )
    return maps


def calibrate_fusion(
    pooled: Array, is_anomalous: Array, groups: Array, false_positive_rate: float
) -> Calibration:
    """Fit the fusion to held-out images.

    Position matters as far as it makes the peaks of normal images less variable. Known anomalies
    affect only the weights.

    Parameters
    ----------
    pooled : array of shape (image, channel, POOLED_SIDE, POOLED_SIDE)
    is_anomalous, groups : arrays of shape (image,)
        The normal images must be of at least two groups.
    false_positive_rate : float
        The rate at which the recall is measured.
    """
    normal, normal_folds = pooled[~is_anomalous], _assign_folds(groups[~is_anomalous])
    levels = [_fit_levels(normal[normal_folds != fold]) for fold in range(normal_folds.max() + 1)]

    def compute_held_out_peaks(position_weight: float) -> Array:
        baselines = np.array([_blend_levels(each, position_weight) for each in levels])
        return (normal - baselines[normal_folds]).max(axis=(2, 3))

    candidates = {weight: compute_held_out_peaks(weight) for weight in _POSITION_WEIGHTS}
    position_weight = min(candidates, key=lambda w: np.log(_fit_deviations(candidates[w])).sum())
    normal_peaks, channel_count = candidates[position_weight], pooled.shape[1]
    fusion = ScoreFusion(
        _blend_levels(_fit_levels(normal), position_weight),
        np.median(normal_peaks, axis=0),
        _fit_deviations(normal_peaks),
        np.full(channel_count, 1 / channel_count, np.float32),
    )
    peaks, recall = (pooled - fusion.baselines).max(axis=(2, 3)), None
    peaks[~is_anomalous] = normal_peaks
    if is_anomalous.any():
        anomalous_peaks, folds = peaks[is_anomalous], _assign_folds(groups[is_anomalous])
        detected_count = 0
        for fold in range(folds.max() + 1):
            fold_fusion = _fit_weights(fusion, normal_peaks, anomalous_peaks[folds != fold])
            threshold = compute_threshold(
                np.sort(fold_fusion.combine_peaks(normal_peaks)), false_positive_rate
            )
            detected_count += int(
                np.sum(fold_fusion.combine_peaks(anomalous_peaks[folds == fold]) > threshold)
            )
        fusion, recall = (
            _fit_weights(fusion, normal_peaks, anomalous_peaks),
            detected_count / len(folds),
        )
    return Calibration(fusion, fusion.combine_peaks(peaks).astype(float), recall)


def find_strongest_region(anomaly_map: Array, size: tuple[int, int]) -> tuple[int, ...]:
    """Return the x, y, width and height of the connected region around the map's maximum.

    The region holds the values in the top quarter of the range from the median to the maximum.
    The result is in the pixels of an image whose width and height are `size`.
    """
    _, peak, _, location = cv2.minMaxLoc(anomaly_map)
    mask = (anomaly_map >= peak - (peak - np.median(anomaly_map)) / 4).astype(np.uint8)
    x, y, width, height = cv2.floodFill(mask, None, location, 2, flags=8)[3]
    scale = np.divide(size, anomaly_map.shape[::-1])
    start, stop = np.floor(scale * (x, y)), np.ceil(scale * (x + width, y + height))
    return tuple(map(int, (*start, *np.minimum(stop, size) - start)))


def _assign_folds(groups: Array) -> Array:
    return np.unique(groups, return_inverse=True)[1] % _FOLD_COUNT


def _fit_levels(pooled: Array) -> Array:
    return np.exp(np.quantile(pooled, _BASELINE_QUANTILE, axis=0))


def _blend_levels(levels: Array, position_weight: float) -> Array:
    means = levels.mean(axis=(1, 2), keepdims=True)
    return np.log(position_weight * levels + (1 - position_weight) * means).astype(np.float32)


def _fit_deviations(peaks: Array) -> Array:
    """Return each channel's robust standard deviation over the rows of (image, channel) `peaks`."""
    variances = np.minimum(peaks, np.quantile(peaks, _WINSORIZED_QUANTILE, axis=0)).var(axis=0)
    total = len(peaks) * variances + _PRIOR_IMAGE_COUNT * _PRIOR_DEVIATION**2
    return np.sqrt(total / (len(peaks) - 1 + _PRIOR_IMAGE_COUNT)).astype(np.float32)


def _fit_weights(fusion: ScoreFusion, normal_peaks: Array, anomalous_peaks: Array) -> ScoreFusion:
    """Maximize a smoothed AUROC, with a penalty that keeps the weights equal without evidence."""

    def compute_loss(log_weights: Array) -> float:
        candidate = replace(fusion, weights=softmax(log_weights))
        normal, anomalous = (
            candidate.combine_peaks(peaks[:_MAX_RANKED_IMAGES].astype(float))
            for peaks in (normal_peaks, anomalous_peaks)
        )
        misranked_count = expit(2 * (normal[:, None] - anomalous)).mean(axis=0).sum()
        return float(misranked_count + _WEIGHT_PENALTY * log_weights @ log_weights)

    result = minimize(compute_loss, np.zeros(len(fusion.weights)), method="L-BFGS-B")
    return replace(fusion, weights=softmax(result.x).astype(np.float32))
