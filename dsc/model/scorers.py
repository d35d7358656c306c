"""Trained classifiers, reduced to what scoring needs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dsc._native.float16 import convert_to_float32
from dsc.model.pixel_scorer import PixelScorer
from dsc.parallel import SERIAL_EXECUTOR, Executor
from dsc.types import Array
lazy from dsc.classifiers.base import compute_class_scores, fit_seeded_clone
lazy from dsc.classifiers.intersection import compute_intersection_kernel


@dataclass(frozen=True, eq=False)
class LinearScorer:
    weights: Array  # (feature, class)
    bias: Array

    def compute_scores(self, features: Array) -> Array:
        return features @ self.weights + self.bias


@dataclass(frozen=True, eq=False)
class IntersectionScorer:
    references: Array  # the training features, as float16
    coefficients: Array
    bias: Array

    def compute_scores(self, features: Array) -> Array:
        scores = np.tile(self.bias, (len(features), 1))
        for start in range(0, len(self.references), 512):
            kernel = compute_intersection_kernel(
                features, convert_to_float32(self.references[start : start + 512])
            )
            scores += kernel @ self.coefficients[start : start + 512]
        return scores


@dataclass(frozen=True, eq=False)
class EstimatorScorer:
    estimator: Any  # a fitted scikit-learn classifier

    @classmethod
    def fit(
        cls,
        estimator: Any,
        features: Array,
        labels: Array,
        seed: int,
        tasks: Executor = SERIAL_EXECUTOR,
    ) -> EstimatorScorer:
        """Fit a copy of a scikit-learn classifier to class indices."""
        return cls(fit_seeded_clone(estimator, features, labels, seed, tasks))

    def compute_scores(self, features: Array) -> Array:
        return compute_class_scores(self.estimator, features)


Scorer = LinearScorer | IntersectionScorer | EstimatorScorer | PixelScorer
