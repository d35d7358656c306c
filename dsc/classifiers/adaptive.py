"""The default classifier: kernel ridge regression with self-tuned hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from dsc.classifiers import linear
from dsc.classifiers.balanced_ridge import MAX_TUNING_SAMPLES, BalancedRidge
from dsc.classifiers.calibration import compute_balanced_weights
from dsc.classifiers.class_imbalance import fit_correction
from dsc.classifiers.dual import (
    compute_balanced_quotas,
    extract_submatrix,
    rank_in_class,
    renumber_labels,
    sample_by_class,
)
from dsc.classifiers.groups import assign_folds, split_confined_classes
from dsc.classifiers.joint_spaces import JointSpaces
from dsc.classifiers.linear import (
    FixedHead,
    LinearHead,
    TrainedHead,
)
from dsc.classifiers.metrics import passes_sign_test
from dsc.classifiers.pruning import prune_components
from dsc.classifiers.rotation_invariance import (
    RotationMode,
    describe_rotation_handling,
    tune_block_weights,
)
from dsc.classifiers.solver.features import permute_in_runs
from dsc.classifiers.solver.grams import GramProvider
from dsc.features.blocks import FeatureBlock
from dsc.indexing import find_first_indices
from dsc.types import Array
lazy from dsc.classifiers.tuning import TuningResult, tune_sharpening

# Beyond `MAX_TUNING_SAMPLES`, a subset of this size tunes the kernel weights. Training then refines
# the ridge penalty.
_TUNING_SUBSET_SIZE = 2048
_TRIAL_SAMPLE_COUNT = 1500
_TRIAL_SPACE_COUNT = 10


@dataclass(frozen=True)
class AutoTunedRidge(LinearHead):
    """A head that tunes the kernel weights, and selects ridge regression or joint spaces."""

    version: ClassVar[int] = 8

    joint: Annotated[
        Literal["auto", "never", "always"],
        Field(description="whether joint spaces replace the ridge"),
    ] = "auto"
    turns: RotationMode = "auto"

    def is_exact(self, sample_count: int) -> bool:
        return BalancedRidge.is_exact(sample_count)

    def get_expected_head(self) -> FixedHead:
        # With "auto", the ridge nearly always wins. Its penalty does not affect the cost.
        return JointSpaces() if self.joint == "always" else BalancedRidge(ridge=1.0)

    def count_tuning_rows(self, sample_count: int) -> int:
        return sample_count if sample_count <= MAX_TUNING_SAMPLES else _TUNING_SUBSET_SIZE

    def select_tuning_rows(self, labels: Array, seed: int) -> Array:
        # For large sets, many samples of fewer classes are more informative than a few of each.
        if len(labels) <= MAX_TUNING_SAMPLES:
            return np.arange(len(labels))
        return sample_balanced_subset(labels, _TUNING_SUBSET_SIZE, np.random.default_rng(seed))

    def tune_hyperparameters(
        self,
        gram_provider: GramProvider,
        rows: Array,
        labels: Array,
        seed: int,
        clusters: Array | None = None,
        prefetch_gram: bool = False,
        groups: Array | None = None,
    ) -> tuple[BalancedRidge | JointSpaces, Array]:
        indices = self.select_tuning_rows(labels, seed)
        if clusters is not None:
            indices = indices[find_first_indices(clusters[indices], labels[indices])]
        block_grams, tuning_labels = (
            gram_provider.compute_block_grams(rows[indices]),
            renumber_labels(labels[indices]),
        )
        if groups is not None:
            groups = split_confined_classes(tuning_labels, groups[indices])
        blocks, runner = gram_provider.table.parts, gram_provider.runner
        with runner.open_stage(linear.TUNING_CAPTION):
            tuned = tune_block_weights(
                self.turns, blocks, block_grams, tuning_labels, runner.local_executor, groups
            )
            tuned = prune_components(tuned, blocks, block_grams, tuning_labels, groups)
            if prefetch_gram:
                gram_provider.prefetch_gram(rows, tuned.weights)
            return self.select_head(tuned, block_grams, tuning_labels, seed, groups), tuned.weights

    def describe_choices(
        self, trained: TrainedHead, blocks: Sequence[FeatureBlock]
    ) -> dict[str, Any]:
        weights = dict(zip((block.name for block in blocks), trained.weights.tolist(), strict=True))
        choices = {"classifier": repr(trained.classifier), "weights": weights}
        turns = describe_rotation_handling(blocks, trained.weights)
        return choices | {"turns": turns} if turns else choices

    def select_head(
        self,
        tuned: TuningResult,
        block_grams: Array,
        labels: Array,
        seed: int,
        groups: Array | None = None,
    ) -> BalancedRidge | JointSpaces:
        """Select the head for the (block, sample, sample) `block_grams` under `tuned.weights`."""
        weights = tuned.weights
        sharpening = tune_sharpening(block_grams, labels, tuned, groups)
        ridge_head = BalancedRidge(float(tuned.ridge), sharpening)
        if self.joint == "auto":
            rows = sample_balanced_subset(labels, _TRIAL_SAMPLE_COUNT, np.random.default_rng(seed))
            gram = sum(
                np.float32(weight) * extract_submatrix(matrix, rows, rows)
                for weight, matrix in zip(weights, block_grams)  # noqa: B905
            )
            trial_groups = None if groups is None else groups[rows]
            if _should_use_joint_spaces(
                ridge_head, np.asarray(gram), renumber_labels(labels[rows]), trial_groups, seed
            ):
                return JointSpaces()
        return JointSpaces() if self.joint == "always" else ridge_head


def sample_balanced_subset(labels: Array, size: int, rng: np.random.Generator) -> Array:
    """Return about `size` sorted indices, as class-balanced as possible.

    If ten samples per class would exceed `size`, only a random subset of the classes is used.
    """
    class_sizes = np.bincount(labels)
    class_sizes[rng.permutation(len(class_sizes))[max(size // 10, 2) :]] = 0
    order = permute_in_runs(len(labels), rng)
    return np.sort(
        order[
            rank_in_class(labels[order]) < compute_balanced_quotas(class_sizes, size)[labels[order]]
        ]
    )


def _should_use_joint_spaces(
    ridge_head: BalancedRidge, gram: Array, labels: Array, groups: Array | None, seed: int
) -> bool:
    """Return whether joint spaces beat `ridge_head` in a class-balanced sign test.

    A quarter of the samples, or of the `groups`, is held out. The simpler `ridge_head` wins ties,
    and also wins if a class has no test samples or no training samples.
    """
    rng = np.random.default_rng(seed)
    if groups is None:
        train_rows = sample_by_class(labels, 0.75, rng)
    else:
        train_rows = np.flatnonzero(assign_folds(labels, groups, 4, rng) > 0)
    test_rows = np.setdiff1d(np.arange(len(labels)), train_rows)
    test_labels, class_sizes, corrected_scores = (
        labels[test_rows],
        np.bincount(labels[train_rows], minlength=labels.max() + 1),
        [],
    )
    if len(np.unique(test_labels)) < len(class_sizes) or not class_sizes.all():
        return False
    for candidate in (ridge_head, JointSpaces(spaces=_TRIAL_SPACE_COUNT)):
        dual = candidate.fit(
            extract_submatrix(gram, train_rows, train_rows), labels[train_rows], seed
        )
        scores = dual.compute_scores(extract_submatrix(gram, test_rows, train_rows))
        corrected_scores.append(fit_correction(scores, test_labels, class_sizes)(scores))
    ridge_scores, spaces_scores = corrected_scores
    weights = compute_balanced_weights(test_labels)
    return passes_sign_test(spaces_scores, ridge_scores, test_labels, weights, z_threshold=2.5)
