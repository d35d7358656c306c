"""`train --regions` and `evaluate --regions`: their options, and their pipelines."""

from dataclasses import replace

from dsc.api.options import EvaluateOptions, TrainOptions
from dsc.api.options_check import reject_options
from dsc.api.session import list_input_images
from dsc.errors import InputError
from dsc.features.dense.windows import MAX_WINDOW_SIZE
from dsc.model.model import Model
from dsc.model.pixel_scorer import PixelScorer
from dsc.pipeline.regions.evaluation import CollectFolds, ScoreSavedModel
from dsc.pipeline.regions.state import RegionSettings
from dsc.pipeline.regions.training import METHOD_NAME, build_region_pipeline
from dsc.pipeline.stage import Inputs, Pipeline

_COMPARISON_FIELDS = "train_per_class repeats test split grid label_noise noise_kind features"


def prepare_region_training(options: TrainOptions) -> tuple[Pipeline, Inputs]:
    """Return the pipeline that trains on `options.regions`, and its inputs."""
    settings = _parse_settings(options, "dictionary")
    return build_region_pipeline(settings), Inputs(list_input_images(options))


def prepare_region_evaluation(
    options: EvaluateOptions, model: Model | None
) -> tuple[Pipeline, Inputs]:
    """Return the pipeline that cross-validates on `options.regions` or scores `model` on them."""
    settings = _parse_settings(options, *_COMPARISON_FIELDS.split(), "false_positive_rate")
    if model is None:
        pipeline = build_region_pipeline(
            settings._replace(fold_count=options.folds or settings.fold_count)
        )
        pipeline = replace(pipeline, stages=[*pipeline.stages, CollectFolds()])
    elif not isinstance(model.scorer, PixelScorer):
        raise InputError("With --regions, --model must have been trained with --regions.")
    elif options.regions is None:
        raise InputError("This model classifies pixels. Give the true labels with --regions.")
    else:
        reject_options(options, ["tile", "normal_label"], "cannot go with --model")
        pipeline = Pipeline(METHOD_NAME, [ScoreSavedModel(model)])
    return pipeline, Inputs(list_input_images(options, model.classes if model else ()))


def _parse_settings(
    options: TrainOptions | EvaluateOptions, *rejected_fields: str
) -> RegionSettings:
    method_fields = ["settings", "repair", "unlabelled"] + ["method"] * (
        options.method != METHOD_NAME
    )
    reject_options(options, [*method_fields, *rejected_fields], "cannot go with --regions")
    reject_options(options, ["report"], "cannot go with --regions. `dsc predict --maps` has one")
    if options.tile and options.tile > MAX_WINDOW_SIZE:
        raise InputError(
            f"With --regions, --tile is at most {MAX_WINDOW_SIZE}, not {options.tile}. For a wider "
            "context, reduce the images."
        )
    settings = RegionSettings(options.tile, options.normal_label)
    return settings._replace(
        false_positive_rate=options.false_positive_rate or settings.false_positive_rate
    )
