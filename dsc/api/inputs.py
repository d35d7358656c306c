"""Conversion of every supported form of image input to a Manifest."""

import os
from collections.abc import Collection
from copy import replace
from typing import Any

import numpy as np
lazy from pandas import isna

from dsc import limits
from dsc.datasets.directories.names import find_split_in_path
from dsc.datasets.directories.pattern import apply_pattern
from dsc.datasets.groupings import format_option
from dsc.datasets.listing import list_labelled_images, list_unlabelled_images
from dsc.datasets.manifest import LabelRecord, Manifest
from dsc.datasets.path_groups import iter_group_names
from dsc.datasets.readers import map_label_spellings, read_labelled_split
from dsc.datasets.sources import convert_to_sources, format_source_name
from dsc.datasets.table_reader import read_frame
from dsc.datasets.tables.options import INFERRED, InputOptions
from dsc.errors import InputError
from dsc.pipeline.stages.unlabelled import MAX_UNLABELLED
from dsc.storage.urls import format_truncated_list, make_absolute_path
lazy from dsc.datasets.regions.listing import list_regions

NO_GROUPS = "none"  # the value of --group that disables the search for undeclared groups


def list_images(
    images: Any,
    labels: Any = None,
    *,
    groups: Any = None,
    group: str | None = None,
    options: InputOptions = INFERRED,
    known_classes: Collection[str] = (),
    regions: Any = None,
    unmarked: str | None = None,
) -> Manifest:
    """List a directory, a table or a DataFrame, or else paths or arrays with `labels`.

    `groups` has a name for each image, and `group` is an expression that finds it in each path.
    Either replaces a table's column. For test images, `known_classes` are the training classes.
    With `regions`, a row is a labelled region, and `groups` still has a name for each image.
    """
    if regions is not None:
        if labels is not None:
            raise InputError("Give labels or regions, not both.")
        manifest = list_regions(images, regions, unmarked, options, bool(known_classes))
    elif unmarked is not None:
        raise InputError("--unmarked applies to the area outside --regions, which is not given.")
    elif labels is not None:
        manifest = _build_manifest(
            convert_to_sources(images, options), parse_labels(labels, known_classes)
        )
    elif isinstance(images, str | os.PathLike):
        manifest = list_labelled_images(os.fspath(images), options, known=known_classes)
    elif hasattr(images, "notna") and hasattr(images, "columns"):

        def read_split(split: str) -> Manifest:
            table = read_frame(images, options, split, known_classes)
            return apply_pattern(table, options.pattern) if options.pattern else table

        manifest = read_labelled_split("The table", read_split, known_classes)
    else:
        raise InputError("Give a label for each image, or else a folder or a CSV.")
    if group is not None and groups is not None:
        raise InputError("Give group or groups, not both.")
    if groups is not None:
        manifest = _set_groups(manifest, _get_group_names(groups, manifest))
        return replace(manifest, group_option="groups")
    if group is not None and group != NO_GROUPS:
        manifest = _group_by_path(manifest, group, is_test_set=bool(known_classes))
    elif options.group_column:
        return replace(manifest, group_option=format_option("--group-column", options.group_column))
    elif options.pattern and "{group}" in options.pattern:
        return replace(manifest, group_option=format_option("--pattern", options.pattern))
    elif any(record.group for record in manifest.records):
        return replace(manifest, group_option="the data set's groups")
    return replace(manifest, group_option=format_option("--group", group) if group else "")


def list_test_images(
    test: Any, training: Manifest, group: str | None, options: InputOptions
) -> Manifest:
    """List `test`, which is a source as for `list_images`, or a pair of images and labels."""
    # The test images may have the same names as those in a directory named train.
    if (
        find_split_in_path(os.path.basename(make_absolute_path(options.image_folder or "/")))
        == "train"
    ):
        options = replace(options, image_folder=None)
    images, labels = test if isinstance(test, tuple) else (test, None)
    return list_images(
        images, labels, group=group, options=options, known_classes=set(training.labels)
    )


