"""The labelled pixels that are drawn from regions, and their cross-validation folds."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree

from dsc.datasets.manifest import Manifest
from dsc.datasets.region import BACKGROUND, Region, stack_runs
from dsc.datasets.sources import Source
from dsc.types import Array

SAMPLE_COUNT = 24_000  # over all classes
_BACKGROUND_GRID_SIZE = 4  # an image's background is held out in 4 × 4 blocks


class LabelledScene(NamedTuple):
    """An image with its regions."""

    source: Source
    regions: list[Region]
    labels: list[int]  # each region's class index
    groups: list[int]  # the id of each region's declared group, or -1


def collect_scenes(manifest: Manifest, classes: list[str]) -> list[LabelledScene]:
    """Group the rows of `manifest`, one for each region, by their image."""
    scenes: dict[str | int, LabelledScene] = {}
    group_ids = {"": -1}
    class_indices = {name: index for index, name in enumerate(classes)}
    for source, record, region in zip(
        manifest.paths, manifest.records, manifest.regions, strict=True
    ):
        key = source if isinstance(source, str) else id(source)
        scene = scenes.setdefault(key, LabelledScene(source, [], [], []))
        scene.regions.append(region)
        scene.groups.append(group_ids.setdefault(record.group, len(group_ids) - 1))
        scene.labels.append(class_indices[record.suggested])
    return list(scenes.values())


@dataclass(frozen=True, eq=False)
class Samples:
    """Labelled pixels. Each field has shape (sample,)."""

    scenes: Array  # indices of images
    rows: Array
    columns: Array
    labels: Array
    areas: Array  # the number of labelled pixels that a sample stands for
    regions: Array  # ids of the regions, or of blocks of a background
    groups: Array  # ids of the declared groups, or -1

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, indices: Array) -> Samples:
        return replace(self, **{name: array[indices] for name, array in vars(self).items()})

    def get_coordinates(self) -> Array:
        """Return (sample, 4) points, which are far apart unless their image and class are equal."""
        return np.column_stack([self.scenes * 1e7, self.labels * 1e7, self.rows, self.columns])

    def compute_balanced_weights(self) -> Array:
        """Return weights in proportion to area within a class, and equal for all classes."""
        weights = self.areas / np.bincount(self.labels, self.areas)[self.labels]
        return weights / weights.sum()


def draw_samples(
    scenes: list[LabelledScene], classes: list[str], normal_class: int | None, seed: int
) -> Samples:
    """Draw equally many pixels of each class, but half of all from a normal class.

    A region's share grows with the square root of its area, so that small ones are represented.
    """
    rng = np.random.default_rng(seed)
    entries = [
        (scene_index, _get_labelled_part(region), label, group)
        for scene_index, scene in enumerate(scenes)
        for region, label, group in zip(scene.regions, scene.labels, scene.groups, strict=True)
    ]
    labels = np.array([label for _, _, label, _ in entries])
    areas = np.array([region.pixel_count for _, region, _, _ in entries])
    quotas = SAMPLE_COUNT * compute_class_fractions(len(classes), normal_class)[labels]
    quotas *= np.sqrt(areas) / np.bincount(labels, np.sqrt(areas))[labels]
    counts = np.minimum(quotas + rng.random(len(quotas)), areas).astype(int)
    batches, region_id = [], 0
    for index in np.flatnonzero(counts):
        (scene_index, region, label, group), count = entries[index], counts[index]
        rows, columns = region.locate_pixels(rng.choice(areas[index], count, replace=False))
        region_ids = np.full(count, region_id)
        if classes[label] == BACKGROUND:
            block_rows, block_columns = (
                _BACKGROUND_GRID_SIZE * (axis - axis.min()) // (np.ptp(axis) + 1)
                for axis in (rows, columns)
            )
            region_ids += block_rows * _BACKGROUND_GRID_SIZE + block_columns
        region_id = region_ids.max() + 1
        area = areas[index] / (count if quotas[index] >= 1 else quotas[index])
        batches.append(
            np.broadcast_arrays(scene_index, rows, columns, label, area, region_ids, group)
        )
    return Samples(*map(np.concatenate, zip(*batches, strict=True)))


def compute_class_fractions(class_count: int, normal_class: int | None) -> Array:
    """Return the fraction of the training samples that each class gets."""
    fractions = np.ones(class_count)
    if normal_class is not None:
        fractions[normal_class] = max(class_count - 1, 1)
    return fractions / fractions.sum()


def _get_labelled_part(region: Region) -> Region:
    """Return `region`, or the middle of a box, where the object is most likely to be."""
    if not region.is_box:
        return region
    rows, columns = (
        slice(axis.start + (inset := (axis.stop - axis.start) // 4), axis.stop - inset)
        for axis in region.bounds
    )
    runs = region.runs[(region.runs[:, 0] >= rows.start) & (region.runs[:, 0] < rows.stop)]
    runs = stack_runs(runs[:, 0], *runs[:, 1:].clip(columns.start, columns.stop).T)
    runs = runs[runs[:, 1] < runs[:, 2]]
    return Region(runs) if len(runs) else region


class Folds(NamedTuple):
    """The assignment of samples to the folds of a cross-validation."""

    unit_name: str  # what is held out whole: "groups", "images" or "regions"
    units: Array  # (sample,) ids of those units
    indices: Array  # (sample,) the fold that holds each sample out

    @property
    def fold_count(self) -> int:
        return int(self.indices.max()) + 1

    def splits_images(self, samples: Samples) -> bool:
        """Return whether any image has samples in several folds."""
        pair_count = len(np.unique(samples.scenes * self.fold_count + self.indices))
        return pair_count > len(np.unique(samples.scenes))

    def find_training_masks(self, samples: Samples, window_size: int) -> Array:
        """Return the (fold, sample) mask of the samples that each fold trains on.

        It excludes a sample whose window overlaps that of a held-out sample of the same class.
        """
        masks = self.indices != np.arange(self.fold_count)[:, None]
        if self.splits_images(samples):
            points = samples.get_coordinates()
            for mask in masks:
                distances, _ = KDTree(points[~mask]).query(
                    points[mask], p=np.inf, distance_upper_bound=window_size
                )
                mask[mask] = np.isinf(distances)
        return masks


def assign_folds(samples: Samples, fold_count: int, seed: int) -> Folds:
    """Hold out whole declared groups, else whole images, else whole regions.

    Regions are held out if that tests more classes, unless many images test at least two.
    """

    def count_testable_classes(units: Array) -> int:
        labels = np.unique(np.column_stack([samples.labels, units]), axis=0)[:, 0]
        return int(np.count_nonzero(np.bincount(labels) > 1))

    has_group = samples.groups >= 0
    unit_name, units = "images", samples.scenes
    testable_count = count_testable_classes(units)
    has_enough_images = testable_count > 1 and len(np.unique(units)) >= 2 * fold_count
    if not has_enough_images and testable_count < count_testable_classes(samples.regions):
        unit_name, units = "regions", samples.regions
    if has_group.any():
        unit_name, units = "groups", np.where(has_group, ~samples.groups, units)
    units = np.unique(units, return_inverse=True)[1]
    # Each unit, from the largest, goes to the fold that has least of its classes.
    shares = np.zeros((units.max() + 1, samples.labels.max() + 1))
    np.add.at(shares, (units, samples.labels), 1 / np.bincount(samples.labels)[samples.labels])
    order = np.random.default_rng(seed).permutation(len(shares))
    loads, unit_folds = np.zeros((fold_count, shares.shape[1])), np.empty(len(shares), int)
    for unit in order[np.argsort(-shares[order].max(axis=1).round(2), kind="stable")]:
        unit_folds[unit] = np.argmin(loads @ shares[unit] + 1e-9 * loads.sum(axis=1))
        loads[unit_folds[unit]] += shares[unit]
    return Folds(unit_name, units, unit_folds[units])
