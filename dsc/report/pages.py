"""The commands' reports, each a self-contained HTML file that opens offline."""

from collections.abc import Sequence

import numpy as np

from dsc.datasets.sources import SkippedImage
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.model import Model
from dsc.pipeline.evaluation.cross_validate import ValidationResult
from dsc.pipeline.evaluation.results import Evaluation, VariantResult
from dsc.pipeline.stages.cleaning import CleaningResult
from dsc.report import ranking, sweeps
from dsc.report.explanations import build_explanation_context
from dsc.report.outcomes import PredictionOutcomes, build_error_context
from dsc.report.rendering import render_page
from dsc.report.review.page import render_review_page
from dsc.report.run_context import DatasetCounts, build_run_context
from dsc.report.tile_map import MapStatistics, TileMapBuilder, build_map_context, summarize_maps
from dsc.runtime.job import Job

_RESULT_ASSETS = "results.css", "matrix.js"


def render_evaluation_page(
    job: Job, evaluation: Evaluation, model: Model | None, command: str
) -> str:
    """Render the results, and visualize `model`, which belongs to the best variant."""
    dataset, results = evaluation.images, evaluation.results
    best = ranking.select_best_result(results)
    run_context = build_run_context(
        job, DatasetCounts.from_dataset(dataset), best.settings, command
    )
    first_split_outcomes, training_rows = (
        _collect_outcomes(evaluation, best, 1),
        best.splits.splits[0].train,
    )
    return render_page(
        "evaluation.html",
        *_RESULT_ASSETS,
        run=run_context,
        best=best,
        name=ranking.format_variant_name(best),
        variant_count=len(results),
        groups=ranking.group_variants(results),
        charts=sweeps.build_sweep_charts(results),
        score_grids=sweeps.build_score_grids(results),
        errors=build_error_context(
            dataset, _collect_outcomes(evaluation, best, len(best.predicted))
        ),
        model=model,
        explanation=model
        and build_explanation_context(
            model, dataset, first_split_outcomes, training_rows, job.seed
        ),
    )


def render_training_page(job: Job, model: Model, validation: ValidationResult, command: str) -> str:
    dataset, rows, true_labels = validation.dataset, validation.rows, validation.true_labels
    predicted_labels = validation.scores.argmax(axis=1)
    confidence = model.compute_probabilities(validation.scores).max(axis=1)
    unseen_classes = _find_unseen_classes(dataset.classes, model.classes)
    outcomes = PredictionOutcomes(
        dataset.classes, rows, true_labels, predicted_labels, confidence, True, unseen_classes
    )
    # The saved model was also trained on the images that cross-validation misclassified, and now
    # classifies them correctly. Heat maps therefore use only correct out-of-fold predictions.
    rows, true_labels, confidence = (
        values[true_labels == predicted_labels] for values in (rows, true_labels, confidence)
    )
    correct_outcomes = PredictionOutcomes(
        dataset.classes, rows, true_labels, true_labels, confidence, is_calibrated=True
    )
    return render_page(
        "training.html",
        *_RESULT_ASSETS,
        run=build_run_context(job, DatasetCounts.from_dataset(dataset), model.settings, command),
        model=model,
        cross_validation=model.summary.get("cross_validation"),
        errors=build_error_context(dataset, outcomes),
        explanation=build_explanation_context(
            model, dataset, correct_outcomes, np.arange(len(dataset)), job.seed
        ),
    )


def render_cleaning_page(
    job: Job, cleaning: CleaningResult, config: PipelineConfig, command: str
) -> str:
    run_context = build_run_context(
        job, DatasetCounts.from_dataset(cleaning.dataset), config.settings, command
    )
    return render_review_page(cleaning, config, run_context)


def render_tiles_page(
    job: Job, maps: TileMapBuilder, skipped: list[SkippedImage], command: str
) -> str:
    return _render_map_summary(job, maps.model, maps.summarize(), skipped, command)


def render_maps_page(
    job: Job,
    model: Model,
    maps: Sequence[tuple[str, str]],
    skipped: list[SkippedImage],
    command: str,
) -> str:
    """Render the class `maps`, each given as its image's path and its own URL."""
    return _render_map_summary(job, model, summarize_maps(model, maps), skipped, command)


def _render_map_summary(
    job: Job, model: Model, summary: MapStatistics, skipped: list[SkippedImage], command: str
) -> str:
    counts = DatasetCounts(summary.image_count, len(model.classes), skipped)
    return render_page(
        "tiles.html",
        "tiles.css",
        "tiles.js",
        run=build_run_context(job, counts, model.settings, command),
        model=model,
        **build_map_context(model, summary),
    )


def _collect_outcomes(
    evaluation: Evaluation, result: VariantResult, split_count: int
) -> PredictionOutcomes:
    """Concatenate the test predictions of the first `split_count` splits of `result`."""
    rows = np.concatenate([split.test for split in result.splits.splits[:split_count]])
    predicted_labels, confidence = (
        np.concatenate(values[:split_count]) for values in (result.predicted, result.confidence)
    )
    true_labels, is_calibrated = (
        evaluation.images.labels[rows],
        "calibration_error" in result.scores,
    )
    if result.model:
        training_classes = result.model.classes
    else:
        training_rows = np.concatenate([split.train for split in result.splits.splits])
        training_classes = [
            evaluation.classes[class_id]
            for class_id in np.unique(evaluation.images.labels[training_rows])
        ]
    unseen_classes = _find_unseen_classes(evaluation.classes, training_classes)
    return PredictionOutcomes(
        evaluation.classes,
        rows,
        true_labels,
        predicted_labels,
        confidence,
        is_calibrated,
        unseen_classes,
    )


def _find_unseen_classes(classes: list[str], training_classes: list[str]) -> tuple[int, ...]:
    """Return the indices of the `classes` that are not in `training_classes`."""
    return tuple(np.flatnonzero(~np.isin(classes, training_classes)).tolist())
