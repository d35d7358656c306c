"""Train/test splits for evaluation. Near-duplicates and groups are never divided by a split."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from dsc.classifiers.dual import rank_in_class
from dsc.classifiers.groups import assign_folds, count_groups_per_class
from dsc.errors import InputError
from dsc.indexing import find_first_indices
from dsc.pipeline.stages.dataset import Dataset
from dsc.types import Array

DEFAULT_FOLD_COUNT = 5
DEFAULT_REPEAT_COUNT = 10
TARGET_HELD_OUT_IMAGE_COUNT = 3000
TARGET_HELD_OUT_GROUP_COUNT = 100


class Split(NamedTuple):
    train: Array  # sorted rows
    test: Array  # rows, deduplicated by (pixels, label)


class Splits(NamedTuple):
    splits: list[Split]
    dictionary_training_rows: Array  # the rows that train in every split
    description: str


@dataclass(frozen=True)
class SplitSpec:
    """The split options of `evaluate`. The range of each field is validated with the options."""

    train_per_class: int | None = None
    repeats: int | None = None
    folds: int | None = None
    split: Literal["random", "first"] = "random"
    given_test: bool = False

    def __post_init__(self) -> None:
        if self.folds and (self.train_per_class or self.repeats or self.given_test):
            raise InputError("--folds cannot go with --train-per-class, --repeats or --test.")
        if self.split == "first" and (not self.train_per_class or (self.repeats or 1) > 1):
            raise InputError("--split first is one split, and needs --train-per-class.")
        if self.given_test and (self.repeats or 1) > 1 and not self.train_per_class:
            raise InputError("With --test, --repeats needs --train-per-class to have a choice.")

    def make_splits(self, dataset: Dataset, seed: int, test_mask: Array | None = None) -> Splits:
        """Split the rows of `dataset`. `test_mask` (row,) marks a separate test set."""
        all_rows, cluster_ids, groups = np.arange(len(dataset)), dataset.cluster_ids, dataset.groups
        candidate_rows = all_rows if test_mask is None else np.flatnonzero(~test_mask)
        if self.split == "first":
            candidate_rows = np.array(
                sorted(
                    candidate_rows.tolist(),
                    key=lambda row: _get_filename_sort_key(dataset.path(row)),
                )
            )
        # A near-duplicate cluster is assigned whole, through its first row.
        representative_rows = candidate_rows[find_first_indices(cluster_ids[candidate_rows])]
        rng = np.random.default_rng(seed)
        train_masks, description = self._choose_train_masks(
            dataset.labels[representative_rows], groups[representative_rows], rng
        )
        if dataset.has_near_duplicates and not (self.given_test and not self.train_per_class):
            description += " (counting near-duplicates as one)"

        def select_training_rows(mask: Array) -> Array:
            return np.sort(
                candidate_rows[
                    np.isin(cluster_ids[candidate_rows], cluster_ids[representative_rows[mask]])
                ]
            )

        splits = []
        for train in map(select_training_rows, train_masks):
            excluded_rows = train if test_mask is None else candidate_rows
            test = np.flatnonzero(~np.isin(groups, groups[excluded_rows]))
            if len(test):
                splits.append(Split(train, test[dataset.find_distinct_indices(test)]))
        if splits:
            return Splits(splits, select_training_rows(np.all(train_masks, axis=0)), description)
        if self.given_test:
            raise InputError("Every test image is also a training image, or in a group with one.")
        if dataset.has_groups:
            raise InputError("No image is left to test: every group has one that trains.")
        max_class_size = np.bincount(dataset.labels[representative_rows]).max()
        raise InputError(
            f"No image is left to test: the largest class has {max_class_size} different ones."
        )

    def _choose_train_masks(
        self, labels: Array, groups: Array, rng: np.random.Generator
    ) -> tuple[list[Array], str]:
        """Return a training mask over `labels` for each split, and a description of the splits."""
        class_sizes, train_per_class = np.bincount(labels), self.train_per_class
        if self.split == "first":
            return [
                rank_in_class(labels) < train_per_class
            ], f"the first {train_per_class} of each class by name train"
        if self.given_test and not train_per_class:
            return [np.ones(len(labels), bool)], "a given test set"
        if not (train_per_class or self.repeats):
            fold_count = self.folds or DEFAULT_FOLD_COUNT
            reserved_counts = np.maximum(
                class_sizes // 10, count_groups_per_class(labels, groups) == 1
            )
            is_reserved = np.isin(
                groups, groups[_draw_reserved_mask(labels, groups, reserved_counts, rng)]
            )
            fold_indices = np.full(len(labels), -1)
            fold_indices[~is_reserved] = assign_folds(
                labels[~is_reserved], groups[~is_reserved], fold_count, rng
            )
            train_masks = [fold_indices != fold for fold in range(fold_count)]
            sizes = [int(mask.sum()) for mask in train_masks if not mask.all()] or [len(labels)]
            size_range = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
            return train_masks, (
                f"{fold_count} stratified folds with {size_range} training images each, "
                f"{is_reserved.sum():,} of them common to all folds and never tested"
            )
        repeat_count = self.repeats or DEFAULT_REPEAT_COUNT
        quota = (
            np.full(len(class_sizes), train_per_class)
            if train_per_class
            else np.maximum(class_sizes * 4 // 5, 1)
        )
        is_reserved = _draw_reserved_mask(labels, groups, quota // 4, rng)
        remaining_quota = (quota - np.bincount(labels[is_reserved], minlength=len(class_sizes)))[
            labels[~is_reserved]
        ]
        train_masks = [is_reserved.copy() for _ in range(repeat_count)]
        for mask in train_masks:
            mask[~is_reserved] = (
                _draw_grouped_ranks(labels[~is_reserved], groups[~is_reserved], rng)
                < remaining_quota
            )
        size_description = (
            f"{train_per_class} training images a class"
            if train_per_class
            else "four fifths of each class training"
        )
        if repeat_count == 1:
            return train_masks, f"1 random split with {size_description}"
        return train_masks, (
            f"{repeat_count} random splits with {size_description}; "
            f"{is_reserved.sum():,} training images are common to all splits and never tested"
        )


def make_validation_folds(dataset: Dataset, seed: int) -> list[Split]:
    """Return the folds that validate a model: enough to test the target images and groups."""
    labels, groups = dataset.labels, dataset.groups
    fold_indices = assign_folds(labels, groups, DEFAULT_FOLD_COUNT, np.random.default_rng(seed))
    # A class with one group cannot be in both the training and the test set.
    fold_indices[np.isin(groups, groups[count_groups_per_class(labels, groups)[labels] == 1])] = -1
    tested_fraction = max(
        TARGET_HELD_OUT_IMAGE_COUNT / len(labels),
        TARGET_HELD_OUT_GROUP_COUNT / np.count_nonzero(np.bincount(groups)),
    )
    fold_count = math.ceil(min(tested_fraction, 1) * DEFAULT_FOLD_COUNT)
    fold_test_rows = [np.flatnonzero(fold_indices == fold) for fold in range(fold_count)]
    return [
        Split(np.flatnonzero(fold_indices != fold), test[dataset.find_distinct_indices(test)])
        for fold, test in enumerate(fold_test_rows)
        if len(test)
    ]


def describe_validation_folds(folds: list[Split]) -> str:
    """Describe the result of `make_validation_folds`, such as "5 folds" or "2 of 5 folds"."""
    untested_rows = reduce(np.intersect1d, (fold.train for fold in folds)) if folds else ()
    is_complete = len(folds) == DEFAULT_FOLD_COUNT or not len(untested_rows)
    return f"{len(folds)} folds" if is_complete else f"{len(folds)} of {DEFAULT_FOLD_COUNT} folds"


def _get_filename_sort_key(path: str) -> tuple[str, str]:
    return path.replace("\\", "/").rpartition("/")[2], path


def _draw_grouped_ranks(labels: Array, groups: Array, rng: np.random.Generator) -> Array:
    """Rank the rows of each class from 0 in random order, keeping each group contiguous."""
    order = rng.permutation(len(labels))
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_order = np.argsort(order)[first_indices][group_indices]
    order = order[np.argsort(group_order[order], kind="stable")]
    ranks = np.empty(len(labels), int)
    ranks[order] = rank_in_class(labels[order])
    return ranks


def _draw_reserved_mask(
    labels: Array, groups: Array, quota: Array, rng: np.random.Generator
) -> Array:
    """Return a mask of `quota[class]` random rows of each class, which train in every split.

    If the quotas total less than 10, each of the largest classes reserves at least one row.
    """
    quota = quota.copy()
    if quota.sum() < 10:
        largest_classes = np.argsort(-np.bincount(labels), kind="stable")[
            : min(10, len(quota) // 2 + 1)
        ]
        quota[largest_classes] = np.maximum(quota[largest_classes], 1)
    return _draw_grouped_ranks(labels, groups, rng) < quota[labels]
