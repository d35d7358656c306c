"""A ridge classifier on embeddings, and the queries that choose unlabelled images with it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dsc.classifiers.dual import renumber_labels
from dsc.classifiers.tuning import DEFAULT_SHARPENING, fit_balanced_ridge
from dsc.features.coding.pca import normalize_rows
from dsc.ood.landmarks import sample_stratified
from dsc.selection.accuracy import estimate_pool_accuracy
from dsc.selection.herding import compute_coverage, select_by_herding
from dsc.types import Array

RANDOM_INTERVAL = 12  # one selected image in this many is random, for the accuracy estimate
MAX_TRAINING_COUNT = 2000  # more labels are subsampled: the time is cubic in their number
MIN_ESTIMATE_LABEL_COUNT = 24
_RIDGE = 0.5
_MIN_LABELS_PER_CLASS = 2  # on average; until then, uncertainty is not used
_NOVELTY_FRACTION = 0.35  # of the total weight; the rest is for small margins
_HERDING_COMPONENT_COUNT = 64
_CANDIDATE_COUNT = 1200  # of one round of herding, drawn from the pool by weight
_PICKS_PER_ROUND = 100
_MAX_CENTRE_COUNT = 10_000  # the latest chosen images, which count as covered
_MAX_SCORED_COUNT = 20_000  # for the accuracy estimate
_MAX_CURVE_POINTS = 8


class _RidgeModel(NamedTuple):
    weights: Array  # (component, class)
    bias: Array
    training_rows: Array
    training_labels: Array
    held_out_scores: Array  # (training row, class)


@dataclass(frozen=True, eq=False)
class ActiveLearner:
    """The state of one round of active learning.

    Parameters
    ----------
    embeddings : array of shape (row, component)
        Unit-length rows, with the principal components first. The rows must be in a random order:
        those before the first undecided one are then a uniform sample of the pool.
    undecided_rows : array
        The sorted rows that may be selected.
    decided_rows, labels : arrays of shape (decision,)
        Oldest first. A label is a consecutive class index from 0, or -1 for a skipped image.
    seed : int
    """

    embeddings: Array
    undecided_rows: Array
    decided_rows: Array
    labels: Array
    seed: int = 0

    def select_rows(self, count: int, excluded_rows: Collection[int] = ()) -> list[int]:
        """Return the `count` rows to label next, or all that are left, the most useful first.

        `excluded_rows` count as covered, like skipped rows.
        """
        rows = self.undecided_rows[~np.isin(self.undecided_rows, list(excluded_rows))]
        count, rng = min(count, len(rows)), np.random.default_rng([self.seed, len(self.labels)])
        random_rows, rows = np.split(rows, [count // RANDOM_INTERVAL])
        covering_rows = [
            *self.decided_rows,
            *np.intersect1d(list(excluded_rows), self.undecided_rows).astype(int),
            *random_rows,
        ]
        weights, selected = self._compute_weights(rows), list[int]()
        while (missing_count := count - len(random_rows) - len(selected)) > 0:
            # Sampling by the root of the weights keeps rare, uncertain images among the candidates.
            priorities = rng.exponential(size=len(rows)) / np.sqrt(weights)
            indices = np.argsort(priorities)[:_CANDIDATE_COUNT]
            points = self._get_herding_points(rows[indices])
            centres = self._get_herding_points((covering_rows + selected)[-_MAX_CENTRE_COUNT:])
            coverage = compute_coverage(points, centres)
            picks = indices[
                select_by_herding(
                    points, weights[indices], coverage, min(missing_count, _PICKS_PER_ROUND)
                )
            ]
            selected += rows[picks].tolist()
            rows, weights = np.delete(rows, picks), np.delete(weights, picks)
        offsets = (RANDOM_INTERVAL - 1) * np.arange(1, len(random_rows) + 1)
        return np.insert(np.array(selected, int), offsets, random_rows).tolist()

    def find_similar(self, row: int, count: int) -> list[int]:
        """Return the `count` undecided rows nearest to `row`, without `row` itself."""
        rows = self.undecided_rows[self.undecided_rows != row]
        return _select_top(rows, (self.embeddings @ self.embeddings[row])[rows], count)

    def find_class_members(self, class_id: int, count: int) -> list[int]:
        """Return the `count` undecided rows that are most likely of the class `class_id`."""
        rows = self.undecided_rows
        if self._model is None:
            centre = self.embeddings[self.decided_rows[self.labels == class_id]].mean(axis=0)
            return _select_top(rows, (self.embeddings @ centre)[rows], count)
        return _select_top(rows, self._compute_scores(rows)[:, class_id], count)

    def suggest_labels(self, rows: list[int]) -> list[int] | None:
        """Return the predicted class of each of `rows`, or None if there are under two classes."""
        if self._model is None:
            return None
        return self._compute_scores(np.array(rows, int)).argmax(axis=1).tolist()

    def estimate_accuracy(self) -> float | None:
        """Return the estimated accuracy on the pool, or None if there are too few labels."""
        model = self._model
        if model is None or len(model.training_rows) < max(
            MIN_ESTIMATE_LABEL_COUNT, _MIN_LABELS_PER_CLASS * len(model.bias)
        ):
            return None
        if not len(self.undecided_rows):
            return float(np.mean(model.held_out_scores.argmax(axis=1) == model.training_labels))
        is_random = model.training_rows < self.undecided_rows[0]
        pool_scores = self._compute_scores(self.undecided_rows[:_MAX_SCORED_COUNT])
        return estimate_pool_accuracy(
            model.held_out_scores, model.training_labels, is_random, pool_scores
        )

    def estimate_learning_curve(self) -> list[tuple[int, float]]:
        """Return the label count and estimated accuracy after evenly spaced decisions."""
        curve = {}
        point_count = np.clip(len(self.labels) // MIN_ESTIMATE_LABEL_COUNT, 1, _MAX_CURVE_POINTS)
        for stop in np.linspace(0, len(self.labels), point_count + 1, dtype=int)[1:]:
            labels = renumber_labels(np.append(self.labels[:stop], -1))[:-1] - 1
            earlier = replace(
                self,
                undecided_rows=np.sort(
                    np.concatenate([self.undecided_rows, self.decided_rows[stop:]])
                ),
                decided_rows=self.decided_rows[:stop],
                labels=labels,
            )
            if (accuracy := earlier.estimate_accuracy()) is not None:
                curve[int(np.sum(labels >= 0))] = accuracy
        return list(curve.items())

    @cached_property
    def _model(self) -> _RidgeModel | None:
        if self.labels.max(initial=-1) < 1:
            return None
        rows, labels = self.decided_rows[self.labels >= 0], self.labels[self.labels >= 0]
        indices = sample_stratified(labels, max(MAX_TRAINING_COUNT, labels.max() + 1))
        rows, labels = rows[indices], labels[indices]
        points = self.embeddings[rows]
        dual = fit_balanced_ridge(points @ points.T, labels, _RIDGE, DEFAULT_SHARPENING)
        assert dual.held_out
        weights = (points.T @ dual.coefficients).astype(np.float32)
        return _RidgeModel(
            weights, dual.bias.astype(np.float32), rows, labels, dual.held_out.scores
        )

    def _compute_scores(self, rows: Array) -> Array:
        assert self._model
        return self.embeddings[rows] @ self._model.weights + self._model.bias

    def _compute_weights(self, rows: Array) -> Array:
        """Return the value of covering each of `rows`.

        A small margin marks a class boundary, and counts more in classes with few labels. A low
        top score marks an image of a class that has not been found.
        """
        model = self._model
        if (
            model is None
            or not len(rows)
            or len(model.training_rows) < _MIN_LABELS_PER_CLASS * len(model.bias)
        ):
            return np.ones(len(rows))
        scores = self._compute_scores(rows)
        second_scores, top_scores = np.partition(scores, -2, axis=1)[:, -2:].T
        label_counts = np.bincount(self.labels[self.labels >= 0])[scores.argmax(axis=1)]
        uncertainty = _compute_decay(top_scores - second_scores) / np.sqrt(label_counts)
        novelty = _compute_decay(top_scores) ** 2
        return (
            1 - _NOVELTY_FRACTION
        ) * uncertainty / uncertainty.mean() + _NOVELTY_FRACTION * novelty / novelty.mean()

    def _get_herding_points(self, rows: Array | list[int]) -> Array:
        return normalize_rows(self.embeddings[rows, :_HERDING_COMPONENT_COUNT])


def _compute_decay(values: Array) -> Array:
    """Map the minimum of `values` to 1 and their median to 1/e, exponentially, and never to 0."""
    excess = values.astype(np.float64) - values.min()
    return np.exp(-np.minimum(excess / max(np.median(excess), 1e-9), 50))


def _select_top(rows: Array, scores: Array, count: int) -> list[int]:
    return rows[np.argsort(-scores, stable=True)[:count]].tolist()
