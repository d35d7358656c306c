"""One-vs-rest SVMs by dual coordinate descent on pairs (as in SMO), on a shared Gram matrix."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from dsc._native.jit import inline_kernel, kernel
from dsc._native.simd import LANES, find_first_equal, load_vector, maximum, reduce_max, round_up
from dsc.batches import split_into_batches
from dsc.classifiers import iterative, linear
from dsc.classifiers.class_imbalance import is_imbalanced
from dsc.classifiers.dual import DualModel, HeldOutScores, extract_submatrix, rank_in_class
from dsc.classifiers.linear import (
    FixedHead,
    HeadSolution,
    SolverSettings,
    SolverStrategy,
    TrainingCost,
    TrainingSet,
)
from dsc.classifiers.solver.conjugate_gradient import CgSolver
from dsc.errors import InputError
from dsc.indexing import find_first_indices
from dsc.parallel import SERIAL_EXECUTOR, Executor, TaskFuture, bind_arguments
from dsc.types import Array

GRADIENT_TOLERANCE = 1e-3  # of the projected gradient, in units of the margin
MAX_STEPS_PER_SAMPLE = 2000
MAX_INTERSECTION_SAMPLES = 8_000
_CLASSES_PER_TASK = 16
_MAX_FOLD_COUNT = 5
_MIN_HELD_OUT_PER_CLASS = 40  # enough to fit the class imbalance correction
_STEPS_PER_SECOND = 1e9  # an exact fit takes about one step per class and pair of samples

SvmCost = Annotated[float, Field(ge=1e-9, le=1e9, description="the SVM's cost of an error")]


class SvmHead(FixedHead):
    """A head of SVMs, whose held-out scores come from cross-validation."""

    @abstractmethod
    def fit(
        self,
        gram: Array | TaskFuture[Array],
        labels: Array,
        seed: int = 0,
        executor: Executor = SERIAL_EXECUTOR,
    ) -> DualModel:
        """Fit on a (sample, sample) Gram matrix and consecutive class indices from 0."""

    def is_exact(self, sample_count: int) -> bool:
        return sample_count <= linear.MAX_GRAM_SAMPLES

    def fit_exact(self, data: TrainingSet) -> HeadSolution:
        gram_provider, rows, weights, labels, clusters, seed, _ = data
        class_sizes, representatives = np.bincount(labels), find_first_indices(clusters)
        gram = gram_provider.submit_gram(rows, weights)
        with gram_provider.runner.open_stage(linear.TRAINING_CAPTION) as executor:
            dual = self.fit(gram, labels, seed, executor)
            if not is_imbalanced(class_sizes) or len(representatives) <= len(class_sizes):
                return HeadSolution(self, dual)
            held_out = _cross_validate(self, gram, labels, representatives, seed, executor)
        # Fewer or smaller folds suffice for the correction, but would underestimate the accuracy.
        if held_out.validation_scheme == f"{_MAX_FOLD_COUNT} folds" and len(representatives) == len(
            rows
        ):
            dual = dual._replace(held_out=held_out)
        return HeadSolution(self, dual, held_out)

    def get_solver_settings(
        self, sample_count: int, class_count: int, strategy: SolverStrategy
    ) -> SolverSettings:
        # An SVM's tolerance is too tight for factors quantized to one digit.
        return SolverSettings(linear.SVM_PASS_COUNT, linear.SVM_LANDMARK_COUNT, digit_count=2)

    def estimate_exact_cost(self, sample_count: int, class_count: int) -> TrainingCost:
        score_bytes, seconds = (
            4 * sample_count * class_count,
            class_count * sample_count**2 / _STEPS_PER_SECOND,
        )
        return TrainingCost(2 * score_bytes, 8 * sample_count**2 + score_bytes, seconds=seconds)

    def estimate_iterative_cost(
        self, sample_count: int, class_count: int, solver_cost: TrainingCost
    ) -> TrainingCost:
        preconditioner_size = class_count * linear.SVM_LANDMARK_COUNT**2
        return solver_cost._replace(
            client_bytes=solver_cost.client_bytes + 24 * preconditioner_size,
            worker_bytes=solver_cost.worker_bytes + 40 * preconditioner_size,
            disk_bytes=linear.SVM_PASS_COUNT // 2 * 4 * sample_count * class_count,
        )


@dataclass(frozen=True)
class Svm(SvmHead):
    """One-vs-rest SVMs. Each minimizes `½‖w‖² + ½b² + C Σ loss(y (w'x + b))`, as in LIBLINEAR."""

    version: ClassVar[int] = 3

    C: SvmCost = 5.0
    squared: bool = True  # whether the hinge loss is squared
    # The kernel of the Gram matrix that is passed to `fit`.
    kernel: Literal["linear", "intersection"] = "linear"

    def check_size(self, sample_count: int, feature_count: int) -> None:
        if self.kernel == "intersection" and sample_count > MAX_INTERSECTION_SAMPLES:
            raise InputError(
                f"The intersection kernel takes at most {MAX_INTERSECTION_SAMPLES:,} training "
                f"images, as its model holds them all, and was given {sample_count:,}. Use a "
                "linear method, such as 'residual' or 'llc'."
            )

    def fit(
        self,
        gram: Array | TaskFuture[Array],
        labels: Array,
        seed: int = 0,
        executor: Executor = SERIAL_EXECUTOR,
    ) -> DualModel:
        class_batches = split_into_batches(np.arange(labels.max() + 1), _CLASSES_PER_TASK)
        coefficient_batches = list(
            executor(
                bind_arguments(train_svm, self, gram, labels),
                class_batches,
                has_large_arguments=True,
            )
        )
        coefficients = np.concatenate(coefficient_batches).T
        return DualModel(np.ascontiguousarray(coefficients), coefficients.sum(axis=0))

    def fit_iterative(
        self, solver: CgSolver, labels: Array, held_out_mask: Array, seed: int
    ) -> HeadSolution:
        with solver.runner.open_iterative_stage(linear.TRAINING_CAPTION, linear.SVM_PASS_COUNT):
            return HeadSolution(self, self.run_solver(solver, labels, held_out_mask))

    def run_solver(self, solver: CgSolver, labels: Array, held_out_mask: Array) -> DualModel:
        """Fit as `fit_iterative` does, within a progress stage that the caller has opened."""
        return iterative.fit_svm(solver, labels, held_out_mask, self.C, self.squared)


def _cross_validate(
    classifier: SvmHead,
    gram: Array | TaskFuture[Array],
    labels: Array,
    indices: Array,
    seed: int,
    executor: Executor,
) -> HeldOutScores:
    """Cross-validate on the samples at `indices`. Classes of one sample are never held out."""
    fold_labels = labels[indices]
    class_sizes = np.bincount(fold_labels)
    min_class_size = int(class_sizes[class_sizes > 1].min())
    fold_count = min(_MAX_FOLD_COUNT, min_class_size)
    ranks = rank_in_class(fold_labels, np.random.default_rng(seed))
    folds = np.where(class_sizes[fold_labels] > 1, ranks % fold_count, -1)
    used_fold_count = min(fold_count, -(-_MIN_HELD_OUT_PER_CLASS * fold_count // min_class_size))
    test_folds, scores = [indices[folds == fold_index] for fold_index in range(used_fold_count)], []
    for fold_index, test_rows in enumerate(test_folds):
        train_rows = indices[folds != fold_index]
        dual = classifier.fit(
            executor.submit(extract_submatrix, gram, train_rows, train_rows),
            labels[train_rows],
            seed,
            executor,
        )
        scores.append(executor.submit(score_fold, dual, gram, test_rows, train_rows).result())
    validation_scheme = f"{used_fold_count} of {fold_count} folds".removeprefix(f"{fold_count} of ")
    return HeldOutScores(np.concatenate(test_folds), np.concatenate(scores), validation_scheme)


def score_fold(dual: DualModel, gram: Array, test_rows: Array, train_rows: Array) -> Array:
    return dual.compute_scores(extract_submatrix(gram, test_rows, train_rows))


def train_svm(svm: Svm, gram: Array, labels: Array, class_indices: Array) -> Array:
    """Return the (class, sample) signed dual coefficients of the SVMs of `class_indices`."""
    diagonal, max_coefficient = (0.5 / svm.C, np.inf) if svm.squared else (0.0, float(svm.C))
    gram = np.ascontiguousarray(gram, np.float32)
    signs = np.where(labels == class_indices[:, None], 1.0, -1.0)
    return np.stack([_train_binary_svm(gram, row, diagonal, max_coefficient) for row in signs])


def _train_binary_svm(gram: Array, signs: Array, diagonal: float, max_coefficient: float) -> Array:
    sample_count = len(signs)
    lower_bounds, upper_bounds = (
        np.where(signs > 0, 0.0, -max_coefficient),
        np.where(signs > 0, max_coefficient, 0.0),
    )
    beta, gradient = np.zeros(sample_count), np.zeros(round_up(sample_count), np.float32)
    gradient[:sample_count] = -signs
    # Additive masks: 0 where a coordinate can move in that direction, and -inf elsewhere.
    increase_mask, decrease_mask = np.full((2, len(gradient)), -np.inf, np.float32)
    increase_mask[:sample_count][signs > 0] = decrease_mask[:sample_count][signs < 0] = 0
    _run_coordinate_descent(
        gram, diagonal, lower_bounds, upper_bounds, beta, gradient, increase_mask, decrease_mask
    )
    return beta.astype(np.float32)


@kernel
def _run_coordinate_descent(
    gram: Array,
    diagonal: float,
    lower_bounds: Array,
    upper_bounds: Array,
    beta: Array,
    gradient: Array,
    increase_mask: Array,
    decrease_mask: Array,
) -> None:
    """Minimize `½ β'(K + 1 + diagonal I) β − y'β` in place, within the bounds on β.

    Image features are strongly correlated, so a step in one coordinate shifts every margin, and the
    next step undoes that. Increasing one coordinate while decreasing another cancels the shift, and
    takes about 1% of the steps.
    """
    sample_count = len(beta)
    for _ in range(MAX_STEPS_PER_SAMPLE * sample_count):
        i, violation_i = _find_steepest_coordinate(gradient, -1.0, increase_mask)
        j, violation_j = _find_steepest_coordinate(gradient, 1.0, decrease_mask)
        if not max(violation_i, violation_j) > GRADIENT_TOLERANCE:
            break
        i, j = min(i, sample_count - 1), min(j, sample_count - 1)
        ii, jj, ij = gram[i, i] + 1 + diagonal, gram[j, j] + 1 + diagonal, gram[i, j] + 1
        step_i = step_j = 0.0
        if i != j and violation_i + violation_j > 0:
            step_i = min(
                (violation_i + violation_j) / max(ii + jj - 2 * ij, 1e-9),
                upper_bounds[i] - beta[i],
                beta[j] - lower_bounds[j],
            )
            step_j = -step_i
        # The sum of β is unconstrained, so each coordinate then also takes an individual step.
        step_i -= (gradient[i] + ii * step_i + ij * step_j) / ii
        step_i = min(max(step_i, lower_bounds[i] - beta[i]), upper_bounds[i] - beta[i])
        if i != j:
            step_j -= (gradient[j] + ij * step_i + jj * step_j) / jj
            step_j = min(max(step_j, lower_bounds[j] - beta[j]), upper_bounds[j] - beta[j])
        a, b, row_i, row_j = np.float32(step_i), np.float32(step_j), gram[i], gram[j]
        bias_step = np.float32(step_i + step_j)
        for k in range(sample_count):
            gradient[k] += a * row_i[k] + b * row_j[k] + bias_step
        for k, step in ((i, step_i), (j, step_j)):
            beta[k] += step
            gradient[k] += diagonal * step
            increase_mask[k] = 0 if beta[k] < upper_bounds[k] - 1e-12 else -np.inf
            decrease_mask[k] = 0 if beta[k] > lower_bounds[k] + 1e-12 else -np.inf


@inline_kernel
def _find_steepest_coordinate(
    gradient: Array, sign: float, additive_mask: Array
) -> tuple[int, float]:
    """Return the index and value of the maximum of `sign * gradient` among unmasked coordinates."""
    lane_maxima = load_vector(gradient, 0, LANES) * sign + load_vector(additive_mask, 0, LANES)
    for start in range(LANES, len(gradient), LANES):
        lane_maxima = maximum(
            lane_maxima,
            load_vector(gradient, start, LANES) * sign + load_vector(additive_mask, start, LANES),
        )
    max_value = reduce_max(lane_maxima)
    for index in range(find_first_equal(lane_maxima, max_value) % LANES, len(gradient), LANES):
        if np.float32(sign) * gradient[index] + additive_mask[index] == max_value:
            return index, max_value
    return 0, max_value
