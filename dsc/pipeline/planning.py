"""Plan a pipeline from its stages' estimates, reject it if resources are lacking, and run it."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dsc.cache.store import Store
from dsc.datasets.sources import Source, read_source, sample_sources_evenly
from dsc.errors import InputError
from dsc.imaging.raster import Raster
from dsc.imaging.tiles.grid import TileSequence
from dsc.pipeline.evaluation.splits import SplitSpec
from dsc.pipeline.stage import CacheView, Inputs, Pipeline, Stage, State
from dsc.pipeline.stages import dataset
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.scan import SCAN_SIZE
from dsc.runtime.cluster_config import PeakMemory, get_usable_memory
from dsc.runtime.job import Job
from dsc.runtime.slurm import SlurmConfig
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import make_absolute_path, redact_url
from dsc.units import format_bytes
lazy from dsc.pipeline.prediction import Predict

# Baseline memory of a process: libraries, compiled kernels, and freed blocks in its allocator.
_PROCESS_OVERHEAD_BYTES = 550_000_000
_CLIENT_BYTES_PER_IMAGE = 5_000  # paths, hashes and records
_SAMPLE_IMAGE_COUNT = 6  # decoded to estimate the size of all images


class PlanLine(NamedTuple):
    """The resource estimate of one step of a plan."""

    method: str
    step: ResourceEstimate  # its disk space and seconds exclude cached work
    stored: float  # the fraction of its output that is cached


@dataclass(frozen=True)
class Plan:
    """The result of `dry_run`: each stage's estimates, and any reasons to reject the job."""

    lines: list[PlanLine]
    images: int
    classes: int
    store: str
    free_disk: int | None
    local_workers: int
    refusals: list[str]

    @property
    def memory(self) -> PeakMemory:
        return _compute_peak_memory(self.lines)

    @property
    def disk(self) -> int:
        return sum(line.step.disk for line in self.lines)

    @property
    def core_seconds(self) -> float:
        return sum(line.step.seconds for line in self.lines)

    def check(self) -> None:
        """Raise InputError if the job needs more memory or disk space than is available."""
        if self.refusals:
            raise InputError(" ".join(self.refusals))

    def as_json(self) -> dict[str, Any]:
        return {
            "images": self.images,
            "classes": self.classes,
            "store": self.store,
            "memory": {**self.memory._asdict(), "available": get_usable_memory()},
            "local_workers": self.local_workers,
            "disk": {"needed": self.disk, "free": self.free_disk},
            "core_seconds": self.core_seconds,
            "fits": not self.refusals,
            "stages": [
                {"method": method, **step._asdict(), "stored": cached_fraction}
                for method, step, cached_fraction in self.lines
            ],
        }


def plan_pipeline(job: Job, pipeline: Pipeline, inputs: Inputs) -> Plan:
    """Return the `--dry-run` plan, minus cached work. Files are hashed; nothing is written."""
    planner, paths = _Planner(job, pipeline, inputs), inputs.manifest.paths
    for manifest in filter(None, (inputs.manifest, inputs.unlabelled)):
        for warning in manifest.notes:  # the stages that show them do not run
            job.show_warning(warning)
    planner.mean_pixel_count, planner.band_count = (
        _estimate_mean_pixel_count(paths),
        _detect_band_count(paths),
    )
    return planner.build_plan(use_cache=True)


def run_pipeline(job: Job, pipeline: Pipeline, inputs: Inputs) -> State:
    """Run the stages, and return their outputs. Raise InputError first if they cannot fit."""
    planner = _Planner(job, pipeline, inputs)
    if any(stage.compiles_kernels for _, stage in pipeline.iter_stages()):
        job.precompile_kernels()
    job.set_plan([line.step for line in planner.check_resources().lines])

    def run_attempt() -> State:
        state = State(inputs)
        state.on_stage_start = planner.start_stage
        pipeline.run(job, state)
        return state

    return job.run_with_retries(run_attempt)


