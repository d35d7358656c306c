"""Training of a calibrated model on labelled images, with a cross-validated accuracy."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from dsc.api.inputs import build_unlabelled_manifest
from dsc.api.options import TrainOptions
from dsc.api.session import list_input_images, open_job, save_report
from dsc.errors import InputError
from dsc.methods.catalog import resolve_method_name
from dsc.methods.pipeline_config import PipelineConfig, get_method_bindings, resolve_repair_name
from dsc.model.model import Model
from dsc.pipeline.evaluation.cross_validate import ValidationResult
from dsc.pipeline.planning import Plan, plan_pipeline, run_pipeline
from dsc.pipeline.quantification import SetOperatingPoint
from dsc.pipeline.stage import Inputs, Pipeline
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.training import build_training_pipeline
from dsc.storage import format_marker
from dsc.storage.urls import make_absolute_path
lazy from dsc.api.regions import prepare_region_training
lazy from dsc.report.pages import render_training_page


class TrainingResult(NamedTuple):
    model: Model
    images: Dataset
    validation: ValidationResult | None  # None for regions


def train_model(options: TrainOptions) -> TrainingResult:
    """Train a model, as `dsc train` and `ImageClassifier.fit` do, and save it to `options.out`."""
    pipeline, inputs = _prepare_training(options)
    with open_job(options) as job:
        state = run_pipeline(job, pipeline, inputs)
        if options.out:
            state.model.save(options.out, options.force)
        if options.report:
            save_report(
                job, options, partial(render_training_page, job, state.model, state.validation)
            )
    return TrainingResult(state.model, state.images, getattr(state, "validation", None))


def plan_training(options: TrainOptions) -> Plan:
    """Return the stages of `dsc train` with their estimates, without running them."""
    pipeline, inputs = _prepare_training(options)
    with open_job(options) as job:
        return plan_pipeline(job, pipeline, inputs)


def _prepare_training(options: TrainOptions) -> tuple[Pipeline, Inputs]:
    """Resolve the method, list the images, and check the output directory."""
    prepare = _prepare_image_training if options.regions is None else prepare_region_training
    pipeline, inputs = prepare(options)
    if options.out:
        format_marker.check_writable(make_absolute_path(options.out), "model", options.force)
    return pipeline, inputs


def _prepare_image_training(options: TrainOptions) -> tuple[Pipeline, Inputs]:
    base_model = Model.load(options.dictionary) if options.dictionary else None
    pipeline_config = _resolve_pipeline_config(
        options.method, options.settings, options.repair, base_model
    )
    manifest = list_input_images(options)
    operating_point = SetOperatingPoint(options.normal_label, options.false_positive_rate)
    operating_point.check_classes(sorted(set(manifest.labels)))
    unlabelled = build_unlabelled_manifest(options.unlabelled, options.group, options.input_options)
    pipeline = build_training_pipeline(pipeline_config, base_model, operating_point)
    return pipeline, Inputs(manifest, unlabelled)


def _resolve_pipeline_config(
    method: str | None,
    settings: Mapping[str, Any] | None,
    repair: str | None,
    base_model: Model | None,
) -> PipelineConfig:
    """Build the pipeline configuration, with the method and settings of `base_model` as defaults.

    Raise InputError if an override changes the features of `base_model`, whose dictionary is
    reused. The classifier's settings may change.
    """
    if base_model is None:
        return PipelineConfig.from_settings(method, settings, repair)
    method = resolve_method_name(method or base_model.method)
    declared_settings = get_method_bindings(method, resolve_repair_name(repair))
    inherited_settings = {
        key: value for key, value in base_model.settings.items() if key in declared_settings
    }
    pipeline_config = PipelineConfig.from_settings(
        method, inherited_settings | dict(settings or {}), repair
    )
    base_settings = {
        key: value
        for key, value in base_model.settings.items()
        if key in get_method_bindings(base_model.method)
    }
    if (
        pipeline_config.features
        != PipelineConfig.from_settings(base_model.method, base_settings).features
    ):
        raise InputError(
            f"The dictionary's model has the features of {base_model.method} at its own settings, "
            "and this method or these settings ask for others. Leave them out, or --dictionary."
        )
    return pipeline_config
