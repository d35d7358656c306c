"""The reports of an anomaly detector: score distributions, and maps over the worst images."""

from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np

from dsc.datasets.sources import SkippedImage, Source, format_source_name, read_source
from dsc.features.descriptors.bands import get_composite_image
from dsc.features.descriptors.patches import convert_to_grey
from dsc.model.anomaly import AnomalyModel
from dsc.pipeline.anomaly.prediction import AnomalyResults
from dsc.pipeline.predictor import PredictionBatch
from dsc.report.run_summary import RunSummary, SmallestItems
from dsc.runtime.job import Job
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array
lazy from dsc.pipeline.stages.anomaly_results import (
    AnomalyEvaluation,
    ScoredImages,
    TrainedDetector,
)
lazy from dsc.pipeline.stages.dataset import Dataset
lazy from dsc.report.charts import ChartLine, LineStyle, render_line_chart
lazy from dsc.report.image_encoding import BLUE, ORANGE, blend_colour, encode_jpeg_url
lazy from dsc.report.rendering import render_page
lazy from dsc.report.run_context import DatasetCounts, build_run_context

METRIC_HEADINGS = {
    "image_auroc": "image AUROC",
    "pixel_auroc": "pixel AUROC",
    "recall": "recall",
    "false_positive_rate": "false-positive rate",
}
_GALLERY_SIZE = 6  # images
_THUMBNAIL_SIZE = 320
_BIN_COUNT = 32


class _ShownImage(NamedTuple):
    source: Source
    name: str
    score: float


class AnomalySummary(RunSummary[AnomalyResults]):
    """The number of anomalies in a run, and for a page its scores and its worst images."""

    def __init__(self, model: AnomalyModel, with_page: bool) -> None:
        self._model, self._with_page = model, with_page
        self._image_count = self._anomaly_count = 0
        self._scores, self._worst = array("f"), SmallestItems[_ShownImage](4 * _GALLERY_SIZE)

    def add(self, batch: PredictionBatch[AnomalyResults]) -> None:
        results = batch.predictions
        self._image_count += len(results)
        self._anomaly_count += int(np.sum(results.scores > self._model.threshold))
        if self._with_page:
            self._scores.extend(scores := results.scores.tolist())
            for source, index, score in zip(
                batch.sources, results.image_indices, scores, strict=True
            ):
                self._worst.add(
                    -score, _ShownImage(source, format_source_name(source, index), score)
                )

    def format_closing_line(self) -> str:
        return (
            f"Anomalies: {self._anomaly_count:,} of {self._image_count:,} images, at a "
            f"false-positive rate of {self._model.false_positive_rate:g}."
        )

    def render_page(self, job: Job, skipped: list[SkippedImage], command: str) -> str:
        return _render_page(
            job,
            self._model,
            DatasetCounts(self._image_count, 2, skipped),
            command,
            "Anomalies in new images",
            {"Anomalies": f"{self._anomaly_count:,}"},
            {
                "Held-out normal images": self._model.normal_scores,
                "These images": np.array(self._scores),
            },
            {"The highest scores": self._worst.get_items()},
        )


def render_detector_page(
    job: Job, dataset: Dataset, detector: TrainedDetector, command: str
) -> str:
    """Render the report of `dsc train`."""
    model, held_out = detector
    figures = {"Normal images": f"{model.summary['normal_images']:,}"}
    if (recall := model.summary["cross_validated_recall"]) is not None:
        figures["Cross-validated recall"] = f"{recall:.1%}"
    return _render_page(
        job,
        model,
        DatasetCounts.from_dataset(dataset),
        command,
        "An anomaly detector",
        figures,
        *_describe_labelled_scores(dataset, held_out),
        note="The scores are held out, and the maps are those of the saved model.",
    )


def render_anomaly_evaluation_page(job: Job, evaluation: AnomalyEvaluation, command: str) -> str:
    """Render the report of `dsc evaluate`, with the first split of the best method."""
    rows = evaluation.build_method_rows()
    best = max(rows, key=lambda row: row["image_auroc"] or 0)
    model, images, _ = evaluation.results[best["method"]][0]
    figures = {
        heading[0].upper() + heading[1:]: f"{best[name]:.1%}"
        for name, heading in METRIC_HEADINGS.items()
        if best[name] is not None
    }
    return _render_page(
        job,
        model,
        DatasetCounts.from_dataset(evaluation.images),
        command,
        "Anomaly detection",
        figures,
        *_describe_labelled_scores(evaluation.images, images),
        note=f"Tested by {evaluation.protocol}. The scores and maps are those of the first split.",
        method_rows=rows if len(rows) > 1 else [],
    )


