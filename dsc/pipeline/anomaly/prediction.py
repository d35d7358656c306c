"""Applying an anomaly detector to batches of new images, and writing their maps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dsc.anomaly.channels import AnomalyChannel
from dsc.anomaly.metrics import compute_p_values
from dsc.cache.journal import hash_file_versions
from dsc.datasets.sources import Source, read_source
from dsc.model.anomaly import AnomalyModel
from dsc.model.predictions import BatchResult
from dsc.pipeline.predictor import Predictor
from dsc.pipeline.stages.estimate import DECODING_BYTES, ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.prediction import PREDICTING_CAPTION, PredictionTaskResult, ReadFailure
from dsc.runtime.images import map_images
from dsc.runtime.job import Job
from dsc.runtime.threads import map_on_threads
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array
lazy from dsc.imaging.maps import MapBlock, write_map

_MAX_SIZE_RATIO = 1.5  # between a new image's longest side and those of the training images


@dataclass(frozen=True, eq=False)
class AnomalyResults(BatchResult):
    scores: Array  # (image,)
    boxes: Array  # (image, 4): the x, y, width and height of the strongest region


@dataclass(frozen=True, eq=False)
class AnomalyPredictor(Predictor[AnomalyResults]):
    """A detector. `maps_directory` and `map_urls`, by image path, are those of `--maps`."""

    result_type = AnomalyResults

    model: AnomalyModel
    maps_directory: str | None = None
    map_urls: Mapping[str, str] = field(default_factory=dict)

    @property
    def key(self) -> Any:
        return self.model.spec, self.maps_directory

    @property
    def columns(self) -> list[str]:
        return ["label", "anomaly_score", "p_value", "x", "y", "width", "height"]

    def get_notes(self) -> list[str]:
        return list(filter(None, [self.model.rate_warning]))

    def format_rows(self, result: AnomalyResults) -> list[list[Any]]:
        model = self.model
        p_values, threshold = compute_p_values(result.scores, model.normal_scores), model.threshold
        rows = zip(result.scores.tolist(), p_values.tolist(), result.boxes.tolist(), strict=True)
        return [
            [model.classes[score > threshold], round(score, 4), round(p_value, 6), *box]
            for score, p_value, box in rows
        ]

    def choose_batch_size(self, image_count: int) -> int:
        return min(16, image_count // 16 + 1)

    def estimate_resources(self, workload: WorkloadSize) -> list[ResourceEstimate]:
        spec, pixel_count = self.model.spec, self.model.summary["longest_sides"]["max"] ** 2
        worker_bytes, seconds = estimate_image_cost(
            spec.channels, pixel_count, spec.normalizer.bands
        )
        return [
            ResourceEstimate(PREDICTING_CAPTION, 0, worker_bytes, 0, seconds * workload.image_count)
        ]

    def map_batches(
        self, job: Job, batches: Iterable[list[Source]], with_stamp: bool
    ) -> Iterator[PredictionTaskResult]:
        """Send each image with its map's URL, so that no task carries all of `map_urls`."""
        items = (
            [(self.map_urls[source] if self.map_urls else None, source) for source in batch]
            for batch in batches
        )
        return map_images(job, partial(detect_in_images, self.model, with_stamp), items)


def detect_in_images(
    model: AnomalyModel, with_stamp: bool, images: list[tuple[str | None, Source]]
) -> PredictionTaskResult:
    """Score each (map URL or None, source), and write its map. This runs on a worker."""
    batch_stamp = hash_file_versions([source for _, source in images]) if with_stamp else ""
    offsets, scores, boxes, failures, size_warning = [], [], [], [], None
    map_channels: Any = map_on_threads if len(images) == 1 else map  # for a camera's latency
    for offset, (map_url, source) in enumerate(images):
        try:
            detection = model.detect_anomalies(read_source(source), map_channels)
        except UnreadableFileError as error:
            failures.append(ReadFailure(offset, str(error)))
            continue
        offsets.append(offset)
        scores.append(detection.score)
        boxes.append(detection.box)
        size_warning = size_warning or _get_size_warning(model, max(detection.size))
        if map_url:
            write_map(map_url, source, [MapBlock(0, 0, detection.compute_map())])
    results = AnomalyResults(np.array(offsets, int), np.array(scores), np.array(boxes, int))
    return PredictionTaskResult(
        results, failures, batch_stamp=batch_stamp, size_warning=size_warning
    )


def estimate_image_cost(
    channels: Sequence[AnomalyChannel], pixel_count: int, band_count: int
) -> tuple[int, float]:
    """Estimate the peak bytes and the seconds to decode and score one image."""
    network_bytes = max(getattr(channel.descriptor, "memory", 0) for channel in channels)
    image_bytes = pixel_count * (10 * max(band_count, 3) + len(channels))
    seconds = pixel_count * (3e-8 + 4e-9 * len(channels)) + 0.2 * bool(network_bytes)
    return DECODING_BYTES + network_bytes + image_bytes, seconds


def _get_size_warning(model: AnomalyModel, longest_side: int) -> str | None:
    sides = model.summary["longest_sides"]
    if sides["min"] / _MAX_SIZE_RATIO <= longest_side <= sides["max"] * _MAX_SIZE_RATIO:
        return None
    return (
        f"An image is {longest_side:,} pixels long, and the training images {sides['min']:,} to "
        f"{sides['max']:,}. The false-positive rate holds only at the same size."
    )
