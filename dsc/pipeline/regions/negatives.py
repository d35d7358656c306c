"""Scans of the normal class's pixels, for hard negatives and for the threshold of an image."""

import math
from functools import partial
from typing import Any

import numpy as np
lazy from scipy.spatial import KDTree

from dsc.classifiers.network import Network
from dsc.datasets.region import Region
from dsc.features.coding.base import Arrays
from dsc.pipeline.maps.blocks import BLOCK_SIZE, split_into_areas
from dsc.pipeline.regions import extraction, fitting
from dsc.pipeline.regions.dataset import RegionDataset
from dsc.pipeline.regions.state import HeldOutFit, RegionStage
from dsc.pipeline.stage import State
from dsc.runtime.job import Job
from dsc.types import Array

_MINING_ROUND_COUNT = 3
MINING_STEP_COUNT = 300  # of the first round's network; each later round adds as many
_HARD_NEGATIVES_PER_ROUND = 2000


class MineNegatives(RegionStage):
    """With a normal class, add the normal windows that most resemble another class."""

    def run(self, job: Job, state: State) -> None:
        regions = state.regions
        if (normal_class := regions.dataset.normal_class) is None:
            return
        samples, tasks = regions.dataset.samples, _list_scan_tasks(regions.dataset)
        sample_tree = KDTree(samples.get_coordinates())
        for round_index in range(_MINING_ROUND_COUNT):
            windows = regions.windows
            settings = fitting.DETECTION_SETTINGS._replace(
                step_count=MINING_STEP_COUNT * (round_index + 1)
            )
            networks = windows.fit_networks(
                job.map, settings, job.seed, [np.ones(len(windows.labels), bool)]
            )
            # Each round scans other areas, if there are enough of them.
            round_tasks = tasks[round_index::_MINING_ROUND_COUNT] if len(tasks) > 12 else tasks
            block_count = sum(
                len(list(task.area.split(BLOCK_SIZE, BLOCK_SIZE))) for task in round_tasks
            )
            max_count = -(-_HARD_NEGATIVES_PER_ROUND // (block_count * (windows.class_count - 1)))
            results = _scan_areas(job, state, networks, round_tasks, max_count)
            # A hard negative is held out together with the nearest normal sample.
            points = [
                (task.scene_index * 1e7, normal_class * 1e7, *point)
                for task, result in zip(round_tasks, results, strict=True)
                for point in result["points"]
            ]
            nearest_indices = sample_tree.query(np.reshape(points, (-1, 4)))[1]
            regions.window_folds = np.append(
                regions.window_folds, regions.folds.indices[nearest_indices]
            )
            regions.windows = windows._replace(
                features=np.concatenate(
                    [windows.features, *(result["windows"] for result in results)]
                ),
                labels=np.append(windows.labels, np.full(len(points), normal_class)),
                hard_count=windows.hard_count + len(points),
            )


def find_normal_peaks(job: Job, state: State, held_out: HeldOutFit, rate: float) -> Array | None:
    """Return the (image, class) peak log-odds among normal pixels, from held-out networks."""
    dataset, folds = state.regions.dataset, state.regions.folds
    tasks = _list_scan_tasks(dataset)
    required_count = math.ceil(1 / rate) - 1
    normal_tasks = [
        task
        for task in tasks
        if set(dataset.scenes[task.scene_index].labels) == {dataset.normal_class}
    ]
    if len({task.scene_index for task in normal_tasks}) >= required_count:
        tasks = normal_tasks  # else the normal parts of the other images count too
    # If regions are held out, each fold's network scans an image, and most of it is familiar.
    scene_folds = np.zeros(len(dataset.scenes), int)
    scene_folds[dataset.samples.scenes] = folds.indices
    tasks = [task._replace(network_index=scene_folds[task.scene_index]) for task in tasks]
    peaks = np.full((len(dataset.scenes), len(dataset.classes)), -np.inf)
    for task, result in zip(
        tasks, _scan_areas(job, state, held_out.window_networks, tasks, 1), strict=True
    ):
        peaks[task.scene_index] = np.maximum(peaks[task.scene_index], result["peaks"])
    peaks = peaks[np.isfinite(peaks).all(axis=1)]
    if folds.splits_images(dataset.samples) or len(peaks) < required_count:
        job.show_warning(
            f"A false-positive rate of {rate:g} for whole images needs "
            f"{required_count:,} held-out images or more. `predict` may flag more "
            "images; maps are unaffected."
        )
    return peaks if len(peaks) else None


def _list_scan_tasks(dataset: RegionDataset) -> list[extraction.ScanTask]:
    """Return a task for each area that has pixels of the normal class."""
    tasks = []
    for index, (scene, extent) in enumerate(zip(dataset.scenes, dataset.extents, strict=True)):
        runs = np.concatenate([region.runs for region in scene.regions])
        is_normal = np.repeat(
            [label == dataset.normal_class for label in scene.labels],
            [len(region.runs) for region in scene.regions],
        )
        order = np.argsort(runs[:, 0], kind="stable")
        runs, is_normal = runs[order], is_normal[order]
        for area in split_into_areas(extent, BLOCK_SIZE):
            near = area.expand(BLOCK_SIZE // 8)
            rows = slice(*np.searchsorted(runs[:, 0], [near.top, near.bottom]))
            is_near = (runs[rows, 2] > near.left) & (runs[rows, 1] < near.right)
            normal, abnormal = (
                Region(runs[rows][is_near & mask]) for mask in (is_normal[rows], ~is_normal[rows])
            )
            if len(normal.runs):
                tasks.append(extraction.ScanTask(scene.source, index, area, normal, abnormal, 0))
    return tasks


def _scan_areas(
    job: Job,
    state: State,
    networks: list[Network],
    tasks: list[extraction.ScanTask],
    max_count: int,
) -> list[Arrays]:
    regions = state.regions
    arguments: Any = (
        state.extractor,
        regions.windows.pooling,
        networks,
        regions.dataset.normal_class,
        max_count,
    )
    keyed_tasks = (
        (regions.dataset.build_task_key(task.scene_index, task[2:]), task) for task in tasks
    )
    results = []
    with job.open_stage("Finding false positives", len(tasks), "areas") as progress:
        function = partial(extraction.scan_normal_pixels, *arguments)
        for result in regions.cache.map_tasks(function, arguments, keyed_tasks):
            results.append(result)
            job.advance_stage(progress)
    return results
