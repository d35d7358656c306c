"""Prediction with maps: a task for each area of each image, and a verdict for the image."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from dsc.classifiers.calibration import compute_probabilities
from dsc.datasets.sources import Source
from dsc.errors import InputError
from dsc.features.coding.base import Arrays
from dsc.features.dense.grid import Block
from dsc.features.dense.windows import CELL_SIZE
from dsc.imaging.maps import MapBlock
from dsc.imaging.tiles.grid import read_image_extent
from dsc.imaging.tiles.windows import ImageExtent
from dsc.model.model import Model
from dsc.model.pixel_scorer import PixelScorer
from dsc.model.predictions import BatchResult
from dsc.pipeline.maps.blocks import TaskCache, identify_source, split_into_areas
from dsc.pipeline.maps.scoring import Mapper, RegionMapper
from dsc.pipeline.maps.tile_scoring import MAX_TILE_SIZE, SharedCodeMapper, TileMapper
from dsc.pipeline.predictor import Predictor
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.prediction import PredictionTaskResult, ReadFailure
from dsc.runtime.job import Job
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

MAPPING_CAPTION = "Mapping"
_CLIENT_BYTES, _WORKER_BYTES = 150_000_000, 450_000_000


def create_mapper(model: Model, stride: int | None = None, tile_size: int | None = None) -> Mapper:
    """Select the mapper for `model`, and check the options `--stride` and `--tile`."""
    if isinstance(model.scorer, PixelScorer):
        pooling = model.scorer.pooling
        if tile_size not in (None, pooling.size):
            raise InputError(f"This model's window is {pooling.size} pixels. Leave out --tile.")
        if stride and (stride % CELL_SIZE or stride > pooling.size):
            raise InputError(
                f"--stride must be a multiple of {CELL_SIZE}, up to the model's window of "
                f"{pooling.size} pixels; not {stride}. Every pixel is classified at any stride."
            )
        return RegionMapper(model, stride or pooling.default_stride)
    if not (tile_size := tile_size or model.summary.get("longest_sides", {}).get("median")):
        raise InputError("This model does not record the size of its training images. Give --tile.")
    if tile_size > MAX_TILE_SIZE:
        raise InputError(
            f"With --maps, --tile must be at most {MAX_TILE_SIZE} pixels, not {tile_size}."
        )
    if stride and stride > tile_size:
        raise InputError(f"--stride must be at most the window's {tile_size} pixels, not {stride}.")
    stride = stride or -(-tile_size // 2)
    is_shared = SharedCodeMapper.is_applicable(model, stride, tile_size)
    return (SharedCodeMapper if is_shared else TileMapper)(model, stride, tile_size)


@dataclass(frozen=True, eq=False)
class MapResults(BatchResult):
    probabilities: Array  # (image, class): the verdict. See `MapPredictor`.
    areas: Array  # (image, class) pixel counts


@dataclass(frozen=True, eq=False)
class MapPredictor(Predictor[MapResults]):
    """Maps each image, and gives it a verdict. Only `mapper` is sent to the workers.

    With a normal class, the verdict is the class with the highest peak above the model's threshold,
    or else the normal class. Without one, a class's probability is its fraction of the area.

    Parameters
    ----------
    mapper : Mapper
    sources : the images of the run, whose sizes determine its cost.
    on_map : receives each readable image and its blocks, which may raise UnreadableFileError.
    top : the number of classes in a row.
    false_positive_rate : overrides the rate that the model was trained with.
    """

    result_type = MapResults

    mapper: Mapper
    sources: Sequence[Source]
    on_map: Callable[[Source, Iterator[MapBlock]], None] | None = None
    top: int = 1
    false_positive_rate: float | None = None

    @property
    def model(self) -> Model:
        return self.mapper.model

    @property
    def key(self) -> Any:
        return "maps"  # no journal entry is replayed: see `map_batches`

    @property
    def columns(self) -> list[str]:
        ranks = range(2, min(self.top, len(self.model.classes)) + 1)
        return [
            "label",
            "score",
            *(f"{name}_{rank}" for rank in ranks for name in ("label", "score")),
            "unfamiliar",
        ]

    def format_rows(self, result: MapResults) -> list[list[Any]]:
        rows = []
        for probabilities in result.probabilities:
            order = np.argsort(-probabilities, kind="stable")[: self.top]
            pairs = (
                (self.model.classes[index], round(float(probabilities[index]), 4))
                for index in order
            )
            rows.append([*(cell for pair in pairs for cell in pair), None])
        return rows

    def choose_batch_size(self, image_count: int) -> int:
        return 1

    def estimate_resources(self, workload: WorkloadSize | None = None) -> list[ResourceEstimate]:
        seconds = self._pixel_count * self.mapper.estimate_pixel_seconds()
        return [ResourceEstimate(MAPPING_CAPTION, _CLIENT_BYTES, _WORKER_BYTES, 0, seconds)]

    @cached_property
    def _extents(self) -> list[ImageExtent | UnreadableFileError]:
        apply_metadata = self.model.extractor.spec.normalizer.apply_metadata
        return list(
            map_requests(partial(read_image_extent, apply_metadata=apply_metadata), self.sources)
        )

    @property
    def _pixel_count(self) -> int:
        return sum(
            extent.width * extent.height
            for extent in self._extents
            if isinstance(extent, ImageExtent)
        )

    def map_batches(
        self, job: Job, batches: Iterable[list[Source]], with_stamp: bool
    ) -> Iterator[PredictionTaskResult]:
        """Map all `sources`, of which `batches` has one each.

        Results have no stamp, so the journal skips no image. A run resumes from the store's areas
        instead, which also restores a map that has since been deleted.
        """
        areas = [
            split_into_areas(extent, self.mapper.block_size)
            if isinstance(extent, ImageExtent)
            else []
            for extent in self._extents
        ]
        tasks = (
            (identity and (identity, area), (source, area))
            for source, image_areas in zip(self.sources, areas, strict=True)
            for identity in [identify_source(source)]
            for area in image_areas
        )
        cache, mapper = TaskCache(job, self._pixel_count), self.mapper
        job.set_plan(self.estimate_resources())
        with job.open_stage(MAPPING_CAPTION, sum(map(len, areas)), "blocks") as progress:
            results = cache.map_tasks(mapper.map_area, mapper, tasks)
            for source, extent, image_areas in zip(self.sources, self._extents, areas, strict=True):
                image_results = islice(results, len(image_areas))
                try:
                    if isinstance(extent, UnreadableFileError):
                        raise extent
                    yield self._collect_image(
                        source,
                        zip(image_areas, image_results, strict=True),
                        partial(job.advance_stage, progress),
                    )
                except UnreadableFileError as reason:
                    deque(image_results, maxlen=0)
                    yield PredictionTaskResult(
                        MapResults.concatenate([]), [ReadFailure(0, str(reason))]
                    )
        cache.discard_results()

    def _collect_image(
        self,
        source: Source,
        results: Iterator[tuple[Block, Arrays]],
        on_progress: Callable[[], None],
    ) -> PredictionTaskResult:
        """Pass one image's `results` to `on_map`, and return its verdict."""
        class_count = len(self.model.classes)
        areas, peaks = np.zeros(class_count, np.int64), np.full(class_count, -np.inf)

        def iter_blocks() -> Iterator[MapBlock]:
            for area, result in results:
                if "error" in result:
                    raise UnreadableFileError(result["error"].tobytes().decode())
                np.add(areas, result["areas"], out=areas)
                np.maximum(peaks, result["peaks"], out=peaks)
                on_progress()
                yield self.mapper.decode_area(area, result)
            if not areas.any():
                raise UnreadableFileError("all its pixels are marked as no data")

        blocks = iter_blocks()
        if self.on_map:
            self.on_map(source, blocks)
        deque(blocks, maxlen=0)
        probabilities, scorer = areas[None] / areas.sum(), self.mapper.pixel_scorer
        if scorer and scorer.normal_class is not None:
            peaks -= scorer.compute_thresholds(self.false_positive_rate)
            peaks[scorer.normal_class] = 0
            probabilities = compute_probabilities(peaks[None], 1.0)
        return PredictionTaskResult(MapResults(np.zeros(1, int), probabilities, areas[None]), [])
