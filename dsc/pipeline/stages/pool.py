"""The pool of active learning, and the tasks that compute an embedding of each of its images."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import ClassVar

import numpy as np

from dsc.batches import split_into_batches
from dsc.cache.namespace import Block, CacheNamespace
from dsc.datasets.manifest import Manifest
from dsc.datasets.sources import (
    SkippedImage,
    Source,
    format_csv_path,
    read_source,
)
from dsc.fingerprints import compute_fingerprint
from dsc.imaging.normalization import PER_IMAGE, Normalization
from dsc.model.extractor import FeatureExtractor
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.estimate import CacheContext
from dsc.pipeline.stages.features import IMAGES_PER_BLOCK
from dsc.runtime.images import map_images
from dsc.runtime.job import Job
from dsc.selection.embedding import MAX_COMPONENT_COUNT, Projection, create_sketcher, fit_projection
from dsc.storage.directory_names import find_common_directory
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import redact_url
from dsc.thread_limits import limit_to_one_thread
from dsc.types import Array

SAMPLE_CAPTION = "Coding a sample"
_SAMPLE_BATCH_SIZE = 32


class ImagePool:
    """The images to choose from, with embeddings that one thread adds while others read them.

    The first `listed_count` rows are the images of `manifest` in a random order, which depends on
    `seed` and their paths below the common directory. The other rows are the `labelled_sources`
    that `manifest` lacks.

    Attributes
    ----------
    sources, paths : list
        Each row's source, and its path as a CSV has it.
    positions : array of shape (listed_count,)
        Each row's index in `manifest`.
    embeddings : array of shape (row, component)
    first_copies : array of shape (row,)
        The first coded row with the same file content, or -1 if the row has no embedding yet.
    is_ready : bool
        Whether enough rows are coded to start selecting.
    """

    def __init__(self, manifest: Manifest, labelled_sources: Sequence[Source], seed: int) -> None:
        paths = [format_csv_path(source, index) for index, source in enumerate(manifest.paths)]
        prefix_length = len(find_common_directory(paths))
        digests = [
            blake2b(f"{seed}/{path[prefix_length:]}".encode(), digest_size=8).digest()
            for path in paths
        ]
        self.manifest, self.listed_count = manifest, len(paths)
        self.positions = np.argsort(np.array(digests), stable=True)
        self.sources = [manifest.paths[position] for position in self.positions]
        self.paths = [paths[position] for position in self.positions]
        self.row_by_path = {path: row for row, path in enumerate(self.paths)}
        self.labelled_rows = []
        for source in labelled_sources:
            path = format_csv_path(source, 0)
            self.labelled_rows.append(self.row_by_path.setdefault(path, len(self.paths)))
            if self.labelled_rows[-1] == len(self.paths):
                self.sources.append(source)
                self.paths.append(path)
        self.embeddings = np.zeros((len(self.paths), MAX_COMPONENT_COUNT), np.float32)
        self.is_ready = False
        self.first_copies = np.full(len(self.paths), -1)
        self.skipped: dict[int, SkippedImage] = {}  # by row
        self.display_normalization: Normalization = PER_IMAGE
        self._row_by_key: dict[str, int] = {}

    def count_ready_images(self) -> int:
        """Count the listed images that have an embedding."""
        return int(np.count_nonzero(self.first_copies[: self.listed_count] >= 0))

    def set_embedding(self, row: int, key: str, embedding: Array) -> None:
        """Set the (component,) `embedding` of `row`, whose file has the content hash `key`."""
        self.embeddings[row, : len(embedding)] = embedding
        self.first_copies[row] = self._row_by_key.setdefault(key, row)  # last: publishes the row


@dataclass(frozen=True, eq=False)
class Embedder:
    """A mapping from images to embeddings, and the namespace that caches them by content hash."""

    version: ClassVar[int] = 1  # of `dsc.selection.embedding`

    extractor: FeatureExtractor
    projection: Projection
    namespace: CacheNamespace


def get_embedding_namespaces(
    cache: CacheContext, extractor: FeatureExtractor, sample: Dataset
) -> tuple[CacheNamespace, CacheNamespace]:
    """Return the namespaces of the projection that is fitted on `sample`, and of its embeddings."""
    inputs = Embedder.version, extractor.fingerprint, sample.keys
    return (
        cache.store.get_namespace("images", compute_fingerprint("projection", *inputs)),
        cache.store.get_namespace("images", compute_fingerprint("embeddings", *inputs)),
    )


def fit_or_load_embedder(job: Job, extractor: FeatureExtractor, sample: Dataset) -> Embedder:
    """Fit the projection on `sample`, and store it with the embeddings of `sample`."""
    projection_namespace, namespace = get_embedding_namespaces(job, extractor, sample)
    block = projection_namespace.get_first_block()
    if block and namespace.locate_keys(sample.keys).keys() == set(sample.keys):
        return Embedder(extractor, Projection(**block.read()), namespace)
    sources = list(dict(zip(sample.keys, sample.sources, strict=True)).values())
    with job.open_stage(SAMPLE_CAPTION, len(sources), "images") as stage:
        task, executor = partial(sketch_images, extractor, ()), job.create_counting_executor(stage)
        results = map_images(job, task, split_into_batches(sources, _SAMPLE_BATCH_SIZE), executor)
        sketches = {key: sketch for _, batch in results for key, sketch in batch.items()}
        with limit_to_one_thread():
            projection, embeddings = fit_projection(np.stack(list(sketches.values())))
    namespace.write_block({"embeddings": embeddings}, list(sketches))
    projection_namespace.write_block(projection._asdict())
    return Embedder(extractor, projection, namespace)


def embed_pool_rows(
    job: Job, embedder: Embedder, pool: ImagePool, rows: list[int], caption: str
) -> None:
    """Set the embeddings of `rows` in order, coding only the images that the store lacks."""
    if not (rows := [row for row in rows if pool.first_copies[row] < 0]):
        return
    locations = embedder.namespace.locate_keys()
    uncached_fraction = min(max(len(pool.paths) - len(locations), 0) / len(rows), 1)
    task = partial(embed_images, embedder, frozenset(locations))
    batches = split_into_batches(rows, IMAGES_PER_BLOCK)
    source_batches = ([pool.sources[row] for row in batch] for batch in batches)
    block_embeddings: dict[str, Array] = {}  # by URL
    with job.open_stage(caption, len(rows), "images", uncached_fraction) as stage:
        for batch, (keys, new_block) in zip(
            batches, map_images(job, task, source_batches), strict=True
        ):
            for offset, key in enumerate(new_block.record["keys"] if new_block else ()):
                locations[key] = new_block, offset
            for row, key in zip(batch, keys, strict=True):
                if isinstance(key, UnreadableFileError):
                    pool.skipped[row] = SkippedImage(redact_url(pool.paths[row]), str(key))
                    job.show_warning(f"Skipped {pool.skipped[row].path}: {key}.")
                    continue
                block, offset = locations[key]
                if block.url not in block_embeddings:
                    block_embeddings[block.url] = block.read()["embeddings"]
                pool.set_embedding(row, key, block_embeddings[block.url][offset])
            job.advance_stage(stage, len(batch))


def sketch_images(
    extractor: FeatureExtractor, cached_keys: Collection[str], sources: list[Source]
) -> tuple[list[str | UnreadableFileError], dict[str, Array]]:
    """Return each image's content hash or read error, and the uncached images' sketches by hash."""
    spec, sketcher = extractor.spec, create_sketcher(extractor.spec.parts)
    keys: list[str | UnreadableFileError] = []
    images = {}
    for source in sources:
        try:
            content = read_source(source)
            if content.key not in cached_keys:
                images[content.key] = content.decode_pixels(spec.side, spec.normalizer)
            keys.append(content.key)
        except UnreadableFileError as error:
            keys.append(error)
    batches = split_into_batches(list(images.values()), spec.max_batch_size)
    sketches = (sketch for batch in batches for sketch in sketcher(extractor.extract_batch(batch)))
    return keys, dict(zip(images, sketches, strict=True))


def embed_images(
    embedder: Embedder, cached_keys: Collection[str], sources: list[Source]
) -> tuple[list[str | UnreadableFileError], Block | None]:
    """Return each image's content hash or read error, and a block of the new embeddings."""
    keys, sketches = sketch_images(embedder.extractor, cached_keys, sources)
    if not sketches:
        return keys, None
    embeddings = embedder.projection.embed_sketches(np.stack(list(sketches.values())))
    return keys, embedder.namespace.write_block({"embeddings": embeddings}, list(sketches))
