"""Method evaluation and comparison: `dsc.evaluate` and the implementation of `dsc evaluate`."""

from dataclasses import replace
from functools import partial
from typing import Any

from dsc.api.inputs import build_unlabelled_manifest, list_test_images
from dsc.api.options import EvaluateOptions, expose_keywords
from dsc.api.session import OutputFile, list_input_images, open_job, save_report
from dsc.datasets.manifest import Manifest
from dsc.errors import InputError
from dsc.methods.catalog import resolve_method_name, select_anomaly_methods
from dsc.model.loading import is_anomaly_model
from dsc.model.model import Model
from dsc.model.operating_point import find_normal_index
from dsc.model.pixel_scorer import is_region_model
from dsc.pipeline.comparison import (
    build_comparison_pipeline,
    build_scoring_pipeline,
    fit_example_model,
)
from dsc.pipeline.evaluation.grid import TRAINING_SIZE_KEY, LabelNoise, build_variants
from dsc.pipeline.evaluation.results import Evaluation
from dsc.pipeline.evaluation.splits import SplitSpec
from dsc.pipeline.planning import Plan, plan_pipeline, run_pipeline
from dsc.pipeline.stage import Inputs, Pipeline
from dsc.pipeline.stages.embeddings import PrecomputedEmbedding, read_embeddings
from dsc.pipeline.two_class import add_two_class_scores
from dsc.runtime.job import Job
from dsc.settings import format_setting_value
from dsc.storage.csv_output import save_csv
lazy from dsc.api.anomaly import evaluate_detectors
lazy from dsc.api.regions import prepare_region_evaluation
lazy from dsc.pipeline.anomaly.evaluation import AnomalyEvaluation
lazy from dsc.report.explanations import can_explain
lazy from dsc.report.pages import render_evaluation_page
lazy from dsc.report.ranking import select_best_result


@expose_keywords(EvaluateOptions)
def evaluate(
    images: Any, labels: Any = None, **options: Any
) -> Evaluation | AnomalyEvaluation | Plan:
    """Measure methods on identical splits, as `dsc evaluate` does.

    Parameters
    ----------
    images : path, or sequence of n paths or arrays
        A directory, a .zip, a label table (also a DataFrame), or images labelled by `labels`.
    labels : sequence of shape (n,), optional
        Names or numbers.
    method : str, estimator, list of them, or dict of name to one, default "residual"
        A method's name, or any scikit-learn classifier that takes a list of paths or arrays.
    settings : dict, optional
        Each setting applies to every method that has it.
    grid : dict of setting to list of values, optional
        Settings, or "train-per-class", to sweep.
    repair : str or list of str, default "none"
        Label repairs to compare: "none", "trust", "sipb" or "rgc".
    train_per_class, repeats, folds : int, optional
        Random splits with this many training images per class, or cross-validation (5 folds).
    split : {"random", "first"}, default "random"
        With "first", the training set is each class's first `train_per_class` files by name.
    test : path, or (images, labels), optional
        A separate test set.
    label_noise : float or list of float, default 0
        The fraction of the training labels to corrupt.
    noise_kind : {"random", "pair"}, default "random"
        Whether a corrupted label becomes a random other class or the next class.
    features : path of a .npy file, or array of shape (n, d), optional
        Precomputed embeddings, compared under the name "features" with the default classifier.
    model : path or ImageClassifier, optional
        Score this trained model instead, on the images that it was not trained on.
    group : str, optional
        A regular expression whose first capture in each path is the image's group. By default,
        a warning names any undeclared groups that inflate the accuracy; "none" skips that check.
    groups : sequence of shape (n,), optional
        Each image's group. A group is never divided between the training and test sets.
    unlabelled : path, or sequence of paths or arrays, optional
        Images for semi-supervised training. No split uses its test images or their duplicates.
    out : path, optional
        Write `splits` there as a CSV.
    **options
        `seed`, `store`, `store_limit`, `workers`, `scheduler`, `config`, `report`, `dask_report`,
        `dry_run` and `force` as for the command; `client`, a Dask client; and `progress`.
        The command's options for reading a table or a directory are keywords too, such as
        `label_column`, `image_folder` and `labels_from`.

    Returns
    -------
    Evaluation
        With the DataFrames `table` (one row per variant), `splits` (one per variant and split)
        and `predictions`. With `dry_run`, the plan and its estimates instead.
    """
    validated_options = EvaluateOptions(images=images, labels=labels, **options)
    if is_anomaly_evaluation(validated_options):
        return evaluate_detectors(validated_options)
    return (
        plan_evaluation(validated_options)
        if validated_options.dry_run
        else run_evaluation(validated_options)
    )


def is_anomaly_evaluation(options: EvaluateOptions) -> bool:
    """Return whether `options` name anomaly detectors, which `evaluate_detectors` measures."""
    return bool(select_anomaly_methods(options.method)) or is_anomaly_model(options.model)


def run_evaluation(options: EvaluateOptions) -> Evaluation:
    """Run `dsc evaluate`, and write its CSV and its report."""
    pipeline, inputs = _prepare_evaluation(options)
    with open_job(options) as job:
        evaluation = run_pipeline(job, pipeline, inputs).evaluation
        add_two_class_scores(evaluation, options.normal_label, options.false_positive_rate)
        if options.out:
            _save_splits(evaluation, OutputFile(options))
        if options.report:
            save_report(job, options, partial(_build_report, job, evaluation))
    return evaluation


def plan_evaluation(options: EvaluateOptions) -> Plan:
    """Return the stages of `dsc evaluate` with their estimates, without running them."""
    pipeline, inputs = _prepare_evaluation(options)
    with open_job(options) as job:
        return plan_pipeline(job, pipeline, inputs)


