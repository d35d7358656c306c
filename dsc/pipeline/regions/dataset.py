"""Labelled images with the pixels that are drawn from their regions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dsc.datasets.manifest import Manifest
from dsc.datasets.region import BACKGROUND
from dsc.datasets.sources import format_source_name
from dsc.errors import InputError
from dsc.features.coding.base import Arrays
from dsc.features.dense.windows import WindowPooling
from dsc.fingerprints import compute_fingerprint
from dsc.imaging.tiles.grid import read_image_extent
from dsc.imaging.tiles.windows import ImageExtent
from dsc.model.extractor import FeatureExtractor
from dsc.pipeline.maps.blocks import BLOCK_SIZE, TaskCache, identify_source, split_into_areas
from dsc.pipeline.regions.extraction import PointTask, extract_samples
from dsc.pipeline.regions.samples import LabelledScene, Samples, collect_scenes, draw_samples
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.urls import format_truncated_list
from dsc.types import Array

MAX_CLASS_COUNT = 255


@dataclass(frozen=True, eq=False)
class RegionDataset:
    classes: list[str]
    normal_class: int | None  # the class that the others are detected against
    scenes: list[LabelledScene]
    extents: list[ImageExtent]  # one for each scene
    samples: Samples

    @classmethod
    def from_manifest(
        cls, manifest: Manifest, normal_label: str | None, seed: int
    ) -> RegionDataset:
        """Sample the regions of `manifest`. `normal_label` defaults to the background."""
        classes = sorted(set(manifest.labels))
        if len(classes) > MAX_CLASS_COUNT:
            raise InputError(
                f"The regions have {len(classes):,} labels, and the limit is {MAX_CLASS_COUNT}. "
                "Do they number objects, instead of classes?"
            )
        if normal_label is not None and normal_label not in classes:
            raise InputError(
                f"--normal-label {normal_label!r} is none of {format_truncated_list(classes, 10)}."
            )
        normal_label = BACKGROUND if normal_label is None else normal_label
        normal_class = classes.index(normal_label) if normal_label in classes else None
        scenes = collect_scenes(manifest, classes)
        extents: list[Any] = list(
            map_requests(read_image_extent, [scene.source for scene in scenes])
        )
        for index, extent in enumerate(extents):
            if not isinstance(extent, ImageExtent):
                raise InputError(f"{format_source_name(scenes[index].source, index)}: {extent}.")
        return cls(
            classes,
            normal_class,
            scenes,
            extents,
            draw_samples(scenes, classes, normal_class, seed),
        )

    @property
    def pixel_count(self) -> int:
        return sum(extent.width * extent.height for extent in self.extents)

    def hash_regions(self) -> Array:
        """Return a hash of each region that is not of the normal class."""
        digests = [
            compute_fingerprint(extent[:2], region.runs)
            for scene, extent in zip(self.scenes, self.extents, strict=True)
            for region, label in zip(scene.regions, scene.labels, strict=True)
            if label != self.normal_class
        ]
        return np.unique(np.array([int(digest, 16) for digest in digests], np.uint64))

    def find_absent_classes(self, labels: Array) -> list[str]:
        return np.delete(self.classes, labels).tolist()

    def drop_absent_classes(self) -> RegionDataset:
        """Remove the classes that have no samples. Their regions get the label -1."""
        class_ids, labels = np.unique(self.samples.labels, return_inverse=True)
        new_ids: dict[Any, int] = {old: new for new, old in enumerate(class_ids.tolist())}
        return RegionDataset(
            [self.classes[class_id] for class_id in class_ids],
            new_ids.get(self.normal_class),
            [
                scene._replace(labels=[new_ids.get(label, -1) for label in scene.labels])
                for scene in self.scenes
            ],
            self.extents,
            replace(self.samples, labels=labels),
        )

    def group_by_area(self, indices: Array) -> list[Array]:
        """Split the sample `indices` by the area that one task reads, keeping their order."""
        samples = self.samples.select(indices)
        shapes = np.array(
            [split_into_areas(extent, BLOCK_SIZE)[0].shape for extent in self.extents]
        )
        heights, widths = shapes[samples.scenes].T
        keys = np.column_stack([samples.scenes, samples.rows // heights, samples.columns // widths])
        _, area_ids, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        return np.split(indices[np.argsort(area_ids, kind="stable")], np.cumsum(counts[:-1]))

    def create_task(self, indices: Array) -> PointTask:
        samples = self.samples.select(indices)
        scene_index = int(samples.scenes[0])
        return PointTask(
            self.scenes[scene_index].source, scene_index, samples.rows, samples.columns
        )

    def build_task_key(self, scene_index: int, arguments: Any) -> Any:
        """Return the cache key of a task on one image, or None if the image has no version."""
        identity = identify_source(self.scenes[scene_index].source)
        return identity and (identity, arguments)

    def extract_features(
        self,
        cache: TaskCache,
        extractor: FeatureExtractor,
        poolings: list[WindowPooling],
        on_progress: Callable[[int], None],
    ) -> tuple[RegionDataset, Arrays]:
        """Return the data set without its no-data samples, and `extract_samples` of the rest."""
        groups = self.group_by_area(np.arange(len(self.samples)))
        tasks = (
            (self.build_task_key(task.scene_index, task[2:]), task)
            for task in map(self.create_task, groups)
        )
        function, batches = partial(extract_samples, extractor, poolings), []
        for arrays in cache.map_tasks(function, (extractor, poolings), tasks):
            batches.append(arrays)
            on_progress(len(arrays["is_nodata"]))
        has_data = ~np.concatenate([batch.pop("is_nodata") for batch in batches])
        features = {
            name: np.concatenate([batch.pop(name) for batch in batches])[has_data]
            for name in list(batches[0])
        }
        return replace(
            self, samples=self.samples.select(np.concatenate(groups)[has_data])
        ), features
