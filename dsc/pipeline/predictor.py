"""The interface through which `Predict` applies any kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

from dsc.cache.journal import hash_file_versions
from dsc.datasets.sources import SkippedImage, Source
from dsc.model.predictions import BatchResult
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.prediction import PredictionTaskResult
from dsc.runtime.images import map_images
from dsc.runtime.job import Job


class PredictionBatch[Result: BatchResult](NamedTuple):
    """A batch of results as the client receives it."""

    sources: list[Source]  # one for each row of `predictions`
    predictions: Result  # `image_indices` index all the images of the run
    skipped: list[SkippedImage]
    groups: list[str] | None = None  # one for each row, if the run has groups


class Predictor[Result: BatchResult](ABC):
    """A model with the options of one run. It is pickled and sent to the workers."""

    result_type: ClassVar[type[BatchResult]]
    model: Any  # with `method` and `classes`

    @property
    @abstractmethod
    def key(self) -> Any:
        """The options and versions that affect a result, besides the saved model and the image."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The names of the output columns that follow `path`."""

    @abstractmethod
    def format_rows(self, result: Result) -> list[list[Any]]:
        """Return the cells of `columns` for each image of a non-empty `result`."""

    @abstractmethod
    def choose_batch_size(self, image_count: int) -> int:
        """Return the images per task in a run of `image_count` images."""

    @abstractmethod
    def estimate_resources(self, workload: WorkloadSize) -> list[ResourceEstimate]:
        """Estimate the memory and time of the run."""

    def get_notes(self) -> list[str]:
        """Return what the user should know about the model before the run."""
        return []

    def predict_images(self, sources: list[Source]) -> PredictionTaskResult:
        """Read and predict one batch on a worker. Required unless `map_batches` is overridden."""
        raise NotImplementedError

    def map_batches(
        self, job: Job, batches: Iterable[list[Source]], with_stamp: bool
    ) -> Iterator[PredictionTaskResult]:
        """Yield the result of each batch, in order. This runs on the client.

        With `with_stamp`, a result's `batch_stamp` is `hash_file_versions` of its batch.
        """
        return map_images(job, partial(predict_batch, self, with_stamp), batches)

    def postprocess_batches(
        self, batches: Iterator[PredictionBatch[Result]]
    ) -> Iterator[PredictionBatch[Result]]:
        """Transform the stream of results on the client, after the journal has recorded them."""
        return batches


def predict_batch(
    predictor: Predictor[Any], with_stamp: bool, sources: list[Source]
) -> PredictionTaskResult:
    # The stamp precedes the reads, so that a concurrent modification invalidates it.
    batch_stamp = hash_file_versions(sources) if with_stamp else ""
    return predictor.predict_images(sources)._replace(batch_stamp=batch_stamp)
