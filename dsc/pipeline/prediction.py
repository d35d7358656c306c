"""The stage that streams the predictions of any kind of model, and resumes from a journal."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, islice
from typing import Any

from dsc.cache.journal import Journal
from dsc.datasets.path_groups import ImageGroups
from dsc.datasets.sources import Source, iter_probe_paths
from dsc.errors import InputError
from dsc.imaging.tiles.grid import TileSequence
from dsc.model.model import Model, ModelOutput
from dsc.model.pixel_scorer import is_region_model
from dsc.model.predictions import BatchResult, Predictions
from dsc.pipeline.class_predictor import ClassPredictor
from dsc.pipeline.predictor import PredictionBatch, Predictor
from dsc.pipeline.stage import CacheView, Stage, State
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.prediction import (
    PREDICTING_CAPTION,
    PredictionTaskResult,
    ReadFailure,
    SkipTracker,
)
from dsc.runtime.job import Job
lazy from dsc.pipeline.maps.predictor import MapPredictor, create_mapper


@dataclass(frozen=True, eq=False)
class Predict(Stage):
    """Apply `predictor` to each image, in constant memory.

    The output goes to `on_batch` in the order of `sources`, not to a `State`. The cache is
    `journal`, not the store; it requires that `sources` are paths or tiles.
    """

    predictor: Predictor[Any]
    sources: Sequence[Source]
    on_batch: Callable[[PredictionBatch[Any]], None]
    journal: Journal | None = None
    groups: ImageGroups | None = None

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        return self.predictor.estimate_resources(shape)

    def find_cached(self, cache: CacheView | None = None) -> float:
        """Return the fraction of the images that an interrupted run has completed."""
        replayed = self.journal.replay_batches(self._split_batches()) if self.journal else ()
        return sum(len(images) for images, _ in replayed) / len(self.sources)

    def run(self, job: Job, state: State | None = None) -> None:
        if not len(self.sources):
            raise InputError("There are no images.")
        with closing(self._iter_results(job)) as results:
            for batch in self.predictor.postprocess_batches(self._iter_batches(job, results)):
                self.on_batch(batch)

    def _iter_batches(
        self, job: Job, results: Iterator[PredictionTaskResult]
    ) -> Iterator[PredictionBatch[Any]]:
        """Yield each of `results` with its sources and groups, and report unreadable images."""
        tracker, start = SkipTracker(job, len(self.sources)), 0
        for images, result in zip(self._split_batches(), results, strict=True):
            readable_sources = [images[offset] for offset in result.predictions.image_indices]
            predictions = result.predictions.shift_indices(start)
            skipped = tracker.record_failures(images, result.failures, start)
            groups = self.groups.get_names(predictions.image_indices) if self.groups else None
            yield PredictionBatch(readable_sources, predictions, skipped, groups)
            start += len(images)

    def _iter_results(self, job: Job) -> Generator[PredictionTaskResult]:
        """Yield each batch's result: first from the journal, then from the workers."""
        journal, replayed_batch_count = self.journal, 0
        total_count = remaining_count = len(self.sources)
        if job.cluster_config.is_remote:
            job.register_inputs(iter_probe_paths(self.sources))
        if journal:
            for images, arrays in journal.replay_batches(self._split_batches(), truncate=True):
                remaining_count -= len(images)
                replayed_batch_count += 1
                yield self._retry_failures(job, images, self.predictor.result_type(**arrays))
        if completed_count := total_count - remaining_count:
            job.show_info(f"An interrupted run had finished {completed_count:,} of these images.")
        remaining = islice(self._split_batches(), replayed_batch_count, None)
        unit, has_warned = "tiles" if isinstance(self.sources, TileSequence) else "images", False
        with job.open_stage(
            PREDICTING_CAPTION, remaining_count, unit, remaining_count / total_count
        ) as progress:
            for result in self.predictor.map_batches(job, remaining, journal is not None):
                if result.size_warning and not has_warned:
                    job.show_warning(result.size_warning)
                    has_warned = True
                if journal:
                    try:
                        journal.append_batch(result.batch_stamp, vars(result.predictions))
                    except OSError:
                        job.show_info(
                            f"Cannot write {journal.file}, so an interrupted run would start over."
                        )
                        journal = None
                job.advance_stage(progress, len(result.predictions) + len(result.failures))
                yield result

    def _retry_failures(
        self, job: Job, images: Sequence[Source], predictions: BatchResult
    ) -> PredictionTaskResult:
        """Complete a replayed batch by reading again the `images` without `predictions`."""
        offsets = sorted(set(range(len(images))) - set(predictions.image_indices.tolist()))
        if not offsets:
            return PredictionTaskResult(predictions, [])
        results = self.predictor.map_batches(job, [[images[offset]] for offset in offsets], False)
        partial_predictions, failures = [predictions], []
        for offset, result in zip(offsets, results, strict=True):
            partial_predictions.append(result.predictions.shift_indices(offset))
            failures += [ReadFailure(offset, failure.reason) for failure in result.failures]
        return PredictionTaskResult(type(predictions).concatenate(partial_predictions), failures)

    def _split_batches(self) -> Iterator[list[Source]]:
        batch_size = self.predictor.choose_batch_size(len(self.sources))
        if isinstance(self.sources, TileSequence):
            return self.sources.iterate_batches(batch_size)
        return map(list, batched(self.sources, batch_size, strict=False))


def collect_results[Result: BatchResult](
    job: Job, predictor: Predictor[Result], sources: Sequence[Source]
) -> Result:
    """Run `Predict`, and collect its output in memory."""
    results: list[Result] = []
    Predict(predictor, sources, lambda batch: results.append(batch.predictions)).run(job)
    return type(results[0]).concatenate(results)


def predict(job: Job, model: Model, sources: Sequence[Source], top: int = 1) -> Predictions:
    """Return the `top` most probable classes of each of `sources`."""
    if is_region_model(model):
        results = collect_results(job, MapPredictor(create_mapper(model), sources), sources)
        output = ModelOutput(results.probabilities, None)
        return Predictions.select_top(results.image_indices.tolist(), output, top)
    return collect_results(job, ClassPredictor.from_options(model, top), sources)