def build_unlabelled_manifest(
    images: Any, group: str | None = None, options: InputOptions = INFERRED
) -> Manifest | None:
    """List a file, directory or CSV, or a sequence of those or of arrays, without labels.

    Images beyond the limit for semi-supervised training are subsampled at even intervals.
    """
    if images is None:
        return None
    images = [images] if isinstance(images, str | os.PathLike) else images
    if isinstance(images, list | tuple) and all(isinstance(i, str | os.PathLike) for i in images):
        # The other options describe the labelled images' table.
        pattern = options.pattern if "{channel}" in (options.pattern or "") else None
        options = InputOptions(encoding=options.encoding, pattern=pattern)
        manifest = (
            list_unlabelled_images([*map(os.fspath, images)], options) if images else Manifest([])
        )
    else:
        manifest = Manifest(convert_to_sources(images))
    paths, warnings = manifest.paths, manifest.notes
    if not paths:
        raise InputError("--unlabelled names no image.")
    if len(paths) > MAX_UNLABELLED:
        warnings = [*warnings, f"Using {MAX_UNLABELLED:,} of the {len(paths):,} unlabelled images."]
        paths = [paths[i * len(paths) // MAX_UNLABELLED] for i in range(MAX_UNLABELLED)]
    manifest = Manifest(
        paths, [LabelRecord.from_label("")] * len(paths), warnings, remarks=manifest.remarks
    )
    if group is None or group == NO_GROUPS:
        return manifest
    return _set_groups(manifest, _capture_groups(manifest, group))


def parse_labels(labels: Any, known_classes: Collection[Any] = ()) -> list[Any]:
    """Return `labels` as built-in strings or numbers, all of one kind.

    The Unicode forms of one string get one spelling: that in `known_classes`, if present.
    """
    values = _to_list(labels)
    for index, label in enumerate(values):
        if not isinstance(label, str | int | float) or label != label or label == "":
            raise InputError(f"Label {index} is {label!r}; each must be a name or a number.")
    if not any(isinstance(label, str) for label in values):
        return values
    names = list(map(str, values))
    spellings = map_label_spellings(names, set(map(str, known_classes)))
    return [spellings.get(name, name) for name in names]


def _to_list(column: Any) -> list[Any]:
    array = np.atleast_1d(np.asarray(column, object))
    array = array[:, 0] if array.shape[1:] == (1,) else array  # a table of one column
    return [value.item() if isinstance(value, np.generic) else value for value in array]


def _build_manifest(sources: list[Any], labels: list[Any]) -> Manifest:
    if len(sources) != len(labels):
        raise InputError(f"There are {len(sources):,} images and {len(labels):,} labels.")
    if not sources:
        raise InputError("There are no images.")
    records = {label: LabelRecord.from_label(str(label)) for label in labels}
    if len(records) > limits.MAX_CLASSES:
        raise InputError(
            f"There are {len(records):,} classes; the limit is {limits.MAX_CLASSES:,}."
        )
    return Manifest(sources, [records[label] for label in labels])


def _get_group_names(groups: Any, manifest: Manifest) -> list[str]:
    values, row_count = _to_list(groups), manifest.total_rows or len(manifest.paths)
    if len(values) != row_count:
        raise InputError(f"There are {row_count:,} images and {len(values):,} groups.")
    names = ["" if isna(value) is True else str(value) for value in values]
    return [names[row] for row in manifest.rows] if manifest.rows else names


def _capture_groups(manifest: Manifest, expression: str) -> list[str]:
    paths = (format_source_name(source, index) for index, source in enumerate(manifest.paths))
    return list(iter_group_names(paths, len(manifest.paths), expression))


def _group_by_path(manifest: Manifest, expression: str, is_test_set: bool = False) -> Manifest:
    paths = [format_source_name(source, index) for index, source in enumerate(manifest.paths)]
    names = _capture_groups(manifest, expression)
    if len(set(names)) == 1 and not (is_test_set and names[0]):
        match_description = (
            f"the one group {names[0]!r} in every" if names[0] else "no group in any"
        )
        raise InputError(
            f"--group {expression!r} finds {match_description} path. It is searched for in whole "
            f"paths, such as {paths[0]!r}, and its first capture names the group."
        )
    if unmatched_paths := [path for path, name in zip(paths, names, strict=True) if not name]:
        warning = f"--group finds no group in {len(unmatched_paths):,} paths, so each stands alone"
        manifest = manifest.add_messages([f"{warning}: {format_truncated_list(unmatched_paths)}."])
    return _set_groups(manifest, names)


def _set_groups(manifest: Manifest, names: list[str]) -> Manifest:
    pairs = zip(manifest.records, names, strict=True)
    return replace(manifest, records=[record._replace(group=name) for record, name in pairs])
