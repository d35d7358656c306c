"""The protocol of classifier heads, and the training procedure that all linear heads share.

The pipeline stages and the scikit-learn estimators both call `train_head`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from dsc.classifiers import iterative
from dsc.classifiers.class_imbalance import fit_correction
from dsc.classifiers.dual import DualModel, HeldOutScores, renumber_labels
from dsc.classifiers.groups import split_confined_classes
from dsc.classifiers.solver.conjugate_gradient import CgSolver
from dsc.classifiers.solver.grams import GramProvider, KernelName
from dsc.classifiers.solver.operators import (
    DenseGramOperator,
    MatrixFreeOperator,
    compute_primal_scores,
    compute_primal_weights,
)
from dsc.features.blocks import FeatureBlock
from dsc.types import Array

SolverStrategy = Literal["exact", "bands", "passes"]

MAX_EXACT_RIDGE_SAMPLES = 5_000  # factorization takes cubic time
MAX_GRAM_SAMPLES = 20_000  # above this, no Gram matrix is formed
RIDGE_PASS_COUNT, SVM_PASS_COUNT = 14, 60  # typical values
# An SVM has one mask, and so one preconditioner, per class. It therefore uses fewer landmarks.
RIDGE_LANDMARK_COUNT, SVM_LANDMARK_COUNT = 1024, 256
# Products per second on one core: of stored features by their bits, and of floats by BLAS.
FEATURE_PRODUCT_RATE, FLOAT_PRODUCT_RATE = {2: 3.3e11, 16: 1.5e11}, 3e10
# The captions of the progress stages.
TUNING_CAPTION, TRAINING_CAPTION = "Choosing weights and ridge", "Training the classifier"
SPLITS_CAPTION, SUMMING_CAPTION = "Training on each split", "Summing the weights"
SCORING_CAPTION = "Scoring images"


class TrainingSet(NamedTuple):
    """The input of an exact solver."""

    gram_provider: GramProvider
    rows: Array  # (sample,), sorted indices into the features
    weights: Array  # (block,) kernel weights
    labels: Array  # (sample,), numbered from 0 with none absent
    clusters: Array  # (sample,) near-duplicate cluster ids, numbered from 0
    seed: int
    groups: Array | None = None  # (sample,) ids of unions of clusters, to hold out together


class HeadSolution(NamedTuple):
    """A solver's result, before the correction for class imbalance."""

    head: FixedHead  # with any hyperparameter that the solver refined
    dual: DualModel
    held_out: HeldOutScores | None = None  # to fit the correction on, instead of `dual.held_out`


class TrainedHead(NamedTuple):
    """The result of `train_head`."""

    classifier: FixedHead
    weights: Array  # (block,) kernel weights
    dual: DualModel  # its held-out rows are indices into the training rows


class SolverSettings(NamedTuple):
    """The iterative solver's configuration for a head."""

    pass_count: int  # expected
    landmark_count: int  # the rank of the Nyström preconditioner
    digit_count: int  # 8-bit digits per quantized factor in a pass


class TrainingCost(NamedTuple):
    """The estimated peak memory and disk space in bytes, and the time on one core."""

    client_bytes: int = 0
    worker_bytes: int = 0
    disk_bytes: int = 0
    seconds: float = 0.0


class ClassifierHead:
    """The pipeline's interface to a classifier. The defaults suit a scikit-learn estimator."""

    kernel: KernelName = "linear"

    def is_exact(self, sample_count: int) -> bool:
        """Return whether `sample_count` samples are fitted exactly, on their Gram matrix."""
        return False

    def count_tuning_rows(self, sample_count: int) -> int:
        """Return about how many of `sample_count` samples `select_tuning_rows` selects."""
        return 0

    def select_tuning_rows(self, labels: Array, seed: int) -> Array:
        """Return the sorted indices of the samples that hyperparameters are tuned on."""
        return np.empty(0, int)


class LinearHead(ClassifierHead, ABC):
    """A head that needs only the inner products of the features. See `train_head`."""

    @abstractmethod
    def tune_hyperparameters(
        self,
        gram_provider: GramProvider,
        rows: Array,
        labels: Array,
        seed: int,
        clusters: Array | None = None,
        prefetch_gram: bool = False,
        groups: Array | None = None,
    ) -> tuple[FixedHead, Array]:
        """Return the head to fit on the sorted `rows`, and the (block,) kernel weights.

        Of the rows that share a label and an id in `clusters`, only the first is used. With
        `prefetch_gram`, workers may start on the Gram matrix of all rows once the weights are
        known. Rows that share an id in `groups` are held out together.
        """

    @abstractmethod
    def get_expected_head(self) -> FixedHead:
        """Return the likeliest result of `tune_hyperparameters`, for cost estimates."""

    def describe_choices(
        self, trained: TrainedHead, blocks: Sequence[FeatureBlock]
    ) -> dict[str, Any]:
        """Return the tuned hyperparameters, as JSON values for a model's summary."""
        return {}


