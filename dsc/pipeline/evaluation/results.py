"""The results of an evaluation, and their conversion to tables."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
lazy from pandas import DataFrame

from dsc.classifiers.calibration import compute_calibration_error
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.model import Model
from dsc.pipeline.evaluation import metrics
from dsc.pipeline.evaluation.grid import LabelNoise
from dsc.pipeline.evaluation.intervals import ConfidenceInterval
from dsc.pipeline.evaluation.metrics import MeanStd
from dsc.pipeline.evaluation.splits import DEFAULT_REPEAT_COUNT, Splits
from dsc.pipeline.stages.dataset import Dataset
from dsc.types import Array

_METRICS = metrics.accuracy, metrics.balanced_accuracy, metrics.kappa


@dataclass
class VariantResult:
    """The predictions and scores of one variant: method, repair, grid point and label noise."""

    method: str
    repair: str
    settings: dict[str, Any]
    point: dict[str, Any]  # the grid values
    noise: LabelNoise
    splits: Splits
    predicted: list[Array]  # for each split, the class ids of its test rows
    confidence: list[
        Array
    ]  # a probability if `compute_calibration_error` is among the scores, else a rank
    scores: dict[str, MeanStd] = field(default_factory=dict)
    split_scores: list[dict[str, float]] = field(default_factory=list)
    behind_best: ConfidenceInterval | None = (
        None  # paired difference from the best, same splits and noise
    )
    config: PipelineConfig | None = None
    model: Model | None = None  # instead of a config, if a saved model was scored
    on_training_images: bool = False

    @property
    def test_rows(self) -> Array:
        return np.concatenate([split.test for split in self.splits.splits])

    @property
    def needs_more_splits(self) -> bool:
        """Whether the difference from the best is inconclusive, and rests on few splits."""
        difference, split_count = self.behind_best, len(self.splits.splits)
        is_inconclusive = difference is not None and difference.low < 0 <= difference.high
        return is_inconclusive and 1 < split_count < DEFAULT_REPEAT_COUNT

    def compute_scores(
        self, labels: Array, calibrated: bool, repair_scores: list[dict[str, float]]
    ) -> None:
        """Set `scores` and `split_scores`.

        `labels` holds the true labels of all rows. `repair_scores` has one item for each split, or
        is empty.
        """
        split_labels = [labels[split.test] for split in self.splits.splits]
        for split_index, (true_labels, predicted) in enumerate(
            zip(split_labels, self.predicted, strict=True)
        ):
            scores = {metric.__name__: metric(true_labels, predicted) for metric in _METRICS}
            if calibrated:
                error = compute_calibration_error(
                    self.confidence[split_index], true_labels == predicted
                )
                scores["calibration_error"] = error
            self.split_scores.append(scores | (repair_scores[split_index] if repair_scores else {}))
        for name in dict.fromkeys(
            name for scores_by_name in self.split_scores for name in scores_by_name
        ):
            self.scores[name] = MeanStd.from_values(
                [s[name] for s in self.split_scores if name in s]
            )
        # A fold may test only some classes, so the means are computed on the pooled predictions.
        for metric in _METRICS:
            mean = metric(np.concatenate(split_labels), np.concatenate(self.predicted))
            self.scores[metric.__name__] = self.scores[metric.__name__]._replace(mean=mean)

    def as_json(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "repair": self.repair,
            "grid": self.point,
            "label_noise": self.noise.rate,
            "noise_kind": self.noise.kind,
            "splits": len(self.splits.splits),
            "split": self.splits.description,
            **{name: mean_std._asdict() for name, mean_std in self.scores.items()},
            "difference_from_best": self.behind_best and self.behind_best._asdict(),
            "split_scores": self.split_scores,
            "training_accuracy": self.on_training_images,
            "settings": self.settings,
        }

    def get_variant_columns(self) -> dict[str, Any]:
        """Return the table columns that identify this variant."""
        columns = {"method": self.method, "repair": self.repair, "label_noise": self.noise.rate}
        return columns | self.point


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The outcome of `dsc.evaluate`: see `table`, `splits` and `predictions`."""

    images: Dataset
    classes: list[str]  # those of the images, then any that only a saved model has
    results: list[VariantResult]
    left_out: int = 0  # the number of images excluded as a saved model's training images or groups

    @cached_property
    def table(self) -> DataFrame:
        """A row for each variant: its scores with their deviations over splits (`accuracy`,
        `accuracy_std` and so on), and `difference_from_best` between `difference_low` and
        `difference_high`.
        """
        rows = []
        for result in self.results:
            row = result.get_variant_columns() | {"splits": len(result.splits.splits)}
            for name, (mean, std) in result.scores.items():
                row |= {name: mean, f"{name}_std": std}
            column_names = "difference_from_best", "difference_low", "difference_high"
            rows.append(
                row | dict(zip(column_names, result.behind_best or [np.nan] * 3, strict=True))
            )
        return DataFrame(rows)

    @cached_property
    def splits(self) -> DataFrame:
        """A row for each variant and split, with its sizes and scores."""
        return DataFrame(self.build_split_rows())

    @cached_property
    def predictions(self) -> DataFrame:
        """A row for each variant, split and test image: its `path`, `label` and `predicted`."""
        images, classes = self.images, self.classes
        return DataFrame(
            [
                result.get_variant_columns()
                | {"split": split_index, "path": images.get_csv_path(row)}
                | {"label": classes[images.labels[row]], "predicted": classes[predicted]}
                for result in self.results
                for split_index, (_, test) in enumerate(result.splits.splits)
                for row, predicted in zip(test, result.predicted[split_index], strict=True)
            ]
        )

    def build_split_rows(self) -> list[dict[str, Any]]:
        """Return one record for each variant and split, with its sizes and scores."""
        return [
            result.get_variant_columns()
            | {"split": split_index, "train_images": len(train), "test_images": len(test)}
            | result.split_scores[split_index]
            for result in self.results
            for split_index, (train, test) in enumerate(result.splits.splits)
        ]

    def __repr__(self) -> str:
        return repr(self.table)
