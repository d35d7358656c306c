"""Candidate near-duplicate pairs, by approximate nearest-neighbour search in O(n log² n).

Each thumbnail yields several views, which are 8 × 8 descriptors: of its shading, its high-pass
detail, the detail of its centre, and the detail around each of its strongest blobs, which is robust
to cropping. All views but the first are rotated and mirrored to a canonical orientation. A view and
its nearest neighbour give a candidate pair and an initial transform.
"""

from functools import reduce
from itertools import cycle
from operator import getitem
from typing import NamedTuple

import cv2
import numpy as np

from dsc._native.jit import kernel
from dsc.batches import split_into_batches
from dsc.duplicates.alignment import MAX_CROP_FRACTION
from dsc.duplicates.matching import is_plausible_duplicate
from dsc.duplicates.sampling import MAX_PIXEL_POSITION, blur_thumbnails, resample_thumbnails
from dsc.duplicates.signature import THUMBNAIL_SIZE
from dsc.parallel import SERIAL_EXECUTOR, Executor, TaskFuture
from dsc.types import Array

BLOB_COUNT = 4
VIEW_COUNT = 3 + BLOB_COUNT
MIN_VIEW_COSINE = 0.65
# A match is packed into an int64, so that the maximum is the best match. From high bits to low: the
# views' dot product (from this bit up), a byte that breaks ties in favour of earlier trials, and
# the other view's index in 32 bits.
PRODUCT_SHIFT = 40
_VIEW_SIZE = 8  # samples per axis
# Sample spacing in pixels, for each view.
_VIEW_STEPS = np.array([4.0, 3.6, 3.1] + [2.2] * BLOB_COUNT)
_VIEW_SIGMA = 0.47  # in units of the sample spacing
_BLOB_MARGIN = 5  # border pixels that are excluded from blob detection
_LEAF_SIZE = 256  # views that are compared exhaustively
_LEAVES_PER_BATCH = 16
_IMAGES_PER_BATCH = 64
_MAX_VIEWS_PER_SEARCH_TASK, _MIN_VIEWS_PER_FILTER_TASK = 2_500_000, 2**13  # views


class ThumbnailViews(NamedTuple):
    """The per-image inputs of the candidate search."""

    values: Array  # (image, view, 64) int8, with an L2 norm of 127
    frames: Array  # (image, view, 2, 3) affine maps from view to thumbnail coordinates
    chroma: Array  # from the signatures
    labels: Array


class CandidatePairs(NamedTuple):
    """Pairs of images that may be duplicates."""

    pairs: Array  # (pair, 2) image indices
    transforms: Array  # (pair, 2, 3) affine maps from the first thumbnail to the second
    products: Array  # the dot product of the two matching views


def compute_views(labelled_signatures: tuple[Array, Array]) -> ThumbnailViews:
    """Compute the views of a tuple of SIGNATURE_DTYPE records and their labels."""
    signatures, labels = labelled_signatures
    batch_views = map(
        _describe_thumbnails, split_into_batches(signatures["grey"], _IMAGES_PER_BATCH)
    )
    values, frames = map(np.concatenate, zip(*batch_views, strict=True))
    return ThumbnailViews(values, frames, signatures["chroma"].copy(), labels)


