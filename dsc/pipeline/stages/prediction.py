"""Reading and classifying one batch of new images, and reporting those that are unreadable."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsc.batches import split_into_batches
from dsc.cache.feature_table import FeatureTable
from dsc.datasets.sources import (
    ImageContent,
    SkippedImage,
    Source,
    check_skipped,
    format_source_name,
    read_source,
)
from dsc.errors import InputError
from dsc.features.descriptors.bands import get_composite_image
from dsc.imaging.tiles.grid import Tile, TileGrid, TileSequence, read_image_extent, read_tiles
from dsc.imaging.tiles.windows import ImageExtent
from dsc.model.extractor import FeatureSpec
from dsc.model.model import Model
from dsc.model.predictions import Predictions
from dsc.ood.image_statistics import compute_image_statistics
from dsc.pipeline.stages import features
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.scan import SCAN_SIZE, compute_content_keys
from dsc.runtime.job import Job
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import redact_url
from dsc.types import Array

PREDICTING_CAPTION = "Predicting"
_MAX_RETAINED_WARNINGS = 100
_MIN_SCORED_IMAGES = 16  # at once
_OVERSIZE_FACTOR = 3  # times the longest side of the large training images


class ReadFailure(NamedTuple):
    offset: int  # of the unreadable image in its batch
    reason: str


class PredictionTaskResult(NamedTuple):
    predictions: Any  # a `BatchResult`, whose `image_indices` are offsets in the batch
    failures: list[ReadFailure]
    batch_stamp: str = ""  # for the journal
    size_warning: str | None = None  # if an image is far larger than the training images


def estimate_resources(spec: FeatureSpec, workload: WorkloadSize) -> list[ResourceEstimate]:
    """Estimate the memory and time of predicting `workload.image_count` images."""
    (coding,) = features.estimate_resources(spec, workload)
    weight_bytes = 4 * spec.length * workload.class_count
    image_bytes = spec.plane_count * spec.side**2 + 32 * workload.class_count
    batch_bytes = choose_batch_size(spec, workload.image_count) * image_bytes
    worker_bytes = coding.worker + batch_bytes + 2 * weight_bytes
    seconds = coding.seconds + workload.image_count * (2e-4 + weight_bytes / 1e11)
    return [ResourceEstimate(PREDICTING_CAPTION, 3 * weight_bytes, worker_bytes, 0, seconds)]


def predict_images(model: Model, top_k: int, sources: list[Source]) -> PredictionTaskResult:
    """Read and classify one batch of images. This is the task that a worker runs."""
    apply_metadata = model.extractor.spec.normalizer.apply_metadata
    images = iter(read_tiles(sources, apply_metadata) if isinstance(sources[0], Tile) else sources)
    batch_predictions, failures, size_warning = [], [], None
    batch_size = choose_batch_size(model.extractor.spec)
    if model.extractor.spec.channels:
        # Long features should stay in the L3 cache, but each batch also reads all the weights.
        batch_size = min(batch_size, max(_MIN_SCORED_IMAGES, len(model.classes)))
    for offsets in split_into_batches(range(len(sources)), batch_size):
        inputs: dict[int, tuple[Array, Array]] = {}
        for offset, image in zip(offsets, images, strict=False):
            result, longest_side = _read_image(model, image)
            if isinstance(result, UnreadableFileError):
                failures.append(ReadFailure(offset, str(result)))
            else:
                inputs[offset] = result
            size_warning = size_warning or _get_size_warning(model, sources[offset], longest_side)
        if inputs:
            pixels, statistics = zip(*inputs.values(), strict=True)
            prediction_batch = model.predict_batch(model.extract_features(pixels), statistics)
            batch_predictions.append(Predictions.select_top(list(inputs), prediction_batch, top_k))
    return PredictionTaskResult(
        Predictions.concatenate(batch_predictions), failures, size_warning=size_warning
    )


def _read_image(
    model: Model, image: Source | UnreadableFileError
) -> tuple[tuple[Array, Array] | UnreadableFileError, int]:
    """Return `decode_model_inputs` or its error, and the longest side (0 if unknown)."""
    if isinstance(image, UnreadableFileError):
        return image, 0
    try:
        content = read_source(image)
        pixels, statistics = decode_model_inputs(model, content)
        longest_side = max(pixels.shape[:2])
        is_full_size = longest_side < model.extractor.spec.side
        return (pixels, statistics), longest_side if is_full_size else content.get_longest_side()
    except UnreadableFileError as error:
        # The file may be valid, but too large to decode whole.
        apply_metadata = model.extractor.spec.normalizer.apply_metadata
        extent = read_image_extent(image, apply_metadata) if isinstance(image, str) else None
        return error, max(extent.width, extent.height) if isinstance(extent, ImageExtent) else 0


def decode_model_inputs(model: Model, content: ImageContent) -> tuple[Array, Array]:
    """Decode `content` to pixels at the model's size, and to image statistics.

    The statistics are empty if the model has no out-of-distribution detector. Raise an error
    if decoding fails.
    """
    spec = model.extractor.spec
    pixels = content.decode_pixels(spec.side, spec.normalizer)
    if model.ood_detector is None:
        return pixels, np.empty(0)
    # The statistics of the training images were computed at the scan's size.
    return pixels, compute_image_statistics(
        get_composite_image(
            pixels if spec.side == SCAN_SIZE else content.decode_pixels(SCAN_SIZE, spec.normalizer)
        )
    )


def _get_size_warning(model: Model, source: Source, longest_side: int) -> str | None:
    """Return a warning if `longest_side` is far above that of the training images."""
    training_sides = model.summary.get("longest_sides")
    if not training_sides or longest_side <= _OVERSIZE_FACTOR * training_sides["large"]:
        return None
    median = training_sides["median"]
    if isinstance(source, Tile):
        return (
            f"The training images were about {median:,} pixels long, "
            f"and the tiles {longest_side:,}."
        )
    name = redact_url(source) if isinstance(source, str) else "An image"
    return (
        f"{name} is {longest_side:,} pixels long, and the training images about {median:,}. "
        "To label it piece by piece at full resolution, "
        f"give `dsc predict` the option --tile {median}."
    )


def choose_batch_size(spec: FeatureSpec, image_count: int | None = None) -> int:
    """Return the images per batch. A small `image_count` is still split among several cores."""
    max_size = features.IMAGES_PER_BLOCK if spec.channels or spec.network_bytes else 256
    return max_size if image_count is None else min(max_size, image_count // 16 + 1)


class SkipTracker:
    """Warns of each unreadable image, and raises InputError when there are too many."""

    def __init__(self, job: Job, image_count: int) -> None:
        self._job, self._image_count = job, image_count
        self._skipped_count = 0
        self._examples: list[SkippedImage] = []

    def record_failures(
        self, sources: Sequence[Source], failures: Sequence[ReadFailure], start: int = 0
    ) -> list[SkippedImage]:
        """Record the `failures` of the batch `sources`, whose first image has index `start`."""
        skipped = [
            SkippedImage(format_source_name(sources[offset], start + offset), reason)
            for offset, reason in failures
        ]
        self._skipped_count += len(skipped)
        self._examples = (self._examples + skipped)[:5]
        check_skipped(self._examples, self._image_count, self._skipped_count)
        # The job retains its warnings, so later ones bypass it to bound memory.
        is_retained = self._skipped_count <= _MAX_RETAINED_WARNINGS
        for path, reason in skipped:
            (self._job if is_retained else self._job.observer).show_warning(
                f"Skipped {path}: {reason}."
            )
        return skipped


def split_into_tiles(
    job: Job, model: Model, paths: Sequence[str], tile_size: int
) -> tuple[TileSequence, list[SkippedImage]]:
    """Divide the images into tiles of `tile_size` pixels, skipping unreadable headers."""
    if not len(paths):
        raise InputError("There are no images.")
    grids, failures = [], []
    # The plan needs the sizes before a cluster starts, so this process reads the headers.
    apply_metadata = model.extractor.spec.normalizer.apply_metadata
    extents = map_requests(partial(read_image_extent, apply_metadata=apply_metadata), paths)
    for index, (path, extent) in enumerate(zip(paths, extents, strict=True)):
        if isinstance(extent, ImageExtent):
            grids.append(TileGrid(path, extent, tile_size))
        else:
            failures.append(ReadFailure(index, str(extent)))
    return TileSequence(grids), SkipTracker(job, len(paths)).record_failures(paths, failures)


def extract_stored_features(
    job: Job, model: Model, sources: Sequence[Source]
) -> tuple[FeatureTable, Array, list[SkippedImage]]:
    """Extract features into the store.

    Return their table, each row's index in `sources`, and the unreadable images.
    """
    keys = compute_content_keys(job, sources)
    sources_by_key = {
        key: source
        for key, source in zip(keys, sources, strict=True)
        if not isinstance(key, UnreadableFileError)
    }
    locations, reasons = features.extract_to_store(job, model.extractor, sources_by_key)
    failures = [
        ReadFailure(index, reasons.get(key) or str(key))
        for index, key in enumerate(keys)
        if key not in locations
    ]
    skipped = SkipTracker(job, len(sources)).record_failures(sources, failures)
    indices = [index for index, key in enumerate(keys) if key in locations]
    table = FeatureTable.from_locations(
        model.extractor.spec.parts, [locations[keys[i]] for i in indices]
    )
    return table, np.array(indices), skipped
