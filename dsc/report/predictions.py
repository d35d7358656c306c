"""The report of a classifier's run: the counts, then the images that most need review."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsc.datasets.sources import SkippedImage, Source, format_source_name, read_source
from dsc.features.descriptors.bands import get_composite_image
from dsc.model.model import Model
from dsc.model.predictions import Predictions
from dsc.ood.shift import MIN_SHIFT_TEST_IMAGES
from dsc.pipeline.group_counts import GroupCounts
from dsc.pipeline.predictor import PredictionBatch
from dsc.pipeline.stages.landmark_thumbnails import LandmarkThumbnail, load_thumbnails
from dsc.report.explain.heat_maps import can_compute_heat_map, compute_occlusion_sensitivity
from dsc.report.image_encoding import build_data_url, encode_jpeg_url, overlay_heat_map
from dsc.report.rendering import render_page
from dsc.report.run_context import MAX_LISTED_ITEMS, DatasetCounts, build_run_context
from dsc.report.run_summary import SmallestItems
from dsc.runtime.job import Job
from dsc.runtime.threads import map_on_threads
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

MAX_EXPLAINED_IMAGES = 48
MAX_EXPLAINED_UNFAMILIAR_IMAGES = 32  # unless there are too few other images
NEIGHBOUR_COUNT = 4
_MAX_GROUP_TABLE_CLASSES = 4


class ReviewImage(NamedTuple):
    source: Source
    image_index: int
    class_indices: list[int]  # the label and the runner-up
    probabilities: list[float]
    is_unfamiliar: bool

    @property
    def path(self) -> str:
        return format_source_name(self.source, self.image_index)


class ReviewSelector:
    """Retains the unfamiliar images and the familiar ones that have the lowest probabilities."""

    def __init__(self) -> None:
        self.unfamiliar = SmallestItems[ReviewImage](MAX_LISTED_ITEMS)
        self.familiar = SmallestItems[ReviewImage](MAX_EXPLAINED_IMAGES)

    def add(self, batch: PredictionBatch[Predictions]) -> None:
        predictions = batch.predictions
        for image in map(
            ReviewImage,
            batch.sources,
            predictions.image_indices.tolist(),
            predictions.class_indices[:, :2].tolist(),
            predictions.probabilities[:, :2].tolist(),
            predictions.is_unfamiliar.tolist(),
            strict=True,
        ):
            items = self.unfamiliar if image.is_unfamiliar else self.familiar
            items.add(max(image.probabilities), image)

    def select_explained_images(self) -> list[ReviewImage]:
        """Return the images that get a card: first unfamiliar ones, then the least certain."""
        familiar = self.familiar.get_items()
        unfamiliar_count = max(
            MAX_EXPLAINED_UNFAMILIAR_IMAGES, MAX_EXPLAINED_IMAGES - len(familiar)
        )
        return (self.unfamiliar.get_items()[:unfamiliar_count] + familiar)[:MAX_EXPLAINED_IMAGES]


def render_prediction_page(
    job: Job,
    model: Model,
    overall: GroupCounts,
    groups: Sequence[GroupCounts],
    selector: ReviewSelector,
    skipped: list[SkippedImage],
    command: str,
) -> str:
    """Render the counts of all images and of each of `groups`, and explain the selected images."""
    counts = DatasetCounts(overall.image_count, len(model.classes), skipped)
    class_order = sorted(
        range(len(model.classes)), key=lambda index: -overall.predicted_counts[index]
    )
    return render_page(
        "prediction.html",
        "prediction.css",
        run=build_run_context(job, counts, model.settings, command),
        model=model,
        overall=overall,
        groups=sorted(groups, key=lambda group: not group.is_shifted),
        class_order=class_order,
        group_table_classes=class_order[:_MAX_GROUP_TABLE_CLASSES],
        min_shift_test_images=MIN_SHIFT_TEST_IMAGES,
        unfamiliar_paths=[image.path for image in selector.unfamiliar.get_items()],
        cards=build_prediction_cards(model, selector.select_explained_images(), job.store_url),
    )


def build_prediction_cards(
    model: Model, images: Sequence[ReviewImage], store_url: str | None
) -> list[dict[str, Any]]:
    """Return the template context of a card for each of `images` that is still readable."""
    cards = list(filter(None, map_on_threads(partial(_build_card, model), images)))
    if model.ood_detector is not None:
        neighbours = [neighbour for card in cards for neighbour in card["neighbours"]]
        indices = {neighbour["index"] for neighbour in neighbours}
        thumbnails = load_thumbnails(store_url, model.ood_detector.landmarks, indices)
        for neighbour in neighbours:
            path, jpeg = thumbnails.get(neighbour["index"], LandmarkThumbnail("", b""))
            neighbour.update(path=path, image=build_data_url(jpeg, "jpeg") if jpeg else None)
    return cards


def _build_card(model: Model, image: ReviewImage) -> dict[str, Any] | None:
    spec = model.extractor.spec
    try:
        pixels = read_source(image.source).decode_pixels(spec.side, spec.normalizer)
    except UnreadableFileError:
        return None
    composite, heat_map_url = get_composite_image(pixels), None
    if can_compute_heat_map(model):
        heat_map = compute_occlusion_sensitivity(model, pixels).heat_map
        heat_map_url = encode_jpeg_url(overlay_heat_map(composite, heat_map))
    labels = [model.classes[index] for index in image.class_indices]
    return {
        "path": image.path,
        "image": encode_jpeg_url(composite),
        "heat_map": heat_map_url,
        "top_predictions": list(zip(labels, image.probabilities, strict=True)),
        "is_ood": image.is_unfamiliar,
        "neighbours": _find_nearest_landmarks(model, pixels),
    }


def _find_nearest_landmarks(model: Model, pixels: Array) -> list[dict[str, Any]]:
    """Return the training landmarks whose features are the most similar to those of `pixels`."""
    if model.ood_detector is None:
        return []
    landmarks = model.ood_detector.landmarks
    features = model.extractor(pixels)[None].astype(np.float32)
    (cosines,) = landmarks.compute_cosines(model.ood_detector.sketcher(features))
    return [
        {
            "index": index,
            "label": model.classes[landmarks.labels[index]],
            "cosine": cosines[index],
        }
        for index in np.argsort(-cosines, kind="stable")[:NEIGHBOUR_COUNT].tolist()
    ]
