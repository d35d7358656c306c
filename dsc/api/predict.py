"""`dsc predict`: applying a trained model of any kind to new images."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

lazy from pandas import DataFrame

from dsc import __version__
from dsc.api.options import PredictOptions
from dsc.api.options_check import reject_options
from dsc.api.prediction_writer import PredictionWriter
from dsc.api.session import open_job, show_listing_messages
from dsc.cache.journal import Journal
from dsc.datasets.directories.pattern import compile_pattern
from dsc.datasets.listing import find_images
from dsc.datasets.path_groups import ImageGroups, iter_group_names
from dsc.datasets.path_list import PathList
from dsc.datasets.sources import Source, convert_to_sources, format_source_name
from dsc.errors import InputError
from dsc.fingerprints import compute_fingerprint
from dsc.imaging.decoding import DecoderVersion
from dsc.imaging.tiles.grid import Tile, TileSequence
from dsc.model.file import read_current_group_name
from dsc.model.loading import is_anomaly_model, load_model
from dsc.model.pixel_scorer import is_region_model
from dsc.pipeline.class_predictor import ClassPredictor
from dsc.pipeline.prediction import Predict
from dsc.pipeline.predictor import Predictor
from dsc.pipeline.stages.prediction import split_into_tiles
from dsc.report.class_summary import ClassSummary
from dsc.report.prediction_table import PredictionRows
from dsc.report.run_summary import CountRow, RunSummary
from dsc.runtime.job import Job
from dsc.storage.urls import make_absolute_path
lazy from dsc.api.anomaly import create_anomaly_predictor
lazy from dsc.api.maps import create_map_predictor
lazy from dsc.pipeline.planning import Plan, plan_prediction

_MAX_SMALL_RUN_IMAGES = 64  # a run of at most this many images has no plan and no journal


def predict_table(
    options: PredictOptions,
    on_rows: Callable[[PredictionRows], None] | None = None,
    on_counts: Callable[[Iterable[CountRow]], None] | None = None,
    images: Sequence[Source] | None = None,
    groups: ImageGroups | None = None,
) -> Plan | None:
    """Run `dsc predict`. An interrupted run resumes from its journal.

    Parameters
    ----------
    options : the command's options. With `dry_run`, the plan is returned instead.
    on_rows : receives each batch of rows, as does the CSV `options.out`.
    on_counts : receives the rows of the counts, as does the CSV `options.counts`.
    images : images in memory, which replace `options.sources`.
    groups : the groups of `images`, which replace `options.group`.
    """
    paths = find_images(options.sources, options.input_options) if images is None else images
    model, model_id = _load_model(options)
    if is_anomaly_model(model):
        reject_options(
            options, ["tile"], "does not apply to an anomaly detector, which tiles by itself"
        )
    with open_job(options) as job:
        if isinstance(paths, PathList):
            show_listing_messages(job, paths)
        tile_size = None if options.maps or is_region_model(model) else options.tile
        sources, skipped = (
            split_into_tiles(job, model, paths, tile_size) if tile_size else (paths, [])
        )
        with_counts = bool(options.counts or on_counts)
        predictor, summary = _create_predictor_and_summary(options, model, sources, with_counts)
        journal = _create_journal(options, model_id, predictor) if model_id else None
        is_large, is_tiled = len(sources) > _MAX_SMALL_RUN_IMAGES, isinstance(sources, TileSequence)
        writer = PredictionWriter(job, options, predictor, summary, is_tiled, on_rows)
        groups = groups or _find_groups(job, options, sources, with_counts)
        stage = Predict(
            predictor, sources, writer.write_batch, journal if is_large else None, groups
        )
        if options.dry_run:
            return plan_prediction(job, stage, use_cache=True)
        if is_large:
            plan = plan_prediction(job, stage)
            plan.check()
            job.set_plan([plan_entry.step for plan_entry in plan.lines])
        for message in predictor.get_notes():
            job.show_info(message)
        with writer.open_csv():
            if skipped:
                writer.write_rows([], skipped)
            stage.run(job)
        writer.write_summary_files()
    if journal:
        journal.remove_file()
    if on_counts:
        on_counts(summary.build_count_rows())
    job.show_info(summary.format_closing_line())
    return None


def _load_model(options: PredictOptions) -> tuple[Any, str | None]:
    """Return the model, and the id of its saved content. An unsaved model has none."""
    if not isinstance(options.model, str | os.PathLike):
        return options.model, None
    model_id = read_current_group_name(make_absolute_path(options.model))
    return load_model(options.model), model_id


def _create_predictor_and_summary(
    options: PredictOptions, model: Any, sources: Sequence[Source], with_counts: bool
) -> tuple[Predictor[Any], RunSummary[Any]]:
    """Select the implementation for the kind of `model`, which rejects inapplicable options."""
    if is_anomaly_model(model):
        return create_anomaly_predictor(options, model, sources)
    if options.maps or is_region_model(model):
        return create_map_predictor(options, model, sources)
    reject_options(options, ["stride"], "needs --maps")
    if with_counts:
        model.get_quantifier("--counts")
    predictor = ClassPredictor.from_options(
        model,
        options.top,
        options.priors,
        options.normal_label,
        options.false_positive_rate,
        with_scores=bool(model.quantifier and (with_counts or options.report)),
    )
    return predictor, ClassSummary(predictor, sources, with_page=bool(options.report))


def _create_journal(options: PredictOptions, model_id: str, predictor: Predictor[Any]) -> Journal:
    key = compute_fingerprint(model_id, __version__, DecoderVersion(), predictor.key)
    output_url = make_absolute_path(options.out) if options.out else None
    return Journal.for_run(key, [*map(make_absolute_path, options.sources)], output_url)


def _find_groups(
    job: Job, options: PredictOptions, sources: Sequence[Source], with_counts: bool
) -> ImageGroups | None:
    """Return the groups of `options.group`, or of the field {group} in `options.pattern`."""
    expression, capture = options.group, None
    if expression is None and options.pattern and "{group}" in options.pattern:
        pattern = compile_pattern(f"**/{options.pattern.removeprefix('./')}")
        expression, capture = rf"(?s)\A{pattern.pattern}\Z", "group"
    if expression in (None, "none"):
        return None
    paths = (
        format_source_name(source.path if isinstance(source, Tile) else source, index)
        for index, source in enumerate(sources)
    )
    groups = ImageGroups.from_names(iter_group_names(paths, len(sources), expression, capture))
    if groups.names == [""] and with_counts:  # otherwise it may come from a training config
        raise InputError(
            f"--group {expression!r} finds no group in any path. It is searched for in whole "
            f"paths, such as {format_source_name(sources[0], 0)!r}, and its first capture names "
            "the group."
        )
    if "" in groups.names:
        unmatched_count = (groups.indices == groups.names.index("")).sum()
        job.show_warning(
            f"--group finds no group in {unmatched_count:,} paths, which form one unnamed group."
        )
    return groups


def collect_table(model: Any, X: Any, **options: Any) -> DataFrame | Plan:
    """Return the rows of `dsc predict` for the paths or arrays `X`, or the plan of a dry run."""
    batches: list[PredictionRows] = []
    validated_options, images = _parse_inputs(model, X, options)
    if plan := predict_table(validated_options, batches.append, images=images):
        return plan
    return DataFrame([row for batch in batches for row in batch.rows], columns=batches[0].header)


def collect_counts(model: Any, X: Any, groups: Any = None, **options: Any) -> DataFrame | Plan:
    """Return the rows of `dsc predict --counts`. `groups` has a name for each image of `X`."""
    validated_options, images = _parse_inputs(model, X, options)
    image_groups = None
    if groups is not None:
        if conflicts := [name for name in ("group", "tile") if options.get(name)]:
            raise InputError(f"Give {conflicts[0]} or groups, not both.")
        images = images or convert_to_sources(X, validated_options.input_options)
        image_groups = ImageGroups.from_names(map(str, groups))
        if (group_count := len(image_groups.indices)) != len(images):
            raise InputError(f"There are {len(images):,} images and {group_count:,} groups.")
    rows: list[CountRow] = []
    if plan := predict_table(validated_options, None, rows.extend, images, image_groups):
        return plan
    return DataFrame(rows, columns=CountRow._fields)


def _parse_inputs(
    model: Any, X: Any, options: dict[str, Any]
) -> tuple[PredictOptions, list[Source] | None]:
    """Return the options of a Python call, and its images unless they are all paths."""
    images = [os.fspath(X)] if isinstance(X, str | os.PathLike) else convert_to_sources(X)
    if images and all(isinstance(image, str) for image in images):
        return PredictOptions(model=model, sources=images, **options), None
    if options.get("tile"):
        raise InputError("Tiles are cut from files. Give paths, or slice an array yourself.")
    return PredictOptions(model=model, sources=[], **options), images
