"""The summary of a run that maps images: class areas by group, and the page of maps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from dsc.datasets.sources import SkippedImage
from dsc.model.model import Model
from dsc.pipeline.maps.predictor import MapResults
from dsc.pipeline.predictor import PredictionBatch
from dsc.report.run_summary import CountRow, RunSummary
from dsc.runtime.job import Job
from dsc.storage.urls import format_count
from dsc.types import Array
lazy from dsc.report.pages import render_maps_page


class MapSummary(RunSummary[MapResults]):
    """`map_urls` has the map of each image's path, or is empty if the run writes none."""

    def __init__(self, model: Model, map_urls: Mapping[str, str]) -> None:
        self._model, self._map_urls = model, map_urls
        self._areas: dict[str, Array] = defaultdict(lambda: np.zeros(len(model.classes), np.int64))
        self._image_counts: Counter[str] = Counter()  # by group, as are the areas
        self._maps: list[tuple[str, str]] = []

    def add(self, batch: PredictionBatch[MapResults]) -> None:
        groups = batch.groups or [""] * len(batch.sources)
        self._image_counts.update(groups)
        for source, group, areas in zip(
            batch.sources, groups, batch.predictions.areas, strict=True
        ):
            self._areas[group] += areas
            if self._map_urls:
                self._maps.append((source, self._map_urls[source]))

    def format_closing_line(self) -> str:
        areas = np.sum(list(self._areas.values()), axis=0)
        shares = [
            f"{self._model.classes[index]} {areas[index] / areas.sum():.1%}"
            for index in np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
        ]
        listed = ", ".join(shares[:5] + [f"and {len(shares) - 5} more"] * (len(shares) > 5))
        images = format_count(self._image_counts.total(), "image")
        hint = "" if self._map_urls else " Add --maps DIRECTORY to keep the maps."
        return f"Mapped {images}. By area: {listed}.{hint}"

    def render_page(self, job: Job, skipped: list[SkippedImage], command: str) -> str:
        return render_maps_page(job, self._model, self._maps, skipped, command)

    def build_count_rows(self) -> Iterable[CountRow]:
        """Return each class's area in pixels as its `predicted_count`, with no estimate."""
        return [
            CountRow(group, label, self._image_counts[group], area, None, None, None, None)
            for group, areas in self._areas.items()
            for label, area in zip(self._model.classes, areas.tolist(), strict=True)
        ]
