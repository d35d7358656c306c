"""Hold-out sets that keep groups of correlated samples whole.

In every function, `labels` and `groups` are non-negative integer arrays of shape (sample,).
"""

import numpy as np

from dsc.classifiers.dual import rank_in_class, renumber_labels
from dsc.indexing import find_first_indices
from dsc.types import Array


def count_groups_per_class(labels: Array, groups: Array) -> Array:
    """Return the (class,) number of groups that have a sample of each class."""
    return np.bincount(labels[find_first_indices(groups, labels)])


def count_siblings(labels: Array, groups: Array) -> Array:
    """Return the (sample,) number of other samples with the same label and the same group."""
    pair_ids = renumber_labels(groups.astype(np.int64) * (labels.max() + 1) + labels)
    return np.bincount(pair_ids)[pair_ids] - 1


def split_confined_classes(labels: Array, groups: Array, clusters: Array | None = None) -> Array:
    """Return group ids from 0, such that holding out any one group leaves every class to train.

    A class that lies within one group leaves it, and is divided into its `clusters`: by default,
    into single samples.
    """
    clusters = np.arange(len(labels)) if clusters is None else clusters
    is_confined = count_groups_per_class(labels, groups)[labels] == 1
    return renumber_labels(np.where(is_confined, groups.max() + 1 + clusters, groups))


def assign_folds(labels: Array, groups: Array, fold_count: int, rng: np.random.Generator) -> Array:
    """Return each sample's fold index, assigning groups round-robin, continuing across classes.

    A group with several classes is stratified by its rarest class, which most needs to be
    distributed over the folds.
    """
    by_rarity = np.argsort(np.bincount(labels)[labels], kind="stable")
    group_ids, first_indices = np.unique(groups[by_rarity], return_index=True)
    group_labels = labels[by_rarity[first_indices]]
    order = np.lexsort((rank_in_class(group_labels, rng), group_labels))
    fold_indices = np.empty(len(group_ids), int)
    fold_indices[order] = np.arange(len(group_ids)) % fold_count
    return fold_indices[np.searchsorted(group_ids, groups)]


def list_members_by_size(groups: Array) -> list[Array]:
    """Return a (group, member) array of sample indices for each group size above 1."""
    sizes = np.bincount(groups)[groups]
    order = np.lexsort((groups, sizes))
    return [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes[sizes > 1])]
