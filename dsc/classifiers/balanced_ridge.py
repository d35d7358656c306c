"""The class-balanced kernel ridge head."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from dsc.classifiers import iterative, linear
from dsc.classifiers.class_imbalance import compute_corrected_loss
from dsc.classifiers.dual import DualModel
from dsc.classifiers.linear import (
    FixedHead,
    HeadSolution,
    SolverSettings,
    SolverStrategy,
    TrainingCost,
    TrainingSet,
)
from dsc.classifiers.solver.conjugate_gradient import CgSolver
from dsc.types import Array
lazy from dsc.classifiers.tuning import fit_balanced_ridge

MAX_TUNING_SAMPLES = 3100  # up to this count, tuning uses all samples
_EXPENSIVE_PASS_COST = 4e6  # in images times `estimate_pass_cost`


@dataclass(frozen=True)
class BalancedRidge(FixedHead):
    """Class-balanced ridge regression on class indicators. See `tuning.fit_balanced_ridge`."""

    has_leave_one_out_scores: ClassVar[bool] = True

    ridge: float
    sharpening: float = 0.0

    @staticmethod
    def is_exact(sample_count: int) -> bool:
        return sample_count <= min(linear.MAX_EXACT_RIDGE_SAMPLES, linear.MAX_GRAM_SAMPLES)

    def get_ridge(self) -> float:
        return self.ridge

    def fit(self, gram: Array, labels: Array, seed: int = 0) -> DualModel:
        """Fit on a (sample, sample) Gram matrix and consecutive class indices from 0."""
        return fit_balanced_ridge(gram, labels, self.ridge, self.sharpening)

    def fit_exact(self, data: TrainingSet) -> HeadSolution:
        gram_provider, rows, weights, labels, clusters, _, groups = data
        groups = clusters if groups is None else groups
        gram, class_sizes = (
            gram_provider.compute_weighted_gram(rows, rows, weights),
            np.bincount(labels),
        )
        testable_rows = np.flatnonzero(class_sizes[labels] > np.bincount(clusters)[clusters])

        def fit_with_leave_one_out(ridge: float) -> DualModel:
            dual = fit_balanced_ridge(gram, labels, ridge, self.sharpening, groups)
            assert dual.held_out
            scores = dual.held_out.scores[testable_rows]
            return dual._replace(held_out=dual.held_out._replace(rows=testable_rows, scores=scores))

        def evaluate_ridge(ridge: float, _: DualModel | None) -> tuple[float, DualModel]:
            dual = fit_with_leave_one_out(ridge)
            assert dual.held_out
            return compute_corrected_loss(
                dual.held_out.scores, labels[testable_rows], class_sizes
            ), dual

        with gram_provider.runner.open_stage(linear.TRAINING_CAPTION):
            # Keep `ridge` if it was tuned on these rows, or if no row can be held out.
            if len(rows) <= MAX_TUNING_SAMPLES or not len(testable_rows):
                return HeadSolution(self, fit_with_leave_one_out(self.ridge))
            ridge, dual = iterative.search_ridge(self.ridge, evaluate_ridge)
        return HeadSolution(replace(self, ridge=ridge), dual)

    def fit_iterative(
        self, solver: CgSolver, labels: Array, held_out_mask: Array, seed: int
    ) -> HeadSolution:
        with solver.runner.open_iterative_stage(linear.TRAINING_CAPTION, linear.RIDGE_PASS_COUNT):
            ridge, dual = iterative.fit_ridge(solver, labels, held_out_mask)
        return HeadSolution(BalancedRidge(ridge), dual)

    def get_solver_settings(
        self, sample_count: int, class_count: int, strategy: SolverStrategy
    ) -> SolverSettings:
        landmark_count = linear.RIDGE_LANDMARK_COUNT
        # Twice the landmarks save a quarter of the passes, which pays only if passes are expensive.
        if (
            strategy != "bands"
            and sample_count * linear.estimate_pass_cost(class_count) <= _EXPENSIVE_PASS_COST
        ):
            landmark_count //= 2
        return SolverSettings(linear.RIDGE_PASS_COUNT, landmark_count, digit_count=1)

    def estimate_exact_cost(self, sample_count: int, class_count: int) -> TrainingCost:
        client_bytes = 12 * sample_count**2 + 80 * sample_count * class_count
        return TrainingCost(client_bytes, seconds=sample_count**3 / linear.FLOAT_PRODUCT_RATE)

    def estimate_iterative_cost(
        self, sample_count: int, class_count: int, solver_cost: TrainingCost
    ) -> TrainingCost:
        return solver_cost._replace(disk_bytes=24 * sample_count * class_count)
