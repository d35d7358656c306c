"""The interface through which `dsc predict` summarizes a run, for any kind of model."""

from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple

from dsc.datasets.sources import SkippedImage
from dsc.model.predictions import BatchResult
from dsc.pipeline.predictor import PredictionBatch
from dsc.runtime.job import Job


class CountRow(NamedTuple):
    """A row of `--counts`: one class in one group. None is an empty cell."""

    group: str
    label: str
    image_count: int  # of the group
    predicted_count: int
    estimated_count: float | None
    count_low: int | None  # the 95% interval
    count_high: int | None
    shifted: bool | None


class RunSummary[Result: BatchResult](ABC):
    """An accumulator of a run's results, whose memory is independent of the number of images."""

    @abstractmethod
    def add(self, batch: PredictionBatch[Result]) -> None:
        """Record a non-empty batch."""

    @abstractmethod
    def format_closing_line(self) -> str:
        """Return the last line that the command prints."""

    @abstractmethod
    def render_page(self, job: Job, skipped: list[SkippedImage], command: str) -> str:
        """Return the HTML of `--report`."""

    def build_count_rows(self) -> Iterable[CountRow]:
        """Return the rows of `--counts`. Required unless the model rejects that option."""
        raise NotImplementedError


class SmallestItems[Item]:
    """The `max_count` items with the smallest keys so far. The earlier item wins a tie."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._entries: list[tuple[Any, Item]] = []

    def add(self, key: Any, item: Item) -> None:
        if len(self._entries) < self._max_count or key < self._entries[-1][0]:
            insort(self._entries, (key, item), key=itemgetter(0))
            del self._entries[self._max_count :]

    def get_items(self) -> list[Item]:
        """Return the items in ascending order of their keys."""
        return [item for _, item in self._entries]
