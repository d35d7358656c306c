"""The outputs of the stages that train and evaluate an anomaly detector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from pandas import DataFrame

from dsc.anomaly.metrics import compute_auroc
from dsc.model.anomaly import AnomalyModel
from dsc.pipeline.stages.dataset import Dataset
from dsc.types import Array

METRIC_NAMES = "image_auroc", "pixel_auroc", "recall", "false_positive_rate"


class ScoredImages(NamedTuple):
    """Rows of a data set, scored by dictionaries that were learned without them."""

    rows: Array
    scores: Array
    is_anomalous: Array


class TrainedDetector(NamedTuple):
    model: AnomalyModel
    held_out: ScoredImages


class SplitResult(NamedTuple):
    """One detector on one test set."""

    model: AnomalyModel
    images: ScoredImages
    pixel_auroc: float | None

    def compute_metrics(self) -> dict[str, float | None]:
        """Return `METRIC_NAMES`. One is None if the test set lacks the images that it needs."""
        _, scores, is_anomalous = self.images
        recall, false_positive_rate = (
            float(np.mean(scores[mask] > self.model.threshold)) if mask.any() else None
            for mask in (is_anomalous, ~is_anomalous)
        )
        values = compute_auroc(scores, is_anomalous), self.pixel_auroc, recall, false_positive_rate
        return dict(zip(METRIC_NAMES, values, strict=True))


@dataclass(frozen=True, eq=False)
class AnomalyEvaluation:
    """The result of `dsc.evaluate` for anomaly detectors."""

    images: Dataset
    results: Mapping[str, Sequence[SplitResult]]  # by method
    protocol: str

    def build_split_rows(self) -> list[dict[str, Any]]:
        return [
            {
                "method": method,
                "split": index,
                "normal_images": int(np.sum(~result.images.is_anomalous)),
                "anomalous_images": int(np.sum(result.images.is_anomalous)),
                **result.compute_metrics(),
            }
            for method, results in self.results.items()
            for index, result in enumerate(results)
        ]

    def build_method_rows(self) -> list[dict[str, Any]]:
        """Return each method's metrics, as means over the splits in which they are defined."""
        rows = []
        for method, results in self.results.items():
            metrics, row = [result.compute_metrics() for result in results], {}
            for name in METRIC_NAMES:
                values = [value for split in metrics if (value := split[name]) is not None]
                row[name] = float(np.mean(values)) if values else None
            rows.append({"method": method, **row})
        return rows

    @property
    def table(self) -> DataFrame:
        """A row for each method."""
        return DataFrame(self.build_method_rows())

    @property
    def splits(self) -> DataFrame:
        """A row for each method and split."""
        return DataFrame(self.build_split_rows())

    @property
    def predictions(self) -> DataFrame:
        """A row for each method, split and test image."""
        dataset = self.images
        rows = [
            (
                method,
                index,
                dataset.get_csv_path(row),
                dataset.classes[dataset.labels[row]],
                model.classes[score > model.threshold],
                score,
            )
            for method, results in self.results.items()
            for index, (model, images, _) in enumerate(results)
            for row, score in zip(images.rows.tolist(), images.scores.tolist(), strict=True)
        ]
        return DataFrame(
            rows, columns=["method", "split", "path", "label", "predicted", "anomaly_score"]
        )
