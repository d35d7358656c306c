"""Clustering of near-duplicate images by their signatures."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from dsc.batches import split_into_batches
from dsc.duplicates.alignment import PairAlignment
from dsc.duplicates.baseline import (
    MAX_BASELINE_RATIO,
    compute_pair_residuals,
    find_baseline_neighbours,
)
from dsc.duplicates.candidates import compute_views, find_candidate_pairs
from dsc.duplicates.confirmation import PairTransform
from dsc.duplicates.matching import SignaturePairs, match_thumbnails
from dsc.duplicates.signature import SIGNATURE_DTYPE
from dsc.parallel import SERIAL_EXECUTOR, Executor
from dsc.types import Array

_IMAGES_PER_TASK, _PAIRS_PER_TASK_RANGE = 2048, (256, 2048)

# Takes (pair, 2) signature indices and their transforms, and returns `confirm_match` of each pair.
PairConfirmer = Callable[[Array, list[PairTransform]], Array]


def cluster_duplicates(
    signatures: Array,
    labels: Array,
    confirm_pairs: PairConfirmer,
    executor: Executor = SERIAL_EXECUTOR,
    rows: Array | None = None,
) -> Array:
    """Return, for each image, the index of the representative of its cluster.

    The images are the `rows` of `signatures`, or all of them, and each has a label.
    An image joins a cluster only by matching its representative, so the frames of a slow pan do
    not chain together. Each round links nearest neighbours; the representatives are then searched
    again, which merges the parts of a burst.
    """
    rows = np.arange(len(labels)) if rows is None else rows
    representatives = active_indices = np.arange(len(labels))
    while len(active_indices) > 1:
        pairs, is_transposed, alignment = _find_matches(
            signatures, rows[active_indices], labels[active_indices], executor
        )
        pairs = active_indices[pairs]
        baselines = _compute_baselines(signatures, rows, labels, pairs[:, 0], executor)
        below_baseline = alignment.residual < MAX_BASELINE_RATIO * baselines
        shifts, scales = (
            np.c_[alignment.shift_y, alignment.shift_x],
            np.c_[alignment.scale_y, alignment.scale_x],
        )
        transforms = list(
            map(
                PairTransform,
                is_transposed[below_baseline],
                shifts[below_baseline],
                scales[below_baseline],
                strict=True,
            )
        )
        links = pairs[below_baseline][confirm_pairs(rows[pairs[below_baseline]], transforms)]
        representatives = _cluster_stars(
            links, np.bincount(representatives, minlength=len(representatives))
        )[representatives]
        active_indices = active_indices[
            np.isin(active_indices, links) & (representatives[active_indices] == active_indices)
        ]
    return representatives


def _take_records(signatures: Array, rows: Array) -> Array:
    """Return `signatures[rows]`. NumPy copies raw bytes much faster than structured records."""
    return signatures.view(f"V{SIGNATURE_DTYPE.itemsize}")[rows].view(SIGNATURE_DTYPE)


def _find_matches(
    signatures: Array, rows: Array, labels: Array, executor: Executor
) -> tuple[Array, Array, PairAlignment]:
    """Find the pairs of matching thumbnails.

    Returns (pair, 2) indices into `rows`, whether the second of each pair is transposed, and the
    alignments.
    """

    def get_images(indices: Array) -> tuple[Array, Array]:
        return _take_records(signatures, rows[indices]), labels[indices]

    def get_pairs(indices: Array) -> SignaturePairs:
        (first, first_labels), (second, second_labels) = map(get_images, pairs[indices].T)
        return SignaturePairs(first, second, transforms[indices], first_labels == second_labels)

    blocks = map(get_images, split_into_batches(np.arange(len(rows)), _IMAGES_PER_TASK))
    pairs, transforms, _ = find_candidate_pairs(
        list(executor.map_futures(compute_views, blocks)), len(rows), executor
    )
    batch_size = int(np.clip(len(pairs) // 128, *_PAIRS_PER_TASK_RANGE))
    results = executor(
        match_thumbnails, map(get_pairs, split_into_batches(np.arange(len(pairs)), batch_size))
    )
    alignments = np.hstack([np.empty((len(PairAlignment._fields), 0)), *results])
    matched = np.isfinite(PairAlignment(*alignments).residual)
    return pairs[matched], transforms[matched, 0, 0] == 0, PairAlignment(*alignments[:, matched])


def _compute_baselines(
    signatures: Array, rows: Array, labels: Array, indices: Array, executor: Executor
) -> Array:
    """Return each image's smallest residual against its baseline neighbours, or infinity."""
    queries, inverse = np.unique(indices, return_inverse=True)
    neighbours = find_baseline_neighbours(signatures["grey"], rows, labels, queries)
    exists = neighbours >= 0
    pairs = rows[np.c_[queries[exists.nonzero()[0]], neighbours[exists]]]
    items = (
        (_take_records(signatures, batch[:, 0]), _take_records(signatures, batch[:, 1]))
        for batch in split_into_batches(pairs, _PAIRS_PER_TASK_RANGE[1])
    )
    residuals = np.full(neighbours.shape, np.inf)
    residuals[exists] = np.concatenate([np.empty(0), *executor(compute_pair_residuals, items)])
    return residuals.min(axis=1)[inverse]


def _cluster_stars(links: Array, cluster_sizes: Array) -> Array:
    """Return each row's new representative, by greedy star clustering of the (pair, 2) `links`.

    Rows become representatives in order of decreasing cluster size, then of decreasing degree.
    """
    neighbours = defaultdict(set)
    for first, second in links.tolist():
        neighbours[first].add(second)
        neighbours[second].add(first)
    representatives = np.arange(len(cluster_sizes))
    assigned: set[int] = set()
    for row in sorted(
        neighbours, key=lambda row: (-cluster_sizes[row], -len(neighbours[row]), row)
    ):
        if row not in assigned:
            members = {row} | (neighbours[row] - assigned)
            representatives[list(members)] = row
            assigned |= members
    return representatives
