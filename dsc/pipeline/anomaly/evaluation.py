"""`dsc evaluate --method anomaly`: image and pixel AUROC, and the errors at the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsc.anomaly.metrics import compute_histogram_auroc, count_pixel_scores
from dsc.batches import split_into_batches
from dsc.datasets.defect_masks import find_defect_mask, read_defect_mask
from dsc.datasets.sources import Source, format_source_name, read_source
from dsc.errors import InputError
from dsc.model.anomaly import AnomalyModel
from dsc.pipeline.anomaly.prediction import AnomalyPredictor
from dsc.pipeline.anomaly.residuals import choose_batch_size
from dsc.pipeline.anomaly.training import TrainDetector, get_anomaly_mask
from dsc.pipeline.evaluation.splits import SplitSpec
from dsc.pipeline.stage import Stage, State
from dsc.pipeline.stages.anomaly_results import AnomalyEvaluation, ScoredImages, SplitResult
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.prediction import PREDICTING_CAPTION
from dsc.runtime.images import map_images
from dsc.runtime.job import Job
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array


@dataclass(frozen=True, eq=False)
class CompareDetectors(Stage):
    """Train and test each detector on the same splits."""

    trainers: Sequence[TrainDetector]
    split_spec: SplitSpec

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        steps = []
        for trainer in self.trainers:
            *_, scoring = training_steps = trainer.estimate(shape)
            seconds = scoring.seconds * (shape.image_count / shape.train_count - 1)
            steps += [
                *training_steps,
                ResourceEstimate(PREDICTING_CAPTION, 0, scoring.worker, 0, seconds),
            ]
        return steps * shape.problem_count

    def run(self, job: Job, state: State) -> None:
        dataset, test_mask = state.images, state.inputs.get_test_mask(state.images)
        splits = self.split_spec.make_splits(dataset, job.seed, test_mask)
        if test_mask is not None and (
            excluded_count := test_mask.sum() - len(splits.splits[0].test)
        ):
            job.show_warning(
                f"Left out {excluded_count:,} test images that repeat another, or are "
                "near-duplicates of a training image or in a group with one."
            )
        results = {
            trainer.config.method: [
                score_test_rows(job, trainer.fit_detector(job, dataset, train).model, dataset, test)
                for train, test in splits.splits
            ]
            for trainer in self.trainers
        }
        state.anomaly_evaluation = AnomalyEvaluation(dataset, results, splits.description)


@dataclass(frozen=True, eq=False)
class ScoreSavedDetector(Stage):
    """Test a trained detector on the images that share no group with its training images."""

    model: AnomalyModel

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        return AnomalyPredictor(self.model).estimate_resources(shape)

    def run(self, job: Job, state: State) -> None:
        dataset = state.images
        training_groups = dataset.groups[np.isin(dataset.short_hashes, self.model.training_hashes)]
        rows = np.flatnonzero(~np.isin(dataset.groups, training_groups))
        if not len(rows):
            raise InputError("The model was trained on all these images. Give new ones.")
        if excluded_count := len(dataset) - len(rows):
            job.show_warning(
                f"Left out {excluded_count:,} images that the model was trained on, or others of "
                "their groups."
            )
        result = score_test_rows(
            job, self.model, dataset, rows[dataset.find_distinct_indices(rows)]
        )
        if self.model.rate_warning:
            job.show_warning(self.model.rate_warning)
        state.anomaly_evaluation = AnomalyEvaluation(
            dataset, {self.model.method: [result]}, "a saved model"
        )


def score_test_rows(job: Job, model: AnomalyModel, dataset: Dataset, rows: Array) -> SplitResult:
    """Score `rows`. The pixel AUROC covers the normal images, and the anomalies with a mask."""
    is_anomalous = get_anomaly_mask(dataset, model.normal_label)[rows]
    anomalies = [dataset.sources[row] for row in rows[is_anomalous]]
    masks = dict(zip(rows[is_anomalous], map_requests(find_defect_mask, anomalies), strict=True))
    if (mask_count := sum(map(bool, masks.values()))) not in (0, len(masks)):
        job.show_warning(
            f"{len(masks) - mask_count:,} of {len(masks):,} anomalous test images have no mask, "
            "and are left out of the pixel AUROC."
        )
    normal_mask = "" if mask_count else None
    images = [(masks.get(row, normal_mask), dataset.sources[row]) for row in rows]
    scores, counts = [], np.zeros((2, 1), int)
    with job.open_stage(PREDICTING_CAPTION, len(rows), "images") as stage:
        batches = split_into_batches(images, choose_batch_size(len(images)))
        for batch_scores, batch_counts in map_images(
            job, partial(score_test_images, model), batches
        ):
            scores += batch_scores
            counts = counts + batch_counts
            job.advance_stage(stage, len(batch_scores))
    scored = ScoredImages(rows, np.array(scores), is_anomalous)
    return SplitResult(model, scored, compute_histogram_auroc(counts))


def score_test_images(
    model: AnomalyModel, images: list[tuple[str | None, Source]]
) -> tuple[list[float], Array]:
    """Return the scores of (mask path, source) pairs, and the sum of their pixel histograms.

    An image with the path "" has no defect, and one with None is left out of the histograms.
    """
    scores, counts = [], np.zeros((2, 1), int)
    for mask_path, source in images:
        try:
            detection = model.detect_anomalies(read_source(source))
        except UnreadableFileError as error:
            raise InputError(f"{format_source_name(source, 0)}: {error}.") from None
        scores.append(detection.score)
        if mask_path is not None:
            shape = detection.size[::-1]
            is_defect = read_defect_mask(mask_path, shape) if mask_path else np.zeros(shape, bool)
            counts = counts + count_pixel_scores(detection.compute_map(), is_defect)
    return scores, counts
