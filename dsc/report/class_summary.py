"""The summary of a classifier's run: its counts, its unfamiliar images and its shift."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from dsc.datasets.sources import SkippedImage, Source
from dsc.imaging.tiles.grid import TileSequence
from dsc.model.predictions import Predictions
from dsc.ood.shift import MIN_SHIFT_TEST_IMAGES
from dsc.pipeline.class_predictor import ClassPredictor
from dsc.pipeline.group_counts import GroupCounter, GroupCounts
from dsc.pipeline.predictor import PredictionBatch
from dsc.report.run_summary import CountRow, RunSummary
from dsc.runtime.job import Job
from dsc.storage.urls import format_count, format_truncated_list
lazy from dsc.report.pages import render_tiles_page
lazy from dsc.report.predictions import ReviewSelector, render_prediction_page
lazy from dsc.report.tile_map import TileMapBuilder

_MAX_PRINTED_CLASSES = 5


class ClassSummary(RunSummary[Predictions]):
    """Accumulates the counts by group and, if `with_page`, what the report shows."""

    def __init__(
        self, predictor: ClassPredictor, sources: Sequence[Source], with_page: bool
    ) -> None:
        self._model = model = predictor.model
        self._counter = GroupCounter(model, predictor.with_scores)
        self._unit = "tile" if isinstance(sources, TileSequence) else "image"
        self._has_groups = False
        self._tile_maps: TileMapBuilder | None = None
        self._selector: ReviewSelector | None = None
        if with_page and isinstance(sources, TileSequence):
            self._tile_maps = TileMapBuilder(model, sources)
        elif with_page:
            self._selector = ReviewSelector()

    def add(self, batch: PredictionBatch[Predictions]) -> None:
        self._has_groups = batch.groups is not None
        self._counter.add(batch)
        if self._tile_maps:
            self._tile_maps.add(batch.predictions)
        if self._selector:
            self._selector.add(batch)

    @cached_property
    def _overall(self) -> GroupCounts:
        return self._counter.compute_overall_counts()

    @cached_property
    def _groups(self) -> list[GroupCounts]:
        """The result of each group, or none if the run has no groups."""
        return list(self._counter.iter_group_counts()) if self._has_groups else []

    def build_count_rows(self) -> Iterator[CountRow]:
        for group in self._groups or [self._overall]:
            assert group.estimate
            counts, lows, highs = (values.tolist() for values in group.estimate)
            for index, label in enumerate(self._model.classes):
                yield CountRow(
                    group.name,
                    label,
                    group.image_count,
                    group.predicted_counts[index],
                    round(counts[index], 1),
                    lows[index],
                    highs[index],
                    group.is_shifted,
                )

    def format_closing_line(self) -> str:
        clauses = [
            f"{format_count(self._overall.image_count, self._unit)}, {self._format_counts()}"
        ]
        if self._model.ood_detector:
            clauses.append(f"{self._overall.unfamiliar_count:,} unfamiliar")
        return "; ".join([*clauses, self._format_shift()]) + "."

    def _format_counts(self) -> str:
        classes, estimate = self._model.classes, self._overall.estimate
        if estimate:
            order = np.argsort(-estimate.counts, kind="stable").tolist()
            texts = [
                f"{classes[index]} {estimate.counts[index]:,.0f} "
                f"({estimate.lows[index]:,} to {estimate.highs[index]:,})"
                for index in order
            ]
        else:
            counts = self._overall.predicted_counts.most_common()
            texts = [f"{classes[index]} {count:,}" for index, count in counts]
        if len(texts) > _MAX_PRINTED_CLASSES:
            texts[_MAX_PRINTED_CLASSES:] = [f"and {len(texts) - _MAX_PRINTED_CLASSES:,} more"]
        return f"{'estimated' if estimate else 'predicted'}: {', '.join(texts)}"

    def _format_shift(self) -> str:
        if self._model.shift_test is None:
            return "this model has no shift test"
        verdict = "shifted from the training images, so labels and counts are unreliable"
        tested = [group for group in self._groups if group.is_shifted is not None]
        if shifted_names := [group.name for group in tested if group.is_shifted]:
            return (
                f"{len(shifted_names):,} of {format_count(len(tested), 'tested group')} {verdict}: "
                f"{format_truncated_list(shifted_names)}"
            )
        if self._overall.is_shifted:
            return verdict
        if self._overall.is_shifted is None:
            return f"a shift test needs {MIN_SHIFT_TEST_IMAGES} {self._unit}s"
        return f"no shift in {format_count(len(tested), 'tested group')}" if tested else "no shift"

    def render_page(self, job: Job, skipped: list[SkippedImage], command: str) -> str:
        if self._tile_maps:
            return render_tiles_page(job, self._tile_maps, skipped, command)
        assert self._selector
        return render_prediction_page(
            job, self._model, self._overall, self._groups, self._selector, skipped, command
        )