def plan_prediction(job: Job, stage: Predict, use_cache: bool = False) -> Plan:
    """Return the plan of `predict`. With `use_cache`, subtract what its journal holds."""
    model, sources = stage.predictor.model, stage.sources
    shape = WorkloadSize(
        len(sources), len(model.classes), 0, 0, _estimate_mean_pixel_count(sources)
    )
    cached_fraction = stage.find_cached() if use_cache else 0.0
    lines = [_make_line(model.method, step, cached_fraction) for step in stage.estimate(shape)]
    return _make_plan(job, lines, shape.image_count, shape.class_count)


class _Planner:
    """The collector of a pipeline's estimates, which it passes to the job as each stage starts."""

    def __init__(self, job: Job, pipeline: Pipeline, inputs: Inputs) -> None:
        self.job, self.pipeline, self.inputs = job, pipeline, inputs
        self.mean_pixel_count, self.band_count = (
            WorkloadSize._field_defaults["mean_pixel_count"],
            0,
        )  # until images are decoded
        self._placeholder_dataset = dataset.create_placeholder_dataset(inputs.manifest)
        self._lines: dict[tuple[type, Hashable], list[PlanLine]] = {}  # by stage type and key
        self._get_training_sizes = cache(self._compute_training_sizes)
        for manifest in filter(None, (inputs.manifest, inputs.unlabelled)):
            for message in manifest.remarks:
                job.show_info(message)

    def build_plan(self, use_cache: bool = False) -> Plan:
        """Estimate each distinct stage. With `use_cache`, subtract what the store holds."""
        cache_view = CacheView(_open_store(self.job), self.job.seed, self.inputs)
        self._lines = {}
        for pipeline, stage in self.pipeline.iter_stages():
            if (key := (type(stage), stage.key)) not in self._lines:
                shape = self._get_shape(pipeline)
                overhead = shape.image_count * (
                    _CLIENT_BYTES_PER_IMAGE + 8 * shape.class_count * shape.problem_count
                )
                steps = stage.estimate(shape)
                cached_fraction = stage.find_cached(cache_view) if use_cache else 0.0
                self._lines[key] = [
                    _make_line(pipeline.method, step, cached_fraction, overhead) for step in steps
                ]
        lines = list(chain(*self._lines.values()))
        return _make_plan(
            self.job, lines, len(self._placeholder_dataset), len(self._placeholder_dataset.classes)
        )

    def check_resources(self) -> Plan:
        """Return the plan, or raise InputError if it does not fit."""
        plan = self.build_plan()
        # A cache lookup reads every image, so it is done only if it may change the outcome.
        if plan.free_disk is not None and plan.disk > plan.free_disk:
            plan = self.build_plan(use_cache=True)
        plan.check()
        return plan

    def start_stage(self, stage: Stage, state: State) -> None:
        """Tell the job which steps remain, after planning again if the image size is now known."""
        images = getattr(state, "images", self._placeholder_dataset)
        if images.mean_pixel_count and (images.mean_pixel_count, images.band_count) != (
            self.mean_pixel_count,
            self.band_count,
        ):
            self.mean_pixel_count, self.band_count = images.mean_pixel_count, images.band_count
            if images.band_count:  # each band has its own features, which may not fit
                self.check_resources()
            self.job.set_plan([line.step for line in self.build_plan().lines])
        if (key := (type(stage), stage.key)) in self._lines:
            steps = [[line.step for line in lines] for lines in self._lines.values()]
            current, *later = steps[list(self._lines).index(key) :]
            self.job.set_remaining_steps(current, list(chain(*later)))

    def _get_shape(self, pipeline: Pipeline) -> WorkloadSize:
        sizes, inputs = self._get_training_sizes(pipeline.split_spec), self.inputs
        counts = inputs.image_count, len(self._placeholder_dataset.classes), max(sizes)
        problem_count = len(sizes) + pipeline.fold_count
        return WorkloadSize(
            *counts, problem_count, self.mean_pixel_count, self.band_count, inputs.unlabelled_count
        )

    def _compute_training_sizes(self, split_spec: SplitSpec | None) -> list[int]:
        images = self._placeholder_dataset
        if split_spec is None:
            return [len(images)]
        splits = split_spec.make_splits(images, self.job.seed, self.inputs.get_test_mask(images))
        return [len(split.train) for split in splits.splits]


def _open_store(job: Job) -> Store:
    """Open the job's store without creating it, which `job.store` would do."""
    return Store(make_absolute_path(job.store_url or Store.get_default_url()))