def find_candidate_pairs(
    blocks: list[TaskFuture[ThumbnailViews]], image_count: int, executor: Executor = SERIAL_EXECUTOR
) -> CandidatePairs:
    """Return the plausible duplicate pairs among the `image_count` images of `blocks`."""
    view_count = image_count * VIEW_COUNT
    # With more leaves, a pair is less likely to share one, so more trials are needed.
    trial_count = 1 if view_count <= _LEAF_SIZE else int(np.log2(view_count / _LEAF_SIZE)) + 6
    shard_count = -(-view_count // _MAX_VIEWS_PER_SEARCH_TASK)
    searches = [
        (seed, shard_index, shard_count)
        for seed in range(trial_count)
        for shard_index in range(shard_count)
    ]
    views = list(executor.join_and_replicate(concatenate_views, blocks, len(searches)))
    search_results = executor.map_futures(search_leaves, list(zip(views, searches, strict=True)))
    matches = executor.reduce_tree(select_best_matches, search_results)
    batch_size = max(_MIN_VIEWS_PER_FILTER_TASK, -(-view_count // len(searches)))
    ranges = [
        (replica, start, executor.submit(getitem, matches, slice(start, start + batch_size)))
        for replica, start in zip(cycle(views), range(0, view_count, batch_size), strict=False)
    ]
    pairs, transforms, products = map(
        np.concatenate, zip(*executor(convert_matches_to_pairs, ranges), strict=True)
    )
    # Keep only the best match for each pair of images and relative orientation.
    order = np.argsort(-products, kind="stable")
    keys = [*pairs.T, *(np.sign(transforms[..., :2]).reshape(-1, 4).T.astype(int) + 1)]
    pair_keys = np.ravel_multi_index(keys, (image_count, image_count, 3, 3, 3, 3))
    best = order[np.unique(pair_keys[order], return_index=True)[1]]
    return CandidatePairs(pairs[best], transforms[best], products[best])


def concatenate_views(blocks: list[ThumbnailViews]) -> ThumbnailViews:
    return ThumbnailViews(*map(np.concatenate, zip(*blocks, strict=True)))


def search_leaves(search: tuple[ThumbnailViews, tuple[int, int, int]]) -> Array:
    """Return each view's packed match with the nearest view of another image in its leaf.

    The views are sorted by a random-hyperplane hash, and split into leaves of equal size. `search`
    is `(views, (seed, shard_index, shard_count))`. Views outside that shard of the leaves get 0.
    """
    views, (seed, shard_index, shard_count) = search
    values = views.values.reshape(-1, _VIEW_SIZE**2)
    hyperplanes = np.random.default_rng(seed).standard_normal((_VIEW_SIZE**2, 32), np.float32)
    medians = np.median(values[:: len(values) // 1024 + 1].astype(np.float32) @ hyperplanes, axis=0)
    order = np.arange(len(values), dtype=np.uint64)
    batch_size = _LEAF_SIZE * _LEAVES_PER_BATCH
    for batch, sort_keys in zip(
        split_into_batches(values, batch_size), split_into_batches(order, batch_size), strict=True
    ):
        hash_bits = np.packbits(batch.astype(np.float32) @ hyperplanes > medians).view(">u4")
        sort_keys |= hash_bits.astype(np.uint64) << 32  # much faster to sort than with argsort
    order.sort()
    order = order.astype(np.int32)
    leaf_size = min(_LEAF_SIZE, len(values))
    order = np.concatenate([order[: len(order) // leaf_size * leaf_size], order[-leaf_size:]])
    matches = np.zeros(len(values), np.int64)
    for batch in split_into_batches(order, batch_size)[shard_index::shard_count]:
        leaves = batch.reshape(-1, leaf_size)
        rows = values.take(leaves, axis=0).astype(np.float32)
        products = rows @ np.ascontiguousarray(rows.mT)
        _update_best_matches(products, leaves, leaves // VIEW_COUNT, (255 - seed) << 32, matches)
    return matches


def select_best_matches(trial_matches: list[Array]) -> Array:
    return reduce(np.maximum, trial_matches)


def convert_matches_to_pairs(matched: tuple[ThumbnailViews, int, Array]) -> CandidatePairs:
    """Decode packed matches into candidate pairs, and drop the implausible ones.

    `matched` is `(views, start, matches)`, where `matches[0]` belongs to the view at index `start`.
    """
    views, start, matches = matched
    query_indices = np.flatnonzero(matches >> PRODUCT_SHIFT > MIN_VIEW_COSINE * 127**2)
    products, nearest = (
        matches[query_indices] >> PRODUCT_SHIFT,
        matches[query_indices].astype(np.int32),
    )
    view_pairs = np.stack(
        [np.minimum(query_indices + start, nearest), np.maximum(query_indices + start, nearest)]
    )
    first_frames, second_frames = views.frames.reshape(-1, 2, 3).take(view_pairs, axis=0)
    # A frame's axes are orthogonal and of equal length, so its inverse is a scaled transpose.
    linear_maps = (
        second_frames[..., :2]
        @ first_frames[..., :2].mT
        / (first_frames[:, :1, :2] ** 2).sum(axis=2, keepdims=True)
    )
    shifts = second_frames[..., 2:] - linear_maps @ first_frames[..., 2:]
    scale_changes = np.abs(np.abs(linear_maps).sum(axis=2) - 1)
    within_crop_limit = (np.abs(shifts[..., 0]) / THUMBNAIL_SIZE + scale_changes / 2).max(
        axis=1
    ) < 1.25 * MAX_CROP_FRACTION
    pairs, transforms = (
        view_pairs.T[within_crop_limit] // VIEW_COUNT,
        np.concatenate([linear_maps, shifts], axis=2)[within_crop_limit],
    )
    a, b = pairs.T
    is_plausible = is_plausible_duplicate(
        views.chroma[a], views.chroma[b], transforms, views.labels[a] == views.labels[b]
    )
    return CandidatePairs(
        pairs[is_plausible], transforms[is_plausible], products[within_crop_limit][is_plausible]
    )


@kernel
def _update_best_matches(
    products: Array, leaves: Array, image_indices: Array, tie_break: int, best: Array
) -> None:
    for leaf in range(len(leaves)):
        for i in range(leaves.shape[1]):
            best_packed = np.int32(0)
            # Products are integers. With the index packed into the low bits, one vectorizable
            # maximum gives both max and argmax.
            for j in range(leaves.shape[1]):
                packed = np.int32(np.int32(products[leaf, i, j]) * _LEAF_SIZE + j)
                best_packed = max(
                    best_packed,
                    packed if image_indices[leaf, j] != image_indices[leaf, i] else np.int32(0),
                )
            match = (
                (np.int64(best_packed // _LEAF_SIZE) << PRODUCT_SHIFT)
                + tie_break
                + leaves[leaf, best_packed % _LEAF_SIZE]
            )
            best[leaves[leaf, i]] = max(best[leaves[leaf, i]], match)


def _describe_thumbnails(thumbnails: Array) -> tuple[Array, Array]:
    """Return the `values` and `frames` of `ThumbnailViews`."""
    images = thumbnails.astype(np.float32)
    coarse = blur_thumbnails(images, 2.4)
    detail = images - coarse
    shading = detail + 0.3 * (coarse - coarse.mean(axis=(1, 2), keepdims=True))
    centres, present = (
        np.zeros((len(images), VIEW_COUNT, 2)),
        np.ones((len(images), VIEW_COUNT), bool),
    )
    centres[:, -BLOB_COUNT:], present[:, -BLOB_COUNT:] = _detect_blobs(
        abs(blur_thumbnails(images, 1.2) - coarse)
    )
    steps = _VIEW_STEPS[:, None].repeat(2, axis=1)
    grids = [
        resample_thumbnails(shading[:, None], _VIEW_SIZE, np.zeros(2), steps[0], _VIEW_SIGMA),
        resample_thumbnails(
            detail[:, None], _VIEW_SIZE, np.zeros((2, 2)), steps[1:-BLOB_COUNT], _VIEW_SIGMA
        ),
        resample_thumbnails(
            detail[:, None], _VIEW_SIZE, centres[:, -BLOB_COUNT:], steps[-BLOB_COUNT:], _VIEW_SIGMA
        ),
    ]
    canonical_grids, linear_maps = _canonicalize_views(np.concatenate(grids, axis=1))
    values = canonical_grids.reshape(len(images), VIEW_COUNT, -1) * present[..., None]
    values *= 127 / np.sqrt(np.vecdot(values, values) + 1e-3)[..., None]
    frames = np.concatenate([linear_maps * _VIEW_STEPS[:, None, None], centres[..., None]], axis=3)
    return np.rint(values).astype(np.int8), frames.astype(np.float32)


def _detect_blobs(response: Array) -> tuple[Array, Array]:
    """Return the (image, BLOB_COUNT, 2) positions of the strongest peaks, and a validity mask.

    Peaks near the border are down-weighted.
    """
    local_maxima = cv2.dilate(response.reshape(-1, THUMBNAIL_SIZE), np.ones((3, 3), np.uint8))
    peaks = response == local_maxima.reshape(response.shape)
    image_indices, i, j = np.nonzero(
        peaks[:, _BLOB_MARGIN:-_BLOB_MARGIN, _BLOB_MARGIN:-_BLOB_MARGIN]
    )
    i, j = i + _BLOB_MARGIN, j + _BLOB_MARGIN
    peak_values = response[image_indices, i, j]
    before, after = (response[image_indices, [i + k, i], [j, j + k]] for k in (-1, 1))
    is_strict_peak = (peak_values > np.maximum(before, after)).all(axis=0)
    curvatures = np.where(is_strict_peak, 4 * peak_values - 2 * (before + after), 1)
    positions = (np.stack([i, j]) - MAX_PIXEL_POSITION + (after - before) / curvatures).T
    scores = peak_values * (1 - (positions**2).sum(axis=1) / (1.5 * MAX_PIXEL_POSITION**2))
    order = np.flatnonzero(is_strict_peak)[
        np.lexsort((-scores[is_strict_peak], image_indices[is_strict_peak]))
    ]
    ranks = np.arange(len(order)) - np.searchsorted(image_indices[order], image_indices[order])
    selected, ranks = order[ranks < BLOB_COUNT], ranks[ranks < BLOB_COUNT]
    centres, present = (
        np.zeros((len(response), BLOB_COUNT, 2)),
        np.zeros((len(response), BLOB_COUNT), bool),
    )
    centres[image_indices[selected], ranks], present[image_indices[selected], ranks] = (
        positions[selected],
        True,
    )
    return centres, present


def _canonicalize_views(grids: Array) -> tuple[Array, Array]:
    """Flip and transpose all views but the first, in place, so that x moment ≥ y moment ≥ 0.

    Also returns the (image, view, 2, 2) maps from the new axes to the original ones.
    """
    ramp = np.arange(_VIEW_SIZE) - (_VIEW_SIZE - 1) / 2
    y_moment, x_moment = np.einsum("pvij,i->pv", grids, ramp), np.einsum("pvij,j->pv", grids, ramp)
    y_moment[:, 0] = x_moment[:, 0] = 0
    linear_maps = np.tile(np.eye(2), (*y_moment.shape, 1, 1))
    for axis, flip in enumerate((y_moment < 0, x_moment < 0)):
        grids[flip] = np.flip(grids[flip], axis + 1)
        linear_maps[flip, axis, axis] = -1
    swap = abs(y_moment) > abs(x_moment)
    grids[swap], linear_maps[swap] = grids[swap].mT, linear_maps[swap][..., ::-1]
    return grids, linear_maps
