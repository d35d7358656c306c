"""The data set: the readable images, their labels, duplicate clusters and groups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from dsc.datasets.manifest import LabelRecord, Manifest
from dsc.datasets.sources import (
    SkippedImage,
    Source,
    check_skipped,
    format_csv_path,
    format_source_name,
)
from dsc.duplicates.hashes import PerceptualHashIndex
from dsc.errors import InputError
from dsc.imaging.raster import BandLayout
from dsc.indexing import find_first_indices
from dsc.parallel import SERIAL_EXECUTOR, Executor
from dsc.pipeline.stages import duplicates as duplicate_search
from dsc.pipeline.stages import scan
from dsc.pipeline.stages.estimate import CacheContext
from dsc.pipeline.stages.scan import ScanResults
from dsc.runtime.job import Job
from dsc.storage.urls import format_truncated_list
from dsc.types import Array

_MAX_REPORTED_CONFLICTS = 20


class UnlabelledImages(NamedTuple):
    """Unlabelled images with distinct pixels, whose rows follow those of a data set."""

    sources: list[Source]
    keys: list[str]
    cluster_ids: Array  # as in `Dataset`, for its rows and then these
    groups: Array


class _LabelArrays(NamedTuple):
    """The label records as arrays, with one entry per row."""

    classes: list[str]
    true_labels: Array
    suggested_labels: Array
    reviewed: Array
    has_group: Array


@dataclass(frozen=True, eq=False)
class Dataset:
    """The readable images, a row each, in the order of their pixels' hashes.

    That order, and every random choice, depends on the pixels and not on file names or
    formats. It also keeps the rows of any subset close together in the store's blocks.

    Only this class decides which labels are true: see `labels`.
    """

    sources: list[Source]
    keys: list[str]  # the content hashes of the files, which are their cache keys
    pixel_hashes: list[str]
    colour: Array
    positions: Array  # each row's index in the listing
    records: list[LabelRecord]
    cluster_ids: Array  # the id of each row's near-duplicate cluster; see also `pixel_ids`
    skipped: list[SkippedImage]
    listing_warnings: tuple[str, ...] = ()
    embeddings: Array | None = None  # the user's own features, by position
    image_statistics: Array | None = None  # shape (row, statistic)
    unlabelled: UnlabelledImages | None = None
    perceptual_hashes: Array | None = None
    mean_pixel_count: int = 0  # per image, at the scan's size
    band_count: int = 0  # of every image, or 0 for grey and RGB
    is_high_depth: Array | None = None  # whether each row has more than 8 bits of depth
    longest_sides: Array | None = None  # in pixels, at the stored resolution

    def __len__(self) -> int:
        return len(self.sources)

    def replace_fields(self, **fields: Any) -> Dataset:
        """Return a copy with `fields` replaced, reusing the label arrays: they must not change."""
        updated = replace(self, **fields)
        vars(updated)["_label_arrays"] = self._label_arrays
        return updated

    def path(self, row: int) -> str:
        return format_source_name(self.sources[row], self.positions[row])

    def get_csv_path(self, row: int) -> str:
        return format_csv_path(self.sources[row], self.positions[row])

    @property
    def classes(self) -> list[str]:
        return self._label_arrays.classes

    @property
    def labels(self) -> Array:
        """The true labels, as indices into `classes`: those that a person set or confirmed.

        Scores are taken against these, and repairs start from them. An unreviewed suggestion was
        computed from all the other labels, test labels included, so it is never one of them.
        """
        return self._label_arrays.true_labels

    @property
    def training_labels(self) -> Array:
        """The labels for the final model, which include unreviewed suggestions."""
        return self._label_arrays.suggested_labels

    @property
    def reviewed(self) -> Array:
        return self._label_arrays.reviewed

    @cached_property
    def short_hashes(self) -> Array:
        """64 bits of each row's pixel hash."""
        return np.array([int(pixel_hash[:16], 16) for pixel_hash in self.pixel_hashes], np.uint64)

    @cached_property
    def pixel_ids(self) -> Array:
        """An integer for each row, shared only by rows whose pixels are identical."""
        return np.unique(self.pixel_hashes, return_inverse=True)[1]

    @cached_property
    def groups(self) -> Array:
        """Each row's group id, which no split divides: named groups, merged by shared clusters."""
        grouped_rows = np.flatnonzero(self._label_arrays.has_group)
        if not len(grouped_rows):
            return self.cluster_ids
        names = [self.records[row].group for row in grouped_rows]
        _, first_indices, name_ids = np.unique(names, return_index=True, return_inverse=True)
        links = (
            self.cluster_ids[grouped_rows],
            self.cluster_ids[grouped_rows[first_indices][name_ids]],
        )
        graph = coo_array((np.ones(len(grouped_rows)), links), (self.cluster_ids.max() + 1,) * 2)
        return connected_components(graph, directed=False)[1][self.cluster_ids]

    @property
    def has_near_duplicates(self) -> bool:
        """Whether some near-duplicate cluster has rows whose pixels differ."""
        return _count_distinct(self.cluster_ids) < _count_distinct(self.pixel_ids)

    @property
    def has_declared_groups(self) -> bool:
        """Whether some group spans several near-duplicate clusters."""
        return _count_distinct(self.groups) < _count_distinct(self.cluster_ids)

    @property
    def has_groups(self) -> bool:
        """Whether `has_declared_groups`, or some group has an unlabelled image."""
        unlabelled = self.unlabelled
        if (
            unlabelled
            and np.isin(unlabelled.groups[len(self) :], unlabelled.groups[: len(self)]).any()
        ):
            return True
        return self.has_declared_groups

    def select_unlabelled_rows(self, test_rows: Array) -> Array:
        """Return the unlabelled rows that share no cluster or group with `test_rows`."""
        if not (unlabelled := self.unlabelled):
            return np.empty(0, int)
        rows = np.arange(len(self), len(unlabelled.cluster_ids))
        return rows[~np.isin(unlabelled.groups[rows], unlabelled.groups[test_rows])]

    def build_perceptual_hash_index(
        self, executor: Executor = SERIAL_EXECUTOR
    ) -> PerceptualHashIndex | None:
        """Build the index with which a model recognizes near-duplicates of these images."""
        if self.perceptual_hashes is None:
            return None
        rows = find_first_indices(self.short_hashes)
        return PerceptualHashIndex.from_hashes(
            self.perceptual_hashes[rows], executor, self.cluster_ids[rows]
        )

    def get_group_names(self) -> list[str]:
        """Return each row's group name: the user's, one generated for a cluster, or empty."""
        names: dict[int, str] = {}
        for group, record in zip(self.groups.tolist(), self.records, strict=True):
            if record.group:
                names[group] = min(names.get(group, record.group), record.group)
        for group, image_count in enumerate(np.bincount(self.groups).tolist()):
            if image_count > 1 and group not in names:
                names[group] = f"copies-{self.pixel_hashes[self._first_rows[group]][:8]}"
        return [names.get(group, "") for group in self.groups.tolist()]

    def find_distinct_indices(self, rows: Array, labels: Array | None = None) -> Array:
        """Return the sorted indices into `rows`, without repeats of both pixels and label."""
        labels = self.labels[rows] if labels is None else labels
        return find_first_indices(self.pixel_ids[rows], labels)

    def find_absent_classes(self, rows: Array) -> list[str]:
        """Return the names of the classes that occur in `labels`, but not among `rows`."""
        return [self.classes[index] for index in np.setdiff1d(self.labels, self.labels[rows])]

    def find_label_conflicts(self) -> list[Array]:
        """Return each set of rows that have identical pixels and more than one label."""
        ids = self.pixel_ids
        label_counts = np.bincount(ids[self.find_distinct_indices(np.arange(len(self)))])
        rows = np.flatnonzero(label_counts[ids] > 1)
        rows = rows[np.argsort(ids[rows], kind="stable")]
        return np.split(rows, np.flatnonzero(np.diff(ids[rows])) + 1) if len(rows) else []

    @cached_property
    def warnings(self) -> list[str]:
        """The listing's warnings, the skipped images and the label conflicts."""
        messages = [
            *self.listing_warnings,
            *(f"Skipped {path}: {reason}." for path, reason in self.skipped),
        ]
        conflicts = self.find_label_conflicts()
        for rows in conflicts[:_MAX_REPORTED_CONFLICTS]:
            paths = (f"{self.path(row)} ({self.classes[self.labels[row]]})" for row in rows[:10])
            messages.append(f"The same picture has different labels: {', '.join(paths)}.")
        if (omitted_count := len(conflicts) - _MAX_REPORTED_CONFLICTS) > 0:
            messages.append(f"{omitted_count:,} more pictures have different labels.")
        return messages

    @cached_property
    def _label_arrays(self) -> _LabelArrays:
        record_ids: dict[LabelRecord, int] = {}  # most rows share their record with many others
        rows = np.array(
            [record_ids.setdefault(record, len(record_ids)) for record in self.records], int
        )
        suggested_labels = [record.suggested for record in record_ids]
        true_labels = [
            record.suggested if record.reviewed else record.given for record in record_ids
        ]
        class_ids = {
            name: class_id
            for class_id, name in enumerate(sorted({*true_labels, *suggested_labels}))
        }
        return _LabelArrays(
            list(class_ids),
            np.array([class_ids[name] for name in true_labels], int)[rows],
            np.array([class_ids[name] for name in suggested_labels], int)[rows],
            np.array([record.reviewed for record in record_ids], bool)[rows],
            np.array([bool(record.group) for record in record_ids], bool)[rows],
        )

    @cached_property
    def _first_rows(self) -> Array:
        return np.unique(self.groups, return_index=True)[1]