def _describe_labelled_scores(
    dataset: Dataset, images: ScoredImages
) -> tuple[dict[str, Array], dict[str, list[_ShownImage]]]:
    """Return the score distributions and the galleries of labelled images."""
    order = np.argsort(-images.scores, kind="stable")
    normal, anomalous = order[~images.is_anomalous[order]], order[images.is_anomalous[order]]
    galleries = {
        "Normal images with the highest scores": normal,
        "Anomalous images with the lowest scores": anomalous[::-1],
        "Anomalous images with the highest scores": anomalous[:-_GALLERY_SIZE],
    }
    return {"Normal": images.scores[normal], "Anomalous": images.scores[anomalous]}, {
        heading: [
            _ShownImage(
                dataset.sources[images.rows[i]], dataset.path(images.rows[i]), images.scores[i]
            )
            for i in indices[:_GALLERY_SIZE]
        ]
        for heading, indices in galleries.items()
    }


def _render_page(
    job: Job,
    model: AnomalyModel,
    counts: DatasetCounts,
    command: str,
    title: str,
    figures: Mapping[str, str],
    distributions: Mapping[str, Array],
    galleries: Mapping[str, Sequence[_ShownImage]],
    note: str = "",
    method_rows: Sequence[Mapping[str, Any]] = (),
) -> str:
    distributions = {name: scores for name, scores in distributions.items() if len(scores)}
    cards = {
        heading: _build_cards(model, images) for heading, images in galleries.items() if images
    }
    return render_page(
        "anomaly.html",
        run=build_run_context(job, counts, model.settings, command),
        model=model,
        heading=title,
        key_figures=figures,
        note=note,
        chart=_render_histograms(list(distributions.values()), model.threshold),
        distributions=distributions,
        galleries=cards,
        method_rows=method_rows,
        metric_headings=METRIC_HEADINGS,
    )


def _render_histograms(distributions: Sequence[Array], threshold: float) -> str:
    """Draw each distribution and the threshold. The last bin holds all higher scores."""
    scores = np.concatenate([*distributions, [threshold]])
    low = scores.min()
    high = max(min(scores.max(), threshold + 3 * (threshold - low)), low + 1e-3)
    lines = []
    for index, values in enumerate(distributions):
        counts, edges = np.histogram(values.clip(low, high), _BIN_COUNT, (low, high))
        x, y = np.repeat(edges, 2), np.pad(np.repeat(100 * counts / len(values), 2), 1)
        lines.append(ChartLine(x.tolist(), y.tolist(), style=LineStyle(index)))
    top = max(max(line.y) for line in lines)
    heights = np.linspace(0, top, _BIN_COUNT).tolist()  # a line of few points would get markers
    lines.append(ChartLine([threshold] * len(heights), heights, style=LineStyle(7, 1)))
    return render_line_chart(lines, "anomaly score", "% of the images")


def _build_cards(model: AnomalyModel, images: Sequence[_ShownImage]) -> list[dict[str, Any]]:
    cards = []
    for source, name, score in images:
        with suppress(UnreadableFileError):  # the file has changed since it was scored
            content = read_source(source)
            detection = model.detect_anomalies(content)
            pixels = get_composite_image(
                content.decode_pixels(_THUMBNAIL_SIZE, model.spec.normalizer)
            )
            grey = convert_to_grey(pixels)
            # A maximum filter keeps a small defect visible in the thumbnail.
            width = detection.coarse_map.shape[1] // grey.shape[1] + 1
            heat = cv2.resize(
                cv2.dilate(detection.coarse_map, np.ones((width, width))), grey.shape[::-1]
            )
            low, high = np.median(heat), max(heat.max(), 0)
            alpha = ((heat - low) / max(high - low, 1e-6)).clip(0, 1) ** 2
            overlay = blend_colour(50 + 0.8 * grey[..., None], ORANGE, 0.85 * alpha).astype(
                np.uint8
            )
            box = np.multiply(detection.box, grey.shape[1] / detection.size[0])
            cv2.rectangle(overlay, np.ceil(box).astype(int).tolist(), BLUE.tolist(), 1)
            urls = {"image": encode_jpeg_url(pixels), "map": encode_jpeg_url(overlay)}
            cards.append({"path": name, "score": score, **urls})
    return cards
