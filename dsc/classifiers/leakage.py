"""Detection of leakage: an accuracy that relies on training samples of the test sample's group.

Holding out a group also shrinks the training set. The test therefore compares it with holding out
random groups of the same sizes and classes. One ridge regression gives both in closed form.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsc.classifiers import linear
from dsc.classifiers.adaptive import sample_balanced_subset
from dsc.classifiers.balanced_ridge import BalancedRidge
from dsc.classifiers.calibration import compute_balanced_weights
from dsc.classifiers.class_imbalance import fit_correction
from dsc.classifiers.dual import renumber_labels
from dsc.classifiers.groups import count_siblings, split_confined_classes
from dsc.classifiers.iterative import OutOfFoldScorer
from dsc.classifiers.metrics import passes_sign_test
from dsc.classifiers.solver.grams import GramProvider
from dsc.types import Array
lazy from dsc.classifiers import tuning
lazy from dsc.classifiers.ridge import KernelRidgeFit, fit_kernel_ridge

VERSION = 1  # of `find_leakages`, whose result is cached
MIN_SIBLING_FRACTION = 0.05  # of the samples, which must share their group and class with another
MAX_GROUP_SHARE = 0.75  # of a class that spans several groups
MIN_ACCURACY_DROP = 0.01
_Z_THRESHOLD = 2.5
_SAMPLE_SIZE_BOUNDS = 1024, 2048
# The fraction of the samples with siblings that must still have one in the shared subset.
_MIN_SIBLING_RETENTION = 0.8


class Leakage(NamedTuple):
    """The balanced accuracy of a ridge regression on a subset, with two kinds of held-out group."""

    grouping_index: int
    grouped_accuracy: float
    shuffled_accuracy: float  # with random groups of the same sizes and classes

    @property
    def accuracy_drop(self) -> float:
        return self.shuffled_accuracy - self.grouped_accuracy


def is_plausible_grouping(labels: Array, groups: Array) -> bool:
    """Return whether `groups` repeat within classes, and most classes span several of them.

    Both arrays have shape (sample,). Groups that only restate the label fail the second condition.
    """
    sibling_counts, class_sizes = count_siblings(labels, groups), np.bincount(labels)
    largest_sizes = np.zeros_like(class_sizes)
    np.maximum.at(largest_sizes, labels, sibling_counts + 1)
    is_spread = (largest_sizes <= MAX_GROUP_SHARE * class_sizes)[class_sizes > 0]
    return bool(np.mean(sibling_counts > 0) >= MIN_SIBLING_FRACTION and is_spread.mean() > 0.5)


def find_leakages(
    gram_provider: GramProvider,
    rows: Array,
    weights: Array,
    labels: Array,
    groupings: Sequence[Array],
    seed: int,
) -> list[Leakage]:
    """Return the result of each grouping that significantly lowers the accuracy when held out.

    Parameters
    ----------
    gram_provider : GramProvider
    rows : array of shape (sample,)
        Sorted indices into the provider's features, with no near-duplicates among them.
    weights : array of shape (block,)
        The kernel weights.
    labels : array of shape (sample,)
    groupings : sequence of arrays of shape (sample,)
        The group ids of each candidate.
    seed : int
    """

    def fit_subset(indices: Array) -> KernelRidgeFit:
        kernel = gram_provider.compute_weighted_gram(rows[indices], rows[indices], weights)
        kernel /= kernel.diagonal().mean() or 1
        subset_labels = renumber_labels(labels[indices])
        targets = np.eye(subset_labels.max() + 1)[subset_labels]
        return fit_kernel_ridge(kernel + 1, targets, tuning.DEFAULT_RIDGE)

    rng, size = np.random.default_rng(seed), int(np.clip(len(rows) // 4, *_SAMPLE_SIZE_BOUNDS))
    shared_indices, shared_fit, leakages = sample_balanced_subset(labels, size, rng), None, []
    for grouping_index, groups in enumerate(groupings):
        indices = _select_subset(labels, groups, shared_indices, rng)
        if indices is shared_indices:
            fit = shared_fit = shared_fit or fit_subset(indices)
        else:
            fit = fit_subset(indices)
        if accuracies := _compare_with_shuffled(fit, labels[indices], groups[indices], rng):
            leakages.append(Leakage(grouping_index, *accuracies))
    return leakages


def _select_subset(
    labels: Array, groups: Array, shared_indices: Array, rng: np.random.Generator
) -> Array:
    """Return `shared_indices`, or as many indices of whole groups if those lack siblings."""
    shared_fraction = np.mean(count_siblings(labels[shared_indices], groups[shared_indices]) > 0)
    if shared_fraction >= _MIN_SIBLING_RETENTION * np.mean(count_siblings(labels, groups) > 0):
        return shared_indices
    indices = np.flatnonzero(np.isin(labels, labels[shared_indices]))
    order = np.argsort(rng.permutation(groups.max() + 1)[groups[indices]], kind="stable")
    return np.sort(indices[order[: len(shared_indices)]])


def _compare_with_shuffled(
    fit: KernelRidgeFit, labels: Array, groups: Array, rng: np.random.Generator
) -> tuple[float, float] | None:
    """Return the accuracies with `groups` and with shuffled ones, if the first is clearly lower."""
    labels = renumber_labels(labels)
    groups = split_confined_classes(labels, groups)
    shuffled_groups = np.empty_like(groups)
    shuffled_groups[np.lexsort((rng.random(len(labels)), labels))] = groups[np.argsort(labels)]
    scores = [tuning.hold_out_groups(fit, labels, ids).scores for ids in (groups, shuffled_groups)]
    weights = compute_balanced_weights(labels)
    grouped, shuffled = (
        float(np.average(values.argmax(axis=1) == labels, weights=weights)) for values in scores
    )
    is_significant = passes_sign_test(scores[1], scores[0], labels, weights, _Z_THRESHOLD)
    is_clear = is_significant and shuffled - grouped >= MIN_ACCURACY_DROP
    return (grouped, shuffled) if is_clear else None


def score_folds(
    head: BalancedRidge,
    gram_provider: GramProvider,
    rows: Array,
    weights: Array,
    labels: Array,
    folds: Array,
) -> Array:
    """Cross-validate a tuned ridge, at about the cost of one fit.

    Parameters
    ----------
    head : BalancedRidge
    gram_provider, rows, weights, labels
        As in `linear.TrainingSet`.
    folds : array of shape (sample,)
        Each sample's fold index from 0, or -1 if it trains in every fold.

    Returns
    -------
    array of shape (tested sample, class)
        The out-of-fold scores of the samples with `folds >= 0`.
    """
    is_tested, class_sizes = folds >= 0, np.bincount(labels)
    if head.is_exact(len(rows)):
        gram = gram_provider.compute_weighted_gram(rows, rows, weights)
        groups = np.where(is_tested, folds, folds.max() + 1 + np.arange(len(rows)))
        dual = tuning.fit_balanced_ridge(gram, labels, head.ridge, head.sharpening, groups)
        assert dual.held_out
        scores = dual.held_out.scores[is_tested]
    else:
        targets, class_fractions = np.eye(len(class_sizes))[labels], class_sizes / len(labels)
        fold_class_sizes = np.zeros((folds.max() + 1, len(class_sizes)))
        np.add.at(fold_class_sizes, (folds[is_tested], labels[is_tested]), 1)
        solver = linear.create_solver(head, gram_provider, rows, weights, fold_class_sizes.size)
        predicted = OutOfFoldScorer(solver, folds)(targets - class_fractions, head.ridge)
        scores = tuning.convert_to_scores(
            predicted + class_fractions, class_sizes - fold_class_sizes[folds[is_tested]]
        )[0]
    return fit_correction(scores, labels[is_tested], class_sizes)(scores)