def _prepare_evaluation(options: EvaluateOptions) -> tuple[Pipeline, Inputs]:
    """List the training and test images, and build the pipeline."""
    group, input_options, model = options.group, options.input_options, options.model
    if model is not None:
        model = model.model_ if hasattr(model, "model_") else Model.load(model)
    if options.regions is not None or is_region_model(model):
        return prepare_region_evaluation(options, model)
    known_classes = () if model is None else model.classes
    manifest = list_input_images(options, known_classes)
    classes = sorted({*manifest.labels, *known_classes})
    find_normal_index(classes, options.normal_label, options.false_positive_rate)  # fails early
    if model is not None:
        return build_scoring_pipeline(model), Inputs(manifest)
    test_manifest = None
    if options.test is not None:
        test_manifest = list_test_images(options.test, manifest, group, input_options)
    elif manifest.is_split and _allows_predefined_test_split(options):
        try:
            test_manifest = list_test_images(options.images, manifest, group, input_options)
        except InputError as error:
            info_message = f"Cross-validating, since no other split can be tested on: {error}"
            manifest = replace(manifest, remarks=[*manifest.remarks, info_message])
    return _build_comparison(options, manifest, test_manifest)


def _build_report(job: Job, evaluation: Evaluation, command: str) -> str:
    """Render the report. A comparison keeps no model, so one is fitted for the best variant."""
    best_result = select_best_result(evaluation.results)
    model = best_result.model
    if best_result.config and can_explain(best_result.config):
        model = fit_example_model(job, evaluation.images, best_result.config, best_result.splits)
    return render_evaluation_page(job, evaluation, model, command)


def _allows_predefined_test_split(options: EvaluateOptions) -> bool:
    """Return whether the options allow testing on the data set's predefined test split."""
    conflicting_fields = {"train_per_class", "repeats", "folds", "split", "features", "groups"}
    return not (
        options.model_fields_set & conflicting_fields or _has_training_size_grid(options.grid)
    )


def _has_training_size_grid(grid: dict[str, Any]) -> bool:
    return TRAINING_SIZE_KEY in (key.strip().lower().replace("_", "-") for key in grid)


def _build_comparison(
    options: EvaluateOptions, manifest: Manifest, test_manifest: Manifest | None
) -> tuple[Pipeline, Inputs]:
    """Return the pipeline that compares every variant, and its inputs."""
    unlabelled = build_unlabelled_manifest(options.unlabelled, options.group, options.input_options)
    features = options.features
    methods = (
        _resolve_methods(options.method) if options.method is not None or features is None else {}
    )
    embeddings = None
    if features is not None:
        if test_manifest is not None:
            raise InputError("--features has no rows for the images of --test. Use one of them.")
        embeddings = read_embeddings(features, manifest)
        methods["features"] = PrecomputedEmbedding(embeddings.shape[1])
    # Each point of a grid over the training size replaces the placeholder 1.
    train_per_class = 1 if _has_training_size_grid(options.grid) else options.train_per_class
    split_spec = SplitSpec(
        train_per_class, options.repeats, options.folds, options.split, test_manifest is not None
    )
    noises = [
        LabelNoise(rate, options.noise_kind) for rate in dict.fromkeys(options.label_noise or [0.0])
    ]
    repairs = options.repair or ["none"]
    variants = build_variants(methods, options.settings, options.grid, repairs, noises, split_spec)

    test_start = None if test_manifest is None else len(manifest.paths)
    if test_manifest is not None:
        manifest = Manifest(
            manifest.paths + test_manifest.paths,
            manifest.records + test_manifest.records,
            list(dict.fromkeys(manifest.notes + test_manifest.notes)),
            remarks=manifest.remarks
            + [f"To test on: {message}" for message in test_manifest.remarks],
            columns={
                name: values + test_manifest.columns[name]
                for name, values in manifest.columns.items()
                if name in test_manifest.columns
            },
            group_option=manifest.group_option,
        )
    if unlabelled and (features is not None or not all(variant.config for variant in variants)):
        raise InputError("--unlabelled cannot go with --features or with an estimator of your own.")
    return build_comparison_pipeline(variants), Inputs(manifest, unlabelled, embeddings, test_start)


def _resolve_methods(method: Any) -> dict[str, Any]:
    """Map each method's display name to its canonical name or its estimator."""
    if isinstance(method, str):
        method = [name for name in method.split(",") if name.strip()] or [method]
    if not isinstance(method, dict):
        candidates, method = method if isinstance(method, list | tuple) else [method], {}
        for candidate in candidates:
            name = (
                resolve_method_name(candidate)
                if isinstance(candidate, str | None)
                else type(candidate).__name__
            )
            is_name_taken = name in method and not isinstance(candidate, str)
            method[f"{name} {len(method) + 1}" if is_name_taken else name] = (
                name if candidate is None else candidate
            )
    for candidate in method.values():
        if not (
            isinstance(candidate, str)
            or (hasattr(candidate, "fit") and hasattr(candidate, "predict"))
        ):
            raise InputError(f"A method is a name or a scikit-learn classifier, not {candidate!r}.")
    if not method:
        raise InputError("--method names no method.")
    return {
        str(name): resolve_method_name(candidate) if isinstance(candidate, str) else candidate
        for name, candidate in method.items()
    }


def _save_splits(evaluation: Evaluation, output: OutputFile) -> None:
    rows = evaluation.build_split_rows()
    header = list(dict.fromkeys(name for row in rows for name in row))
    cells = [
        [
            format_setting_value(value) if isinstance(value, tuple) else value
            for value in map(row.get, header)
        ]
        for row in rows
    ]
    save_csv(output.url, header, cells, output.producer)