class FixedHead(LinearHead):
    """A linear head that needs no tuning, with an exact and an iterative solver."""

    has_leave_one_out_scores: ClassVar[bool] = False  # from `fit_exact`

    def tune_hyperparameters(
        self, gram_provider: GramProvider, *_: Any, **__: Any
    ) -> tuple[FixedHead, Array]:
        return self, np.ones(len(gram_provider.table.parts))

    def get_expected_head(self) -> FixedHead:
        return self

    def get_ridge(self) -> float | None:
        """Return the ridge penalty, if the head is a ridge regression."""
        return None

    @abstractmethod
    def fit_exact(self, data: TrainingSet) -> HeadSolution:
        """Fit on the Gram matrix of `data`."""

    @abstractmethod
    def fit_iterative(
        self, solver: CgSolver, labels: Array, held_out_mask: Array, seed: int
    ) -> HeadSolution:
        """Fit with `solver`. The samples in the (sample,) `held_out_mask` get held-out scores."""

    @abstractmethod
    def get_solver_settings(
        self, sample_count: int, class_count: int, strategy: SolverStrategy
    ) -> SolverSettings:
        """Return the iterative solver's settings for `sample_count` samples."""

    @abstractmethod
    def estimate_exact_cost(self, sample_count: int, class_count: int) -> TrainingCost:
        """Estimate the cost of `fit_exact` on `sample_count` samples, given the Gram matrix."""

    @abstractmethod
    def estimate_iterative_cost(
        self, sample_count: int, class_count: int, solver_cost: TrainingCost
    ) -> TrainingCost:
        """Estimate the cost of `fit_iterative`, given that of the solver's passes."""


def select_solver(classifier: LinearHead, sample_count: int, class_count: int) -> SolverStrategy:
    """Select the solver for `sample_count` samples in `class_count` classes.

    "exact" is the exact solver on the Gram matrix. The others are iterative: "bands" uses
    `DenseGramOperator`, and "passes" uses `MatrixFreeOperator`.
    """
    if classifier.is_exact(sample_count):
        return "exact"
    if sample_count > MAX_GRAM_SAMPLES:
        return "passes"
    # Compare the products per feature of an image: half a Gram matrix row, or the landmarks and the
    # passes. At these sizes, summing the primal weights' terms doubles the cost of a pass.
    matrix_free_cost = RIDGE_LANDMARK_COUNT + 2 * RIDGE_PASS_COUNT * estimate_pass_cost(class_count)
    return "bands" if sample_count / 2 < matrix_free_cost else "passes"


def estimate_pass_cost(class_count: int) -> int:
    """Return a pass's cost in Gram matrix columns: two one-digit products, and unpacking."""
    return 2 * class_count + 40


def train_head(
    classifier: LinearHead,
    gram_provider: GramProvider,
    rows: Array,
    labels: Array,
    seed: int,
    clusters: Array | None = None,
    groups: Array | None = None,
) -> TrainedHead:
    """Tune and fit `classifier`, and correct its scores for class imbalance.

    Parameters
    ----------
    classifier : LinearHead
    gram_provider : GramProvider
    rows : array of shape (sample,)
        Sorted indices into the provider's features.
    labels : array of shape (sample,)
        Consecutive class indices from 0.
    seed : int
    clusters : array of shape (sample,), optional
        Rows that share a label and a cluster id are near-duplicates. All are trained on, but they
        are held out together.
    groups : array of shape (sample,), optional
        The ids of correlated rows, such as one patient's, which include whole clusters. Tuning
        holds out whole groups.
    """
    if clusters is None:
        clusters = np.arange(len(rows))
    clusters = renumber_labels(clusters * (labels.max() + 1) + labels)
    if groups is not None:
        groups = split_confined_classes(labels, groups, clusters)
    sample_count, class_count = len(rows), labels.max() + 1
    if classifier.count_tuning_rows(sample_count) == sample_count:
        gram_provider = gram_provider.with_cached_rows(rows)
    prefetch_gram = select_solver(classifier, sample_count, class_count) == "bands"
    head, weights = classifier.tune_hyperparameters(
        gram_provider, rows, labels, seed, clusters, prefetch_gram, groups
    )
    if select_solver(head, sample_count, class_count) == "exact":
        data = TrainingSet(gram_provider, rows, weights, labels, clusters, seed, groups)
        solution = head.fit_exact(data)
    else:
        held_out_mask = iterative.select_held_out_groups(labels, clusters, groups, seed)
        solver = create_solver(head, gram_provider, rows, weights, class_count)
        solution = head.fit_iterative(solver, labels, held_out_mask, seed)
    dual = solution.dual
    if held_out := solution.held_out or dual.held_out:
        correction = fit_correction(held_out.scores, labels[held_out.rows], np.bincount(labels))
        dual = correction.apply_to_dual(dual)
    return TrainedHead(solution.head, weights, dual)


def compute_feature_weights(
    trained: TrainedHead, gram_provider: GramProvider, rows: Array
) -> Array:
    """Return the (feature, class) weights W, for scores of `features @ W + trained.dual.bias`."""
    coefficients = trained.dual.coefficients.astype(np.float32)
    with gram_provider.runner.open_stage(SUMMING_CAPTION) as executor:
        return compute_primal_weights(
            executor, gram_provider.table, rows, trained.weights, coefficients
        )


def score_test_rows(
    trained: TrainedHead, gram_provider: GramProvider, rows: Array, test_rows: Array
) -> Array:
    """Return the (test row, class) scores of a linear-kernel head that was trained on `rows`."""
    coefficients = trained.dual.coefficients.astype(np.float32)
    with gram_provider.runner.open_stage(SCORING_CAPTION) as executor:
        scores = compute_primal_scores(
            executor, gram_provider.table, rows, trained.weights, coefficients, test_rows
        )
    return scores + trained.dual.bias.astype(np.float32)


def create_solver(
    head: FixedHead, gram_provider: GramProvider, rows: Array, weights: Array, class_count: int
) -> CgSolver:
    """Create the iterative solver for `head`, for about `class_count` columns of targets."""
    strategy = select_solver(head, len(rows), class_count)
    settings = head.get_solver_settings(len(rows), class_count, strategy)
    operator: DenseGramOperator | MatrixFreeOperator
    if strategy == "bands":
        operator = DenseGramOperator(gram_provider, rows, weights)
    else:
        operator = MatrixFreeOperator(
            gram_provider, rows, weights, class_count, digit_count=settings.digit_count
        )
    return CgSolver(gram_provider, rows, weights, operator, settings.landmark_count)
