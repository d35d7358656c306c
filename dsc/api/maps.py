"""`predict --maps`, prediction with a model of regions, and maps in memory."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dsc.api.map_outputs import plan_map_outputs
from dsc.api.options import PredictOptions
from dsc.api.options_check import reject_options
from dsc.api.session import open_job
from dsc.datasets.sources import Source
from dsc.errors import InputError
from dsc.imaging.maps import MapBlock, write_map
from dsc.model.model import Model
from dsc.pipeline.maps.predictor import MapPredictor, create_mapper
from dsc.pipeline.prediction import collect_results
from dsc.report.map_summary import MapSummary
from dsc.types import Array


class ClassMap(NamedTuple):
    """The two bands of `predict --maps`, each of shape (height, width)."""

    indices: Array  # of the class in the estimator's `classes_`, from 1; 0 is no data
    scores: Array  # the class's probability in percent


def create_map_predictor(
    options: PredictOptions, model: Model, sources: Sequence[Source]
) -> tuple[MapPredictor, MapSummary]:
    """Check the options and the paths of the maps, and return the run's predictor and summary."""
    mapper = create_mapper(model, options.stride, options.tile)
    reject_options(options, ["priors", "normal_label"], "does not apply to maps")
    if not mapper.pixel_scorer or mapper.pixel_scorer.normal_class is None:
        reject_options(
            options,
            ["false_positive_rate"],
            "needs a model of regions with a background or normal class",
        )
    if not options.maps:
        reject_options(options, ["report"], "needs --maps with a model of regions")
    elif not all(isinstance(source, str) for source in sources):
        raise InputError("A map is named after its image's file. For an array, call `predict_map`.")
    urls = (
        dict(zip(sources, plan_map_outputs(options, sources), strict=True)) if options.maps else {}
    )

    def save_map(source: str, blocks: Iterator[MapBlock]) -> None:
        write_map(urls[source], source, blocks, model.classes)

    predictor = MapPredictor(
        mapper, sources, save_map if urls else None, options.top, options.false_positive_rate
    )
    return predictor, MapSummary(model, urls)


def compute_class_map(
    options: PredictOptions, sources: list[Source], class_order: Array
) -> ClassMap:
    """Map one image in memory, numbering the model's classes in the order `class_order`."""
    if len(sources) != 1:
        raise InputError(f"`predict_map` takes one image, not {len(sources):,}.")
    blocks: list[MapBlock] = []
    mapper = create_mapper(options.model, options.stride, options.tile)
    with open_job(options) as job:
        collect_results(
            job, MapPredictor(mapper, sources, lambda _, new: blocks.extend(new)), sources
        )
    block_rows = [
        np.hstack([block.values for block in row])
        for _, row in groupby(blocks, lambda block: block.y)
    ]
    indices, scores = np.moveaxis(np.vstack(block_rows), 2, 0)
    renumbering = np.append(0, np.argsort(class_order) + 1).astype(indices.dtype)
    return ClassMap(renumbering[indices], scores.astype(np.uint8))
