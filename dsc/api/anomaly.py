"""`dsc train`, `predict` and `evaluate` for the anomaly methods."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dsc.api.options import EvaluateOptions, PredictOptions, TrainOptions
from dsc.api.options_check import reject_options
from dsc.api.session import OutputFile, open_job, save_report
from dsc.datasets.manifest import Manifest
from dsc.datasets.sources import Source
from dsc.errors import InputError
from dsc.model.anomaly import DEFAULT_FALSE_POSITIVE_RATE, AnomalyModel
from dsc.pipeline.anomaly.prediction import AnomalyPredictor
from dsc.report.anomaly import AnomalySummary, render_anomaly_evaluation_page, render_detector_page
from dsc.storage import format_marker
from dsc.storage.csv_output import save_csv
from dsc.storage.urls import make_absolute_path
lazy from dsc.api.anomaly_inputs import (
    append_test_images,
    estimate_pixel_count,
    list_detector_images,
)
lazy from dsc.api.map_outputs import plan_map_outputs
lazy from dsc.methods.anomaly import AnomalyConfig
lazy from dsc.methods.catalog import resolve_method_name, select_anomaly_methods
lazy from dsc.model.loading import load_model
lazy from dsc.pipeline.anomaly.evaluation import (
    AnomalyEvaluation,
    CompareDetectors,
    ScoreSavedDetector,
)
lazy from dsc.pipeline.anomaly.training import TrainDetector
lazy from dsc.pipeline.evaluation.splits import SplitSpec
lazy from dsc.pipeline.extraction import LoadDataset
lazy from dsc.pipeline.planning import Plan, plan_pipeline, run_pipeline
lazy from dsc.pipeline.stage import Inputs, Pipeline, Stage, State

_REASON = "does not apply to anomaly detection"
_CLASSIFIER_OPTIONS = "repair", "unlabelled", "regions", "unmarked", "tile"


def train_detector(options: TrainOptions) -> State | Plan:
    """Train `state.detector`, and save it to `options.out`. A dry run returns the plan instead."""
    reject_options(options, [*_CLASSIFIER_OPTIONS, "dictionary"], _REASON)
    method = resolve_method_name(options.method)
    config = AnomalyConfig.from_settings(method, options.settings)
    manifest, normal_label = list_detector_images(options)
    if options.out:
        format_marker.check_writable(make_absolute_path(options.out), "model", options.force)
    (trainer,) = _create_trainers([config], manifest, normal_label, options.false_positive_rate)
    pipeline = Pipeline(method, [LoadDataset(min_classes=1), trainer])
    with open_job(options) as job:
        if options.dry_run:
            return plan_pipeline(job, pipeline, Inputs(manifest))
        state = run_pipeline(job, pipeline, Inputs(manifest))
        if options.out:
            state.detector.model.save(options.out, options.force)
        if options.report:
            save_report(
                job, options, partial(render_detector_page, job, state.images, state.detector)
            )
    return state


def evaluate_detectors(options: EvaluateOptions) -> AnomalyEvaluation | Plan:
    """Compare anomaly methods, or test a trained detector. A dry run returns the plan instead."""
    reject_options(
        options, [*_CLASSIFIER_OPTIONS, "grid", "label_noise", "noise_kind", "features"], _REASON
    )
    if options.model is None:
        pipeline, inputs = _prepare_comparison(options, select_anomaly_methods(options.method))
    else:
        model = (
            options.model.get_model()
            if hasattr(options.model, "model_")
            else load_model(options.model)
        )
        assert isinstance(model, AnomalyModel)
        stage = ScoreSavedDetector(_apply_rate(model, options.false_positive_rate))
        pipeline = Pipeline(model.method, [LoadDataset(min_classes=1), stage])
        inputs = Inputs(list_detector_images(options, model.normal_label)[0])
    with open_job(options) as job:
        if options.dry_run:
            return plan_pipeline(job, pipeline, inputs)
        evaluation = run_pipeline(job, pipeline, inputs).anomaly_evaluation
        if options.out:
            output, rows = OutputFile(options), evaluation.build_split_rows()
            save_csv(
                output.url, list(rows[0]), [list(row.values()) for row in rows], output.producer
            )
        if options.report:
            save_report(job, options, partial(render_anomaly_evaluation_page, job, evaluation))
    return evaluation


def create_anomaly_predictor(
    options: PredictOptions, model: AnomalyModel, sources: Sequence[Source]
) -> tuple[AnomalyPredictor, AnomalySummary]:
    """Return the two parts of `dsc predict` that depend on the kind of model."""
    reject_options(options, ["top", "stride", "counts", "group", "priors", "normal_label"], _REASON)
    model = _apply_rate(model, options.false_positive_rate)
    predictor = AnomalyPredictor(model)
    if options.maps:
        if not all(isinstance(source, str) for source in sources):
            raise InputError("Maps are named after image files. For an array, use predict_map.")
        urls = dict(zip(sources, plan_map_outputs(options, sources), strict=True))
        predictor = AnomalyPredictor(model, make_absolute_path(options.maps), urls)
    return predictor, AnomalySummary(model, with_page=bool(options.report))


def _apply_rate(model: AnomalyModel, false_positive_rate: float | None) -> AnomalyModel:
    return replace(model, false_positive_rate=false_positive_rate or model.false_positive_rate)


def _create_trainers(
    configs: Sequence[AnomalyConfig], manifest: Manifest, normal_label: str, rate: float | None
) -> list[TrainDetector]:
    arguments = normal_label, rate or DEFAULT_FALSE_POSITIVE_RATE, estimate_pixel_count(manifest)
    return [TrainDetector(config, *arguments) for config in configs]


def _prepare_comparison(
    options: EvaluateOptions, methods: Sequence[str]
) -> tuple[Pipeline, Inputs]:
    configs = [AnomalyConfig.from_settings(method, options.settings) for method in methods]
    manifest, normal_label = list_detector_images(options)
    trainers = _create_trainers(configs, manifest, normal_label, options.false_positive_rate)
    test, test_start = options.test, None
    if test is None and manifest.is_split and not (options.folds or options.groups is not None):
        test = options.images
    if test is not None:
        test_start = len(manifest.paths)
        manifest = append_test_images(manifest, test, normal_label, options)
    split_spec = SplitSpec(
        options.train_per_class, options.repeats, options.folds, options.split, test is not None
    )
    stages: list[Stage] = [LoadDataset(min_classes=1), CompareDetectors(trainers, split_spec)]
    return Pipeline(",".join(methods), stages, split_spec), Inputs(manifest, test_start=test_start)
