"""The stage that fits the out-of-distribution detector on a bounded sample of training images."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dsc.batches import split_into_batches
from dsc.cache.feature_table import FeatureTable
from dsc.imaging.normalization import PER_IMAGE, IntensityNormalizer
from dsc.model.extractor import MIN_COLOUR_FRACTION, FeatureSpec
from dsc.ood.detector import (
    MAX_OOD_EXAMPLES,
    MIN_HELD_OUT_IMAGES,
    OOD_FOLD_COUNT,
    HeldOutPredictions,
    OodDetector,
    OodExamples,
    compute_held_out_signals,
)
from dsc.ood.image_statistics import GREY_STATISTIC_COUNT
from dsc.ood.landmarks import (
    DEFAULT_LANDMARK_COUNT,
    MAX_LANDMARK_COUNT,
    SKETCH_WIDTH,
    CountSketch,
    Landmarks,
    sample_stratified,
)
from dsc.ood.shift import ShiftTest
from dsc.parallel import Executor
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.landmark_thumbnails import save_thumbnails
from dsc.pipeline.stages.scan import compute_normalized_statistics
from dsc.runtime.job import Job
from dsc.types import Array

CAPTION = "Learning what is familiar"
MAX_HELD_OUT_IMAGES = 1500
_VALUES_PER_SKETCH_TASK = 2**23  # features in one task


class HeldOutRowPredictions(NamedTuple):
    """Predictions for training images, each by a classifier that was not trained on it."""

    rows: Array
    probabilities: Array  # (row, class)
    is_correct: Array


def fit_ood_detector(
    job: Job,
    table: FeatureTable,
    weights: Mapping[str, float],
    dataset: Dataset,
    rows: Array,
    labels: Array,
    held_out: HeldOutRowPredictions,
    normalizer: IntensityNormalizer | None = None,
) -> OodDetector | None:
    """Fit the detector on the training `rows` and `labels`; None if too few were held out.

    `weights` has the classifier's weight for each feature block, if it has any.
    """
    folds, class_count = dataset.groups % OOD_FOLD_COUNT, held_out.probabilities.shape[1]
    if (
        dataset.image_statistics is None
        or len(held_out.rows) < MIN_HELD_OUT_IMAGES
        or np.ptp(folds[rows]) == 0
    ):
        return None
    names, lengths = zip(*table.parts, strict=True)
    sketcher = CountSketch(lengths, tuple(float(weights.get(name, 1)) for name in names))
    uses_colour = dataset.colour[rows].mean() >= MIN_COLOUR_FRACTION

    landmark_indices = sample_stratified(
        labels, int(np.clip(2 * class_count, DEFAULT_LANDMARK_COUNT, MAX_LANDMARK_COUNT))
    )
    held_out_indices, example_indices = (
        sample_stratified(dataset.labels[held_out.rows], MAX_HELD_OUT_IMAGES),
        sample_stratified(labels, MAX_OOD_EXAMPLES),
    )
    landmark_rows, held_out_rows, example_rows = (
        rows[landmark_indices],
        held_out.rows[held_out_indices],
        rows[example_indices],
    )
    sketched_rows = np.union1d(landmark_rows, held_out_rows)
    with job.open_task_stage(CAPTION) as executor:
        statistics = _get_normalized_statistics(
            executor, dataset, np.union1d(example_rows, held_out_rows), normalizer
        )
        statistics = statistics if uses_colour else statistics[:, :GREY_STATISTIC_COUNT]
        sketches = compute_row_sketches(executor, table, sketcher, sketched_rows)
        landmarks = Landmarks(
            Landmarks.quantize_sketches(sketches[sketched_rows.searchsorted(landmark_rows)]),
            labels[landmark_indices],
        )
        save_thumbnails(
            job.store, executor, landmarks, dataset, landmark_rows, normalizer or PER_IMAGE
        )
        examples = OodExamples(
            statistics[example_rows], labels[example_indices], folds[example_rows]
        )
        outcomes = HeldOutPredictions(
            held_out.probabilities[held_out_indices],
            held_out.is_correct[held_out_indices],
            dataset.labels[held_out_rows],
        )
        held_out_examples = OodExamples(
            statistics[held_out_rows], outcomes.probabilities.argmax(axis=1), folds[held_out_rows]
        )
        sketches = sketches[sketched_rows.searchsorted(held_out_rows)]
        ood_signals = compute_held_out_signals(
            landmarks, folds[landmark_rows], examples, held_out_examples, sketches, class_count
        )
        detector = OodDetector.fit(sketcher, landmarks, examples, ood_signals, outcomes)
        return replace(detector, shift_test=ShiftTest.fit(sketches, outcomes.probabilities))


def _get_normalized_statistics(
    executor: Executor, dataset: Dataset, rows: Array, normalizer: IntensityNormalizer | None
) -> Array:
    """Return the image statistics, with those of `rows` recomputed under `normalizer`.

    The scan normalized high-bit-depth images individually, whereas prediction uses `normalizer`.
    """
    assert dataset.image_statistics is not None
    if not (normalizer and normalizer.ranges):
        return dataset.image_statistics
    statistics, sources = dataset.image_statistics.copy(), [dataset.sources[row] for row in rows]
    statistics[rows] = np.concatenate(
        list(
            executor(
                partial(compute_normalized_statistics, normalizer), split_into_batches(sources, 64)
            )
        )
    )
    return statistics


def estimate_resources(spec: FeatureSpec, workload: WorkloadSize) -> list[ResourceEstimate]:
    row_count = min(workload.train_count, DEFAULT_LANDMARK_COUNT + MAX_HELD_OUT_IMAGES)
    seconds = row_count * (1e-4 + 1e-9 * spec.length) + 2e-3 * workload.class_count
    seconds += 1e-3 * min(workload.train_count, DEFAULT_LANDMARK_COUNT)  # thumbnails
    worker_bytes = 8 * min(_VALUES_PER_SKETCH_TASK, row_count * spec.length)
    return [
        ResourceEstimate(
            CAPTION,
            row_count * (16 * SKETCH_WIDTH + 32 * workload.class_count),
            worker_bytes,
            0,
            seconds,
        )
    ]


def compute_batch_sketches(table: FeatureTable, sketcher: CountSketch, rows: Array) -> Array:
    return sketcher(table.read(rows))


def compute_row_sketches(
    executor: Executor, table: FeatureTable, sketcher: CountSketch, rows: Array
) -> Array:
    """Return the sketches of `rows` of `table`, with shape (row, sketch dimension)."""
    table = table.take(rows)
    index_batches = table.batch_by_block(
        np.arange(len(rows)), _VALUES_PER_SKETCH_TASK // table.length + 1
    )
    sketches = np.concatenate(
        list(executor(partial(compute_batch_sketches, table, sketcher), index_batches))
    )
    return sketches[np.argsort(np.concatenate(index_batches))]
