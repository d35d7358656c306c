"""The predictor of a classifier, with its class priors and its decision threshold."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import Any, Literal, Self

import numpy as np

from dsc.datasets.sources import Source
from dsc.model.model import NO_OOD_DETECTOR_MESSAGE, Model
from dsc.model.operating_point import OperatingPoint, find_operating_point
from dsc.model.predictions import Predictions
from dsc.pipeline.group_counts import GroupCounter
from dsc.pipeline.predictor import PredictionBatch, Predictor
from dsc.pipeline.stages import prediction
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.types import Array

type Priors = Literal["uniform", "training", "estimated"]
type ClassBatch = PredictionBatch[Predictions]

_PSEUDO_COUNT = 0.5  # added to each estimated count, so that no prior is 0


@dataclass(frozen=True, eq=False)
class ClassPredictor(Predictor[Predictions]):
    """Predicts the `top` most probable classes of each image.

    The workers assume uniform priors. `priors` and `operating_point` are applied on the client.
    """

    result_type = Predictions

    model: Model
    top: int = 1
    priors: Priors = "uniform"
    operating_point: OperatingPoint | None = None
    with_scores: bool = False  # whether the consumer needs `Predictions.scores`

    @classmethod
    def from_options(
        cls,
        model: Model,
        top: int = 1,
        priors: Priors = "uniform",
        normal_label: str | None = None,
        false_positive_rate: float | None = None,
        with_scores: bool = False,
    ) -> Self:
        """Create a predictor. Raise InputError if `model` does not support an option."""
        if priors != "uniform":
            model.get_quantifier(f"--priors {priors}")
        operating_point = find_operating_point(model, normal_label, false_positive_rate)
        return cls(model, top, priors, operating_point, with_scores)

    @property
    def _is_reranked(self) -> bool:
        return self.priors != "uniform" or self.operating_point is not None

    @property
    def _rank_count(self) -> int:
        """The classes that a worker returns. The report shows two."""
        return len(self.model.classes) if self._is_reranked else max(self.top, 2)

    @property
    def _returns_scores(self) -> bool:
        return self.with_scores or self._is_reranked

    @property
    def key(self) -> Any:
        return self._rank_count, self._returns_scores, self.model.extractor.spec

    @property
    def columns(self) -> list[str]:
        ranks = range(2, min(self.top, len(self.model.classes)) + 1)
        suffixes = ["", *(f"_{rank}" for rank in ranks)]
        ranked = [name + suffix for suffix in suffixes for name in ("label", "score")]
        return [*ranked, "unfamiliar"]

    def format_rows(self, result: Predictions) -> list[list[Any]]:
        rows = []
        for class_indices, probabilities, is_unfamiliar in zip(
            result.class_indices[:, : self.top].tolist(),
            result.probabilities[:, : self.top].tolist(),
            result.is_unfamiliar.tolist(),
            strict=True,
        ):
            row: list[Any] = []
            for class_index, probability in zip(class_indices, probabilities, strict=True):
                row += self.model.classes[class_index], round(probability, 4)
            rows.append([*row, None if self.model.ood_detector is None else is_unfamiliar])
        return rows

    def choose_batch_size(self, image_count: int) -> int:
        return prediction.choose_batch_size(self.model.extractor.spec, image_count)

    def estimate_resources(self, workload: WorkloadSize) -> list[ResourceEstimate]:
        return prediction.estimate_resources(self.model.extractor.spec, workload)

    def get_notes(self) -> list[str]:
        notes = [NO_OOD_DETECTOR_MESSAGE] if self.model.ood_detector is None else []
        if self.operating_point:
            notes.append(self.operating_point.format_description(self.model.classes))
        return notes

    def predict_images(self, sources: list[Source]) -> prediction.PredictionTaskResult:
        result = prediction.predict_images(self.model, self._rank_count, sources)
        if self._returns_scores:
            return result
        no_scores = np.empty((len(result.predictions), 0), np.float32)
        return result._replace(predictions=replace(result.predictions, scores=no_scores))

    def postprocess_batches(self, batches: Iterator[ClassBatch]) -> Iterator[ClassBatch]:
        if not self._is_reranked:
            return batches
        if self.priors == "estimated":
            return self._rerank_with_estimated_priors(batches)
        quantifier = self.model.get_quantifier("--priors")
        priors = quantifier.class_sizes if self.priors == "training" else None
        return (self._rerank_batch(batch, priors) for batch in batches)

    def _rerank_with_estimated_priors(self, batches: Iterator[ClassBatch]) -> Iterator[ClassBatch]:
        """Buffer `batches` on disk until each group's class proportions are known."""
        counter, batch_count = GroupCounter(self.model, with_estimates=True), 0
        with TemporaryFile() as spool:
            for batch in batches:
                if batch.sources:
                    counter.add(batch)
                pickle.dump(batch, spool)
                batch_count += 1
            priors_by_group = {
                group.name: group.estimate.counts + _PSEUDO_COUNT
                for group in counter.iter_group_counts()
                if group.estimate
            }
            spool.seek(0)
            for _ in range(batch_count):
                batch = pickle.load(spool)
                names = batch.groups or [""] * len(batch.sources)
                yield self._rerank_batch(batch, np.array([priors_by_group[name] for name in names]))

    def _rerank_batch(self, batch: ClassBatch, priors: Array | None) -> ClassBatch:
        """Apply unnormalized `priors` of shape (class,) or (image, class), and the threshold."""
        if not batch.sources:
            return batch
        result = batch.predictions
        probabilities = np.empty(result.probabilities.shape)
        np.put_along_axis(probabilities, result.class_indices, result.probabilities, axis=1)
        if priors is not None:
            # Priors say nothing about an unfamiliar image, and would make its score confident.
            quantifier = self.model.get_quantifier("--priors")
            posteriors = quantifier.compute_posteriors(result.scores, priors)
            probabilities = np.where(result.is_unfamiliar[:, None], probabilities, posteriors)
        if self.operating_point:
            classes = self.operating_point.predict_classes(result.scores)
            order = np.column_stack([classes, 1 - classes])
        else:
            order = np.argsort(-probabilities, axis=1, kind="stable")[:, : max(self.top, 2)]
        probabilities = np.take_along_axis(probabilities, order, axis=1)
        return batch._replace(
            predictions=replace(result, class_indices=order, probabilities=probabilities)
        )
