"""`dsc select` and `dsc label`: from a pool of images and some decisions to an active learner."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dsc.datasets.manifest import Manifest
from dsc.datasets.sources import check_skipped
from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.extraction import LearnDictionaries, LearnScale
from dsc.pipeline.planning import Plan, plan_pipeline, run_pipeline
from dsc.pipeline.stage import CacheView, Inputs, Pipeline, Stage, State
from dsc.pipeline.stages import dataset, features, normalization, scan
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.pool import (
    SAMPLE_CAPTION,
    ImagePool,
    embed_pool_rows,
    fit_or_load_embedder,
    get_embedding_namespaces,
)
from dsc.runtime.job import Job
from dsc.selection.embedding import MAX_COMPONENT_COUNT
from dsc.selection.learner import ActiveLearner

SKIPPED = ""  # the decision for an image that a person chose not to label
SAMPLE_SIZE = 512  # the pool's first rows, from which the features are learned without labels
_MAX_EARLY_LABELLED_COUNT = 1000  # labelled images that are coded before the pool is ready
_EARLY_CAPTION = "Loading the first images"


def run_pool_coding(job: Job, config: PipelineConfig, pool: ImagePool) -> None:
    """Compute or load the embeddings of `pool`. Raise InputError if many images are unreadable."""
    run_pipeline(job, *_build_pipeline(config, pool))
    skipped = [image for row, image in sorted(pool.skipped.items()) if row < pool.listed_count]
    check_skipped(skipped, pool.listed_count)


def plan_pool_coding(job: Job, config: PipelineConfig, pool: ImagePool) -> Plan:
    """Return the stages of `run_pool_coding` with their estimates, without running them."""
    return replace(
        plan_pipeline(job, *_build_pipeline(config, pool)), images=len(pool.paths), classes=0
    )


def create_learner(
    pool: ImagePool, decisions: Mapping[str, str], seed: int
) -> tuple[ActiveLearner, list[str]]:
    """Return a learner on the images of `pool` that are coded by now, and its class names.

    `decisions` has a class name or `SKIPPED` by path, oldest first. Identical files count once.
    """
    first_copies = pool.first_copies.copy()
    label_by_row = {
        int(first_copies[row]): label
        for path, label in decisions.items()
        if (row := pool.row_by_path.get(path)) is not None and first_copies[row] >= 0
    }
    is_undecided = (first_copies == np.arange(len(first_copies)))[: pool.listed_count]
    undecided_rows = np.setdiff1d(np.flatnonzero(is_undecided), list(label_by_row))
    classes = sorted(set(label_by_row.values()) - {SKIPPED})
    class_ids = {name: class_id for class_id, name in enumerate([SKIPPED, *classes], -1)}
    decided_rows = np.array(list(label_by_row), int)
    labels = np.array([class_ids[label] for label in label_by_row.values()], int)
    return ActiveLearner(pool.embeddings, undecided_rows, decided_rows, labels, seed), classes


def _build_pipeline(config: PipelineConfig, pool: ImagePool) -> tuple[Pipeline, Inputs]:
    sample = pool.sources[: min(SAMPLE_SIZE, pool.listed_count)]
    manifest = Manifest.from_labels(
        sample, [None] * len(sample), notes=pool.manifest.notes, remarks=pool.manifest.remarks
    )
    stages = [
        LoadPoolSample(),
        LearnScale(config),
        LearnDictionaries(config),
        EmbedPool(config, pool),
    ]
    return Pipeline(config.method, stages), Inputs(manifest)


class LoadPoolSample(Stage):
    """Scan the images that the features are learned from."""

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        return scan.estimate_resources(shape)

    def find_cached(self, cache: CacheView) -> float:
        manifest = cache.inputs.manifest
        scans = scan.load_cached_result(cache, manifest.paths)
        if scans.scanned_count == len(manifest.paths):
            cache.images = dataset.assemble_dataset(manifest, scans)
        return scans.scanned_count / len(manifest.paths)

    def run(self, job: Job, state: State) -> None:
        manifest = state.inputs.manifest
        for warning in manifest.notes:
            job.show_warning(warning)
        scans = scan.scan_images(job, manifest.paths)
        mean_pixel_count = int(np.mean(scans.rows["signature"]["size"] ** 2.0))
        state.images = replace(
            dataset.assemble_dataset(manifest, scans), mean_pixel_count=mean_pixel_count
        )


@dataclass(frozen=True, eq=False)
class EmbedPool(Stage):
    """Code every image of the pool, and keep only its embedding."""

    config: PipelineConfig
    pool: ImagePool

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        spec = normalization.build_worst_case_spec(self.config.features, shape.band_count)
        other_count = len(self.pool.paths) - shape.image_count
        image_counts = {SAMPLE_CAPTION: shape.image_count, features.CODING_CAPTION: other_count}
        return [
            step._replace(
                name=caption,
                client=2 * self.pool.embeddings.nbytes,
                disk=4 * MAX_COMPONENT_COUNT * count,
            )
            for caption, count in image_counts.items()
            for step in features.estimate_resources(spec, shape._replace(image_count=count))
            if count
        ]

    def find_cached(self, cache: CacheView) -> float:
        if cache.extractor is None or cache.images is None:
            return 0.0
        _, namespace = get_embedding_namespaces(cache, cache.extractor, cache.images)
        return min(len(namespace.locate_keys()) / len(self.pool.paths), 1.0)

    def run(self, job: Job, state: State) -> None:
        pool, embedder = self.pool, fit_or_load_embedder(job, state.extractor, state.images)
        pool.display_normalization = state.extractor.spec.normalizer.drop_band_planes()
        # A separate stage, so that these rows do not wait for a local cluster to start.
        early_rows = {
            *range(state.inputs.image_count),
            *pool.labelled_rows[:_MAX_EARLY_LABELLED_COUNT],
        }
        embed_pool_rows(job, embedder, pool, sorted(early_rows), _EARLY_CAPTION)
        pool.is_ready = True
        rows = dict.fromkeys([*pool.labelled_rows, *range(len(pool.paths))])
        embed_pool_rows(
            job,
            embedder,
            pool,
            [row for row in rows if row not in early_rows],
            features.CODING_CAPTION,
        )
