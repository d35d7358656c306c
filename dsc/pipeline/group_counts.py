"""Streaming totals of a classifier's predictions by group, with count estimates and shift tests."""

import sqlite3
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from dsc.classifiers.quantification import CountEstimate
from dsc.model.model import Model
from dsc.model.predictions import Predictions
from dsc.pipeline.predictor import PredictionBatch
from dsc.types import Array

_BLOCKS_PER_READ = 32


class GroupCounts(NamedTuple):
    """The result for one group, or for all images."""

    name: str
    image_count: int
    unfamiliar_count: int
    predicted_counts: Counter[int]  # by class index
    estimate: CountEstimate | None  # None unless the scores were retained
    is_shifted: bool | None  # None if the model or the group's size allows no test


@dataclass
class _Totals:
    unfamiliar_count: int = 0
    predicted_counts: Counter[int] = field(default_factory=Counter)
    shift_residual_sum: Array | float = 0.0

    def add(self, predictions: Predictions, rows: list[int] | slice) -> None:
        self.unfamiliar_count += int(predictions.is_unfamiliar[rows].sum())
        self.predicted_counts.update(predictions.class_indices[rows, 0].tolist())
        self.shift_residual_sum += predictions.shift_residuals[rows].sum(axis=0, dtype=float)


class GroupCounter:
    """An accumulator whose memory grows with the number of groups, but not of images.

    With `with_estimates`, the images' scores are written to a temporary database on disk.
    """

    def __init__(self, model: Model, with_estimates: bool) -> None:
        self._model = model
        self._overall_totals = _Totals()
        self._totals_by_group: defaultdict[str, _Totals] = defaultdict(_Totals)
        self._score_store = _ScoreStore(len(model.classes)) if with_estimates else None

    def add(self, batch: PredictionBatch[Predictions]) -> None:
        """Record a non-empty batch."""
        self._overall_totals.add(batch.predictions, slice(None))
        rows_by_group = defaultdict(list)
        for row, name in enumerate(batch.groups or [""] * len(batch.sources)):
            rows_by_group[name].append(row)
        for name, rows in rows_by_group.items():
            self._totals_by_group[name].add(batch.predictions, rows)
            if self._score_store:
                self._score_store.add(name, batch.predictions.scores[rows])

    def compute_overall_counts(self) -> GroupCounts:
        """Return the result for all images as one group."""
        return self._compute_counts(None, self._overall_totals)

    def iter_group_counts(self) -> Iterator[GroupCounts]:
        """Yield the result for each group, in order of first appearance."""
        for name, totals in self._totals_by_group.items():
            yield self._compute_counts(name, totals)

    def _compute_counts(self, name: str | None, totals: _Totals) -> GroupCounts:
        image_count, estimate, is_shifted = totals.predicted_counts.total(), None, None
        if self._score_store and (quantifier := self._model.quantifier):
            iter_scores = partial(self._score_store.iter_scores, name)
            group_count = len(self._totals_by_group) if name is None else 1
            estimate = quantifier.estimate_counts(iter_scores, image_count, group_count)
        if shift_test := self._model.shift_test:
            residual_sum = np.asarray(totals.shift_residual_sum)
            is_shifted = shift_test.detect_shift(residual_sum, totals.predicted_counts)
        return GroupCounts(
            name or "",
            image_count,
            totals.unfamiliar_count,
            totals.predicted_counts,
            estimate,
            is_shifted,
        )


class _ScoreStore:
    """Blocks of float32 scores by group, in a temporary SQLite database."""

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        self._group_ids: dict[str, int] = {}
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE blocks (group_id INTEGER, scores BLOB)")
        self._database.execute("CREATE INDEX blocks_by_group ON blocks (group_id)")
        weakref.finalize(self, self._database.close)

    def add(self, name: str, scores: Array) -> None:
        group_id = self._group_ids.setdefault(name, len(self._group_ids))
        self._database.execute(
            "INSERT INTO blocks VALUES (?, ?)", (group_id, scores.astype(np.float32).tobytes())
        )

    def iter_scores(self, name: str | None) -> Iterator[Array]:
        """Yield the (image, class) scores of the group `name`, or of all groups, in chunks."""
        query = "SELECT scores FROM blocks"
        cursor = (
            self._database.execute(query)
            if name is None
            else self._database.execute(f"{query} WHERE group_id = ?", (self._group_ids[name],))
        )
        while blocks := cursor.fetchmany(_BLOCKS_PER_READ):
            data = b"".join(block for (block,) in blocks)
            yield np.frombuffer(data, np.float32).reshape(-1, self._class_count)
