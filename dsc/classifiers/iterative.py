"""Iterative ridge regression and SVMs, for more images than the exact solvers accept.

The objectives are the same. Some rows are first held out, to select the ridge penalty and calibrate
the scores. The solver is then warm-started on all rows.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dsc.classifiers.class_imbalance import compute_class_scales, compute_corrected_loss
from dsc.classifiers.dual import DualModel, HeldOutScores, compute_balanced_quotas, rank_in_class
from dsc.classifiers.groups import assign_folds
from dsc.classifiers.solver.conjugate_gradient import CgSolver, MaskedSystem, get_dual
from dsc.classifiers.solver.newton import fit_svms
from dsc.classifiers.solver.ridge_path import solve_ridge_path
from dsc.classifiers.solver.shards import Sharded
from dsc.indexing import find_first_indices
from dsc.types import Array

HELD_OUT_ROW_COUNT = 3000  # or ten per class, if that is more
_MAX_GROUP_SHARE = 1 / 3  # of the held-out rows
RIDGE_BOUNDS = 2e-3, 50.0  # the search interval
_RIDGE_STEP_FACTOR = 3.0
# Multiples of a ridge penalty that are evaluated from the same passes.
_RIDGE_PATH_FACTORS = _RIDGE_STEP_FACTOR ** np.linspace(-1, 1, 5)
# A larger ridge converges sooner, which lowers its loss by about this power of the ridges' ratio.
_CONVERGENCE_BIAS_EXPONENT = 0.035
_MIN_RELATIVE_GAIN = 0.005  # below this, two log-losses count as equal
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 0.08, 0.05  # for the ridge search, and the final system


def select_held_out_rows(labels: Array, seed: int) -> Array:
    """Return a (row,) mask of up to a fifth of each class, and at least one of any that has two."""
    class_sizes = np.bincount(labels)
    max_counts = np.where(class_sizes > 1, np.maximum(class_sizes // 5, 1), 0)
    quotas = (
        compute_balanced_quotas(max_counts, max(HELD_OUT_ROW_COUNT, 10 * len(class_sizes)))
        if max_counts.any()
        else max_counts
    )
    return rank_in_class(labels, np.random.default_rng(seed)) < quotas[labels]


def select_held_out_groups(
    labels: Array, clusters: Array, groups: Array | None, seed: int
) -> Array:
    """Return a (row,) mask of whole `groups` to hold out, or else of whole `clusters`.

    Groups are not used if they leave a class without training rows, or if one dominates the
    held-out rows: the correction for class imbalance would then be fitted to that group.
    """
    if groups is not None:
        class_count = labels.max() + 1
        fold_count = max(5, len(labels) // max(HELD_OUT_ROW_COUNT, 10 * class_count))
        mask = assign_folds(labels, groups, fold_count, np.random.default_rng(seed)) == 0
        is_diverse = np.bincount(groups[mask]).max() <= _MAX_GROUP_SHARE * mask.sum()
        if is_diverse and len(np.unique(labels[~mask])) == class_count:
            return mask
    representatives = find_first_indices(clusters)
    is_held_out = select_held_out_rows(labels[representatives], seed)
    return np.isin(clusters, clusters[representatives[is_held_out]])


def search_ridge[T](
    initial_ridge: float, evaluate: Callable[[float, T | None], tuple[float, T]]
) -> tuple[float, T]:
    """Search geometrically from `initial_ridge` while the loss decreases significantly.

    `evaluate(ridge, best_fit)` returns a loss and a fit. Larger ridges are tried first, because
    they converge faster. Returns the best ridge and its fit.
    """
    ridge, (loss, best_fit) = initial_ridge, evaluate(initial_ridge, None)
    for factor in (_RIDGE_STEP_FACTOR, 1 / _RIDGE_STEP_FACTOR):
        while RIDGE_BOUNDS[0] <= ridge * factor <= RIDGE_BOUNDS[1]:
            candidate_loss, candidate_fit = evaluate(ridge * factor, best_fit)
            if candidate_loss > loss * (1 + _MIN_RELATIVE_GAIN):
                break
            if candidate_loss > loss * (1 - _MIN_RELATIVE_GAIN):  # the minimum lies between the two
                return (
                    (ridge, best_fit) if loss <= candidate_loss else (ridge * factor, candidate_fit)
                )
            ridge, loss, best_fit = ridge * factor, candidate_loss, candidate_fit
        if ridge != initial_ridge:
            break
    return ridge, best_fit


def fit_ridge(solver: CgSolver, labels: Array, held_out_mask: Array) -> tuple[float, DualModel]:
    """Return the best ridge penalty, and the equivalent of `tuning.fit_balanced_ridge` with it."""
    class_sizes, train_class_sizes = np.bincount(labels), np.bincount(labels[~held_out_mask])
    initial_system = _create_sharded_system(
        solver, labels, ~held_out_mask, 1, train_class_sizes / train_class_sizes.sum()
    )
    # An empirical fit, on photographs, of how the best ridge grows with the number of images.
    ridge, held_out = float(np.clip(len(labels) ** 0.5 / 300, 0.15, 2)), None
    full_system = _create_sharded_system(
        solver, labels, np.ones_like(held_out_mask), 1, class_sizes / len(labels)
    )
    if held_out_mask.any():
        solver.prefetch_preconditioner(initial_system, "held")
        solver.prefetch_preconditioner(full_system, "all")
        ridge, initial_system, scores = _search_ridge_path(
            solver, initial_system, ridge, labels, held_out_mask
        )
        held_out = _create_held_out_scores(held_out_mask, scores)
    full_system = solver.shards.map_shards(apply_warm_start, full_system, initial_system)
    system, converged = solver.solve_system(full_system, ridge, _FINAL_TOLERANCE, "all")
    _warn_unless_converged(solver, converged, "a ridge")
    return ridge, _create_dual_model(
        solver.shards.gather_rows(get_dual, system) * _compute_score_scales(class_sizes), held_out
    )


def _search_ridge_path(
    solver: CgSolver,
    system: Sharded[MaskedSystem],
    ridge: float,
    labels: Array,
    held_out_mask: Array,
) -> tuple[float, Sharded[MaskedSystem], Array]:
    """Return the ridge of minimum held-out loss, the last solved system, and held-out scores."""
    compute_loss = partial(
        compute_corrected_loss, labels=labels[held_out_mask], class_sizes=np.bincount(labels)
    )
    initial_ridge, scales = ridge, _compute_score_scales(np.bincount(labels[~held_out_mask]))
    while True:
        ridges = np.unique(np.clip(ridge * _RIDGE_PATH_FACTORS, *RIDGE_BOUNDS))
        system, converged, scores = solve_ridge_path(
            solver, system, ridge, _SEARCH_TOLERANCE, ridges
        )
        _warn_unless_converged(solver, converged, "the held-out scores")
        losses = np.array(list(solver.runner.executor(compute_loss, list(scores * scales))))
        losses *= np.maximum(ridges / ridge, 1) ** _CONVERGENCE_BIAS_EXPONENT
        best_index, solved_index = losses.argmin(), np.abs(ridges - ridge).argmin()
        # The losses of smaller ridges are overestimated, so any gain there continues the search.
        should_decrease, should_increase = (
            best_index < solved_index and ridge <= initial_ridge,
            best_index == len(ridges) - 1 and ridge >= initial_ridge,
        )
        ridge = float(ridges[best_index])
        if not (should_decrease or should_increase) or losses[best_index] >= losses[
            solved_index
        ] * (1 - _MIN_RELATIVE_GAIN):
            return ridge, system, scores[best_index] * scales


def fit_svm(
    solver: CgSolver, labels: Array, held_out_mask: Array, C: float, squared: bool
) -> DualModel:
    """Return the iterative equivalent of `Svm.fit`, with held-out scores for `held_out_mask`."""
    ones, held_out = np.ones(labels.max() + 1), None
    system = _create_sharded_system(solver, labels, ~held_out_mask, 2, ones)
    system, converged = fit_svms(solver, system, C, squared)
    if held_out_mask.any():
        held_out = _create_held_out_scores(
            held_out_mask, solver.shards.gather_rows(get_held_out_scores, system)
        )
        full_system = solver.shards.map_shards(
            apply_warm_start,
            _create_sharded_system(solver, labels, np.ones_like(held_out_mask), 2, ones),
            system,
        )
        system, converged = fit_svms(solver, full_system, C, squared)
    _warn_unless_converged(solver, converged, f"an SVM with C={C:g}")
    return _create_dual_model(solver.shards.gather_rows(get_dual, system), held_out)


class OutOfFoldScorer:
    """Out-of-fold ridge predictions for every row. All folds share the solver's passes.

    `folds` holds each row's fold index from 0. Each call is warm-started from the previous one.
    """

    def __init__(self, solver: CgSolver, folds: Array) -> None:
        self._solver = solver
        self._train_masks = solver.shards.split_rows(folds[:, None] != np.arange(folds.max() + 1))
        self._previous_system: Sharded[MaskedSystem] | None = None

    def __call__(self, targets: Array, ridge: float) -> Array:
        """Return out-of-fold predictions of the centred (row, output) `targets`."""
        solver, shards = self._solver, self._solver.shards
        with solver.runner.open_iterative_stage("Scoring held-out images", 10):
            system = shards.map_shards(
                create_fold_system, shards.split_rows(targets), self._train_masks
            )
            if self._previous_system:
                system = shards.map_shards(apply_warm_start, system, self._previous_system)
            self._previous_system, converged = solver.solve_system(
                system, ridge, _FINAL_TOLERANCE, self._train_masks.key or "folds"
            )
            _warn_unless_converged(solver, converged, "the held-out scores")
            return shards.gather_rows(get_held_out_scores, self._previous_system)


def _create_sharded_system(
    solver: CgSolver, labels: Array, train_mask: Array, indicator_scale: float, offsets: Array
) -> Sharded[MaskedSystem]:
    """Create a system whose targets are `indicator_scale * class_indicator - offsets`."""
    shards = solver.shards
    return shards.map_shards(
        create_class_system,
        shards.split_rows(labels),
        shards.split_rows(train_mask),
        indicator_scale,
        offsets,
    )


def create_class_system(
    labels: Array, train_mask: Array, indicator_scale: float, offsets: Array
) -> MaskedSystem:
    targets = indicator_scale * (labels[:, None] == np.arange(len(offsets))) - offsets
    return MaskedSystem.from_targets(targets.astype(np.float32), train_mask[:, None])


def create_fold_system(targets: Array, train_masks: Array) -> MaskedSystem:
    """Create a system that repeats `targets` once for each of the (row, fold) `train_masks`."""
    return MaskedSystem.from_targets(
        np.tile(targets.astype(np.float32), train_masks.shape[1]), train_masks
    )


def apply_warm_start(system: MaskedSystem, previous_system: MaskedSystem) -> MaskedSystem:
    return system._replace(dual=previous_system.dual, scores=previous_system.scores)


def get_held_out_scores(system: MaskedSystem) -> Array:
    """Return the scores of the rows that a mask excludes, in that mask's columns."""
    return system.scores.reshape(*system.free.shape, -1)[~system.free]


def _compute_score_scales(class_sizes: Array) -> Array:
    return compute_class_scales(class_sizes, class_sizes.sum()).astype(np.float32)


def _create_held_out_scores(held_out_mask: Array, scores: Array) -> HeldOutScores:
    return HeldOutScores(np.flatnonzero(held_out_mask), scores, "held-out images")


def _create_dual_model(coefficients: Array, held_out: HeldOutScores | None) -> DualModel:
    return DualModel(coefficients, coefficients.sum(axis=0, dtype=np.float64), held_out)


def _warn_unless_converged(solver: CgSolver, converged: bool, problem_description: str) -> None:
    if not converged:
        solver.runner.warn(
            f"The solver reached its limit of passes before {problem_description} had converged, "
            "so the result may be less accurate than it could be."
        )
