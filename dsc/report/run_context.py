"""The template context that base.html displays on every page."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from dsc.datasets.sources import SkippedImage
from dsc.runtime.job import Job
lazy from dsc.pipeline.stages.dataset import Dataset, describe_duplicates

MAX_LISTED_ITEMS = 200  # skipped files, or warnings


class DatasetCounts(NamedTuple):
    image_count: int
    class_count: int
    skipped: list[SkippedImage]
    duplicate_notes: tuple[str, ...] = ()

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> DatasetCounts:
        duplicate_notes = tuple(describe_duplicates(dataset))
        return cls(len(dataset), len(dataset.classes), dataset.skipped, duplicate_notes)


def build_run_context(
    job: Job, counts: DatasetCounts, settings: Mapping[str, Any], command: str
) -> dict[str, Any]:
    """Return the run's counts, warnings, timings and settings, which base.html displays."""
    stage_seconds: dict[str, float] = {}
    for stage in job.finished_stages:
        stage_seconds[stage.name] = stage_seconds.get(stage.name, 0) + stage.duration_seconds
    return {
        **counts._asdict(),
        "warnings": job.warnings,
        "max_listed_items": MAX_LISTED_ITEMS,
        "stage_seconds": stage_seconds,
        "stage_counts": Counter(stage.name for stage in job.finished_stages),
        "settings": settings,
        "seed": job.seed,
        "command": command,
    }
