"""Listing the images of an anomaly detector, and finding their normal class."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dsc.api.inputs import list_images, list_test_images
from dsc.api.options import EvaluateOptions, TrainOptions
from dsc.datasets.manifest import Manifest
from dsc.datasets.sources import convert_to_sources, read_source, sample_sources_evenly
from dsc.datasets.tables.options import OneClassInputOptions
from dsc.errors import InputError, create_unknown_name_error
from dsc.model.anomaly import ANOMALY_LABEL
from dsc.model.operating_point import NORMAL_NAMES
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import format_truncated_list

_SIZE_SAMPLE_COUNT = 6


def list_detector_images(
    options: TrainOptions | EvaluateOptions, trained_label: str | None = None
) -> tuple[Manifest, str]:
    """List the training images, or the test images of a model whose class is `trained_label`.

    Return them with the name of the normal class. Images without labels are all normal.
    """
    images, labels = options.images, options.labels
    input_options = options.convert_to(OneClassInputOptions)
    if (
        labels is None
        and not isinstance(images, str | os.PathLike)
        and not hasattr(images, "columns")
    ):
        images = convert_to_sources(images)
        labels = [input_options.default_label] * len(images)
    manifest = list_images(
        images,
        labels,
        group=options.group,
        groups=options.groups,
        options=input_options,
        known_classes={trained_label, *NORMAL_NAMES} if trained_label else (),
    )
    if trained_label:
        return _rename_normal_class(manifest, options.normal_label, trained_label), trained_label
    classes = set(manifest.labels)
    if classes == {input_options.default_label} and options.normal_label:
        label = options.normal_label
        manifest = _rename_normal_class(manifest, None, label)
    else:
        label = _find_normal_class(classes, options.normal_label)
    if label == ANOMALY_LABEL:
        raise InputError(
            f"The normal class cannot be named {label!r}: that label marks the others."
        )
    return manifest, label


def append_test_images(
    manifest: Manifest, test: Any, normal_label: str, options: EvaluateOptions
) -> Manifest:
    """Return `manifest` followed by the images of `test`, with their normal class renamed."""
    input_options = options.convert_to(OneClassInputOptions)
    known = Manifest.from_labels([], [*set(manifest.labels), *NORMAL_NAMES])
    test_manifest = list_test_images(test, known, options.group, input_options)
    test_manifest = _rename_normal_class(test_manifest, options.normal_label, normal_label)
    return Manifest(
        manifest.paths + test_manifest.paths,
        manifest.records + test_manifest.records,
        list(dict.fromkeys(manifest.notes + test_manifest.notes)),
        remarks=manifest.remarks + [f"To test on: {remark}" for remark in test_manifest.remarks],
    )


def estimate_pixel_count(manifest: Manifest) -> int:
    """Return the square of the longest side among a few images, read from their headers."""
    sides = [0]
    for source in sample_sources_evenly(manifest.paths, _SIZE_SAMPLE_COUNT):
        with suppress(UnreadableFileError):
            sides.append(read_source(source).get_longest_side())
    return max(sides) ** 2


def _find_normal_class(classes: Collection[str], requested: str | None) -> str:
    """Return `requested`, or else the only class, or else the one with a name such as "good"."""
    if requested is not None:
        if requested not in classes:
            raise create_unknown_name_error("--normal-label", requested, sorted(classes))
        return requested
    candidates = classes if len(classes) == 1 else _select_normal_names(classes)
    if len(candidates) != 1:
        raise InputError(
            f"The images have the classes {format_truncated_list(sorted(classes), 10)}. Name the "
            "normal one with --normal-label; the others are then known anomalies."
        )
    return next(iter(candidates))


def _select_normal_names(classes: Collection[str]) -> list[str]:
    return [name for name in classes if name.casefold() in NORMAL_NAMES]


def _rename_normal_class(manifest: Manifest, requested: str | None, label: str) -> Manifest:
    """Rename the normal class of `manifest` to `label`, the name that it has in training."""
    classes = set(manifest.labels)
    if label in classes and requested in (None, label):
        return manifest
    if requested in (None, label) and not _select_normal_names(classes):
        warning = f"No test image has the normal class {label!r}, so all count as anomalies."
        return manifest.add_messages([warning])
    names = {_find_normal_class(classes, None if requested == label else requested): label}
    return manifest.rename_labels(names)