def _make_line(
    method: str, step: ResourceEstimate, cached_fraction: float, client_overhead: int = 0
) -> PlanLine:
    memory = (
        step.client + client_overhead + _PROCESS_OVERHEAD_BYTES,
        step.worker + _PROCESS_OVERHEAD_BYTES,
    )
    remaining = round(step.disk * (1 - cached_fraction)), step.seconds * (1 - cached_fraction)
    return PlanLine(method, ResourceEstimate(step.name, *memory, *remaining), cached_fraction)


def _make_plan(job: Job, lines: list[PlanLine], image_count: int, class_count: int) -> Plan:
    store, peak, slurm = _open_store(job), _compute_peak_memory(lines), job.cluster_config.slurm
    worker_count, free_disk = (
        job.cluster_config.get_local_worker_count(peak),
        store.get_free_space(),
    )
    refusals = _find_memory_shortfalls(lines, worker_count)
    if slurm is not None and peak.worker > (
        worker_memory := SlurmConfig.from_table(slurm).worker_memory_bytes
    ):
        refusals.append(
            f"A worker needs about {format_bytes(peak.worker)} of memory, and [slurm] gives each "
            f"{format_bytes(worker_memory)}. Raise its memory or lower its cores."
        )
    if free_disk is not None and (disk := sum(line.step.disk for line in lines)) > free_disk:
        refusals.append(
            f"The store needs about {format_bytes(disk)} more, and its disk has "
            f"{format_bytes(free_disk)} free. "
            "Free some with `dsc prune`, choose another --store, or use --set keep=none or fewer "
            "atoms."
        )
    return Plan(
        lines, image_count, class_count, redact_url(store.url), free_disk, worker_count, refusals
    )


def _estimate_mean_pixel_count(sources: Sequence[Source]) -> int:
    """Estimate the pixels per image by decoding a sample: small images take far less time."""
    if isinstance(sources, TileSequence):
        return min(sources[0].width, SCAN_SIZE) * min(sources[0].height, SCAN_SIZE)
    areas = []
    for source in sample_sources_evenly(sources, _SAMPLE_IMAGE_COUNT):
        with suppress(UnreadableFileError):
            areas.append(np.prod(read_source(source).decode_pixels(SCAN_SIZE).shape[:2]))
    return int(np.mean(areas)) if areas else WorkloadSize._field_defaults["mean_pixel_count"]


def _detect_band_count(sources: Sequence[Source]) -> int:
    """Return the band count of the first readable sampled image, or 0 if it is not a Raster."""
    for source in sample_sources_evenly(sources, _SAMPLE_IMAGE_COUNT):
        with suppress(UnreadableFileError):
            image = read_source(source).open_image(SCAN_SIZE)
            return (
                dataset.find_majority_band_count({image.band_layout: 1})
                if isinstance(image, Raster)
                else 0
            )
    return 0


def _compute_peak_memory(lines: list[PlanLine]) -> PeakMemory:
    client = max((line.step.client for line in lines), default=0)
    return PeakMemory(client, max((line.step.worker for line in lines), default=0))


def _find_memory_shortfalls(lines: list[PlanLine], worker_count: int) -> list[str]:
    """Return an error message in a list if a step exceeds the usable memory, else an empty list."""
    steps, available_bytes = [line.step for line in lines], get_usable_memory()
    peak_step = max(steps, key=lambda step: step.client + worker_count * step.worker, default=None)
    if (
        peak_step is None
        or (required_bytes := peak_step.client + worker_count * peak_step.worker) <= available_bytes
    ):
        return []
    max_worker_count = min((available_bytes - step.client) // step.worker for step in steps)
    remedy = (
        f"Use --workers {max_worker_count}."
        if max_worker_count > 0
        else "Use fewer atoms or training images, or a machine with more memory."
    )
    worker_clause = (
        f" and {format_bytes(peak_step.worker)} for each of {worker_count:,} workers"
        if worker_count
        else ""
    )
    return [
        f"The stage '{peak_step.name}' needs about {format_bytes(required_bytes)} of memory "
        f"({format_bytes(peak_step.client)} for the client{worker_clause}), and this machine has "
        f"{format_bytes(available_bytes)}. {remedy}"
    ]