def _count_distinct(ids: Array) -> int:
    """Count the distinct non-negative integers in `ids`, much faster than `np.unique`."""
    return int(np.count_nonzero(np.bincount(ids)))


def load_dataset(job: Job, manifest: Manifest, min_class_count: int = 2) -> Dataset:
    """Scan the listed images, cluster their duplicates, and validate the data set."""
    scans = scan.scan_images(job, manifest.paths)
    dataset = assemble_dataset(manifest, scans)
    cluster_ids = duplicate_search.find_duplicate_clusters(
        job, scans, dataset.positions, dataset.labels
    )
    image_sizes = scans.rows["signature"]["size"][dataset.positions[:: len(dataset) // 1000 + 1]]
    return validate_dataset(
        job,
        dataset.replace_fields(
            cluster_ids=cluster_ids, mean_pixel_count=int(np.mean(image_sizes**2))
        ),
        min_class_count,
    )


def load_cached_result(
    cache: CacheContext, manifest: Manifest, scans: ScanResults
) -> Dataset | None:
    """Return the result of `load_dataset` if fully cached. `scans` are the cached scan results."""
    if scans.scanned_count < len(manifest.paths):
        return None
    dataset = assemble_dataset(manifest, scans)
    cluster_ids = duplicate_search.load_cached_result(
        cache, scans, dataset.positions, dataset.labels
    )
    return None if cluster_ids is None else dataset.replace_fields(cluster_ids=cluster_ids)


def create_placeholder_dataset(manifest: Manifest) -> Dataset:
    """Create a data set without reading, as if all images were readable and distinct."""
    rows = np.arange(len(manifest.paths))
    hashes, colour = [f"{row:016x}" for row in range(len(rows))], np.ones(len(rows), bool)
    return Dataset(manifest.paths, hashes, hashes, colour, rows, manifest.records, rows, [])


def assemble_dataset(
    manifest: Manifest, scans: ScanResults, band_count: int | None = None
) -> Dataset:
    """Build a data set of the readable images in `manifest`, from their `scans`.

    Only pixel-identical images are clustered here. Images incompatible with `band_count` are
    skipped; it defaults to that of the majority.
    """
    sources, records, rows, (layouts, layout_ids) = (
        manifest.paths,
        manifest.records,
        scans.rows,
        scans.band_layouts,
    )
    reasons, is_readable = dict(scans.reasons), np.ones(len(rows), bool)
    is_readable[list(reasons)] = False
    if band_count is None:
        band_count = find_majority_band_count(
            dict(zip(layouts, np.bincount(layout_ids, is_readable).tolist(), strict=True))
        )
    is_compatible = np.array([layout.is_compatible_with(band_count) for layout in layouts])[
        layout_ids
    ]
    for position in np.flatnonzero(is_readable & ~is_compatible).tolist():
        reasons[position] = layouts[layout_ids[position]].describe_mismatch(
            band_count, "the other images"
        )
    skipped = [
        SkippedImage(format_source_name(sources[position], position), reason)
        for position, reason in sorted(reasons.items())
    ]
    check_skipped(skipped, len(sources))
    order, hashes = _sort_by_hash(
        np.flatnonzero(is_readable & is_compatible), rows["pixel_hash"], records
    )
    sorted_records = _take_items(records, order)
    listing_warnings, affected_classes = (
        list(manifest.notes),
        {records[position].suggested for position in reasons},
    )
    if empty_classes := affected_classes and sorted(
        affected_classes - {record.suggested for record in sorted_records}
    ):
        listing_warnings.append(
            f"No image can be read in {format_truncated_list(empty_classes, 10)}."
        )
    return Dataset(
        sources=_take_items(sources, order),
        keys=scan.decode_hashes(rows["key"][order]),
        pixel_hashes=scan.decode_hashes(hashes),
        colour=rows["colour"][order],
        positions=order,
        records=sorted_records,
        cluster_ids=duplicate_search.assign_hash_ids(hashes),
        skipped=skipped,
        listing_warnings=tuple(listing_warnings),
        image_statistics=rows["looks"][order],
        perceptual_hashes=rows["perceptual_hash"][order],
        band_count=band_count,
        is_high_depth=np.array([layout.is_high_depth for layout in layouts])[layout_ids[order]],
        longest_sides=rows["longest"][order].astype(int),
    )


def _sort_by_hash(
    positions: Array, hashes: Array, records: list[LabelRecord]
) -> tuple[Array, Array]:
    """Return `positions` sorted by hash and then by record, and their hashes."""
    hashes = hashes[positions]
    # Sorting 8-byte prefixes as integers is much faster, and leaves few ties.
    prefixes = hashes.astype("S8").view(">u8").astype(np.uint64)
    order = np.argsort(prefixes)
    equals_next = np.diff(prefixes[order]) == 0
    tied = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
    order[tied] = sorted(order[tied], key=lambda i: (hashes[i], records[positions[i]], i))
    return positions[order], hashes[order]


def _take_items(values: list[Any], positions: Array) -> list[Any]:
    selected: list[Any] = np.fromiter(values, object, len(values))[positions].tolist()
    return selected


def find_majority_band_count(counts: Mapping[BandLayout, float]) -> int:
    """Return the most frequent band count, where 0 is grey or RGB with or without alpha."""
    votes: defaultdict[int, float] = defaultdict(float)
    for layout, image_count in counts.items():
        votes[0 if layout.is_likely_alpha else layout.bands] += image_count
    return max(sorted(votes), key=votes.__getitem__, default=0)


def validate_dataset(job: Job, dataset: Dataset, min_class_count: int = 2) -> Dataset:
    """Report warnings, duplicates and groups. Raise InputError if there are too few classes."""
    for warning in dataset.warnings:
        job.show_warning(warning)
    if len(dataset.classes) < min_class_count:
        raise InputError(
            f"Two classes or more are needed; only "
            f"{format_truncated_list(dataset.classes, 10)} has images."
        )
    for message in describe_duplicates(dataset):
        job.show_info(message)
    if dataset.has_groups:
        examples = format_truncated_list(
            sorted({record.group for record in dataset.records} - {""})
        )
        job.show_info(f"The images of a group stay on one side of every split. Groups: {examples}.")
    return dataset


def describe_duplicates(dataset: Dataset) -> Iterator[str]:
    """Yield a message on the identical images and one on the near-duplicates, if there are any."""
    all_rows, distinct_rows = np.arange(len(dataset)), find_first_indices(dataset.pixel_ids)
    for rows, ids, relation, treatment in (
        (all_rows, dataset.pixel_ids, "repeat another's pixels", "Identical images count once"),
        (
            distinct_rows,
            dataset.cluster_ids[distinct_rows],
            "are near-duplicates of another",
            "Near-duplicates are all used",
        ),
    ):
        if duplicate_count := len(rows) - _count_distinct(ids):
            first, second = map(dataset.path, rows[ids == np.bincount(ids).argmax()][:2])
            yield (
                f"{duplicate_count:,} of {len(dataset):,} images {relation}, such as {first} and "
                f"{second}. {treatment}, and stay on one side of every split."
            )
