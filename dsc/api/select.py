"""Active learning: `dsc.select_images` and the implementation of `dsc select`."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

lazy from pandas import DataFrame, isna

from dsc.api.options import PoolOptions, SelectOptions, expose_keywords
from dsc.api.session import OutputFile, open_job
from dsc.datasets.listing import list_labelled_images, list_unlabelled_images
from dsc.datasets.manifest import Manifest
from dsc.datasets.readers import read_labelled_split, read_request
from dsc.datasets.request import ReadRequest
from dsc.datasets.sources import Source, convert_to_sources, format_csv_path
from dsc.datasets.table_reader import read_frame
from dsc.datasets.tables.formats.opening import TABLE_SUFFIXES
from dsc.datasets.tables.options import InputOptions, PartlyLabelledInputOptions
from dsc.errors import InputError
from dsc.labelling.label_file import LabelFile
from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.active_learning import create_learner, plan_pool_coding, run_pool_coding
from dsc.pipeline.planning import Plan
from dsc.pipeline.stages.pool import ImagePool
from dsc.storage.csv_output import is_label_file, save_csv
from dsc.storage.urls import get_suffix, make_absolute_path


@expose_keywords(SelectOptions)
def select_images(images: Any, labels: Any = None, **options: Any) -> DataFrame | Plan:
    """Choose the images to label next, as `dsc select` does.

    Parameters
    ----------
    images : path, or sequence of n paths or arrays
        The pool: a directory, a .zip, a table of paths, or the images themselves.
    labels : path, DataFrame, dict, or sequence of shape (n,), optional
        The labels so far: a label table, a directory of class directories, a dict from path to
        label, or a label for each image, with None for an unlabelled one.
    image_count : int, default 24
        The number of images to choose.
    method : str, default "residual"
        The method that extracts the features.
    settings : dict, optional
        The settings of the method.
    out : path, optional
        Write the result there as a CSV.
    **options
        The options of `dsc.evaluate` that control execution and table parsing.

    Returns
    -------
    DataFrame
        The column `path`, in the order in which to label. The index is each image's index in
        `images`. There are fewer than `image_count` rows if the pool has no more unlabelled images.
        With `dry_run`, the plan and its estimates instead.
    """
    result = run_selection(SelectOptions(images=images, labels=labels, **options))
    if isinstance(result, Plan):
        return result
    return DataFrame({"path": list(result.values())}, list(result))


def run_selection(options: SelectOptions) -> dict[int, str] | Plan:
    """Run `dsc select`. Return the selected paths by their index in the input, or else the plan."""
    config = PipelineConfig.from_settings(options.method, options.settings)
    manifest = list_pool_images(options)
    labelled_sources, decisions = _read_labels(options, manifest)
    pool = ImagePool(manifest, labelled_sources, options.seed)
    with open_job(options) as job:
        if options.dry_run:
            return plan_pool_coding(job, config, pool)
        run_pool_coding(job, config, pool)
        learner, _ = create_learner(pool, decisions, options.seed)
        rows = learner.select_rows(options.image_count)
        if len(rows) < options.image_count:
            job.show_warning(f"Only {len(rows):,} distinct images are left to label.")
    selected = {int(pool.positions[row]): pool.paths[row] for row in rows}
    if options.out:
        output = OutputFile(options)
        save_csv(output.url, ["path"], zip(selected.values()), output.producer)
    return selected


def list_pool_images(options: PoolOptions) -> Manifest:
    """List `options.images`, ignoring any labels that they have."""
    if isinstance(options.images, str | os.PathLike):
        return list_unlabelled_images([os.fspath(options.images)], options.input_options)
    if not (sources := convert_to_sources(options.images)):
        raise InputError("There are no images.")
    return Manifest(sources)


def _read_labels(options: SelectOptions, pool: Manifest) -> tuple[list[Source], dict[str, str]]:
    """Return the images that `options.labels` names, and the decisions by CSV path."""
    labels = options.labels
    if labels is None:
        return [], {}
    if isinstance(labels, str | os.PathLike) and is_label_file(path := make_absolute_path(labels)):
        decisions = LabelFile(path).read_decisions()
        return list(decisions), decisions
    sources: list[Source]
    if isinstance(labels, str | os.PathLike | DataFrame):
        manifest = _list_partly_labelled_images(labels, options.input_options)
        sources, values = manifest.paths, manifest.labels
    elif isinstance(labels, Mapping):
        sources, values = convert_to_sources(list(labels)), list(labels.values())
    else:
        sources, values = pool.paths, list(labels)
        if len(values) != len(sources):
            raise InputError(
                f"There are {len(sources):,} images and {len(values):,} labels. Give None for an "
                "unlabelled image."
            )
    indices = [index for index, value in enumerate(values) if not isna(value) and value != ""]
    decisions = {format_csv_path(sources[index], index): str(values[index]) for index in indices}
    return [sources[index] for index in indices if isinstance(sources[index], str)], decisions


def _list_partly_labelled_images(labels: Any, options: InputOptions) -> Manifest:
    """List the labelled training images. A table may have empty cells, and a single class."""
    options = options.convert_to(PartlyLabelledInputOptions)
    if isinstance(labels, DataFrame):
        return read_labelled_split("The table", partial(read_frame, labels, options), ())
    if get_suffix(path := make_absolute_path(labels)) not in TABLE_SUFFIXES:
        return list_labelled_images(path, options)
    return read_labelled_split(
        path, lambda split: read_request(ReadRequest(path, False, options, split, set())), ()
    )
