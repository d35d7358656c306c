"""Learning the dictionaries of normal patches, and the residuals of images that they lack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from dsc.anomaly.channels import AnomalyChannel, compute_residual_maps, select_levels
from dsc.anomaly.dictionary import PatchDictionary, learn_dictionaries
from dsc.anomaly.fusion import pool_maps
from dsc.batches import split_into_batches
from dsc.cache.namespace import CacheNamespace
from dsc.classifiers.dual import rank_in_class
from dsc.datasets.sources import Source, format_source_name, read_source
from dsc.errors import InputError
from dsc.fingerprints import compute_fingerprint
from dsc.imaging.decoding import DecoderVersion
from dsc.model.anomaly import AnomalySpec
from dsc.model.serialize import deserialize_value, serialize_value
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.estimate import CacheContext
from dsc.runtime.images import map_images
from dsc.runtime.job import Job
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

SAMPLING_CAPTION = "Sampling patches"
LEARNING_CAPTION = "Learning dictionaries"
SCORING_CAPTION = "Scoring held-out images"
FOLD_COUNT = 4
MAX_DICTIONARY_IMAGES = 96
PATCHES_PER_ATOM = 20  # that are sampled

type Dictionaries = tuple[PatchDictionary, ...]  # one for each channel


@dataclass(frozen=True, eq=False)
class CrossFitting:
    """The images that dictionaries are learned from, and the folds that hold them out.

    Dictionary k lacks the groups of fold k. One more, the model's, is learned from all folds, and
    scores the images whose group is in none.
    """

    version: ClassVar[int] = 2

    dictionary_rows: Array
    folds: Array  # for each row of the data set: the index of the dictionary that scores it
    fold_count: int

    @classmethod
    def from_rows(cls, dataset: Dataset, normal_rows: Array, seed: int) -> CrossFitting:
        """Draw the dictionary's images evenly from the groups of `normal_rows`."""
        rows = np.random.default_rng(seed).permutation(normal_rows)
        ranks = rank_in_class(np.unique(dataset.groups[rows], return_inverse=True)[1])
        rows = rows[np.argsort(ranks, kind="stable")[:MAX_DICTIONARY_IMAGES]]
        groups = list(dict.fromkeys(dataset.groups[rows].tolist()))
        if len(groups) < 2:
            raise InputError(
                "The threshold comes from held-out normal images, so at least 2 are needed that "
                f"are neither near-duplicates nor in one group; there are {len(groups)}."
            )
        fold_count = min(FOLD_COUNT, len(groups))
        group_folds = np.full(dataset.groups.max() + 1, fold_count)
        group_folds[groups] = np.arange(len(groups)) % fold_count
        return cls(rows, group_folds[dataset.groups], fold_count)


def choose_batch_size(image_count: int) -> int:
    """Return the images per task. A few images, which may be large, still use several cores."""
    return min(8, image_count // 8 + 1)


def get_namespace(
    cache: CacheContext, kind: str, spec: AnomalySpec, dataset: Dataset, fitting: CrossFitting
) -> CacheNamespace:
    """Return the namespace of the dictionaries, or of the residuals under them."""
    rows = fitting.dictionary_rows
    versions = DecoderVersion(), CrossFitting.version, PatchDictionary(*[np.empty(0)] * 5)
    pixel_hashes = [dataset.pixel_hashes[row] for row in rows]
    return cache.store.get_namespace(
        kind, compute_fingerprint(versions, spec, pixel_hashes, fitting.folds[rows], cache.seed)
    )


def learn_fold_dictionaries(
    job: Job, spec: AnomalySpec, dataset: Dataset, fitting: CrossFitting
) -> list[Dictionaries]:
    """Return the dictionaries of each fold and then the model's, from the store if possible."""
    namespace = get_namespace(job, "dictionaries", spec, dataset, fitting)
    if block := namespace.get_first_block():
        return list(deserialize_value(block.record["dictionaries"], block.read()))
    rows, samples = fitting.dictionary_rows, []
    images = [(dataset.keys[row], dataset.sources[row], index) for index, row in enumerate(rows)]
    with job.open_stage(SAMPLING_CAPTION, len(rows), "images") as stage:
        task = partial(sample_images, spec, len(rows), job.seed)
        for batch in map_images(
            job, task, split_into_batches(images, choose_batch_size(len(images)))
        ):
            samples += batch
            job.advance_stage(stage, len(batch))
    with job.open_task_stage(LEARNING_CAPTION) as executor:
        learn = partial(learn_channel, fitting.folds[rows], fitting.fold_count)
        by_channel = executor(
            learn, list(zip(spec.channels, zip(*samples, strict=True), strict=True))
        )
        dictionaries = list(zip(*by_channel, strict=True))
    arrays: dict[str, Array] = {}
    record = serialize_value(dictionaries, "dictionaries", arrays)
    namespace.write_block(arrays, dictionaries=record)
    return dictionaries


def compute_held_out_residuals(
    job: Job,
    spec: AnomalySpec,
    dataset: Dataset,
    fitting: CrossFitting,
    dictionaries: Sequence[Dictionaries],
    rows: Array,
) -> Array:
    """Return the `pool_maps` of each of `rows`, under the dictionaries that lack its group."""
    namespace = get_namespace(job, "results", spec, dataset, fitting)
    keys, folds = get_residual_keys(dataset, fitting, rows), fitting.folds[rows]
    blocks = {block.url: block for block, _ in namespace.locate_keys(keys).values()}
    residuals = {
        key: values
        for block in blocks.values()
        for key, values in zip(block.record["keys"], block.read()["residuals"], strict=True)
    }
    missing = [index for index, key in enumerate(keys) if key not in residuals]
    batches = [
        batch
        for fold in range(len(dictionaries))
        for batch in split_into_batches(
            [
                (dataset.keys[rows[i]], dataset.sources[rows[i]], fold)
                for i in missing
                if folds[i] == fold
            ],
            choose_batch_size(len(missing)),
        )
    ]
    if batches:
        with job.open_stage(SCORING_CAPTION, len(missing), "images") as stage:
            task = partial(score_images, namespace, spec, dictionaries)
            for batch_residuals in map_images(job, task, batches):
                residuals |= batch_residuals
                job.advance_stage(stage, len(batch_residuals))
    return np.array([residuals[key] for key in keys])


def get_residual_keys(dataset: Dataset, fitting: CrossFitting, rows: Array) -> list[str]:
    return [_format_key(dataset.keys[row], fitting.folds[row]) for row in rows]


def sample_images(
    spec: AnomalySpec, image_count: int, seed: int, images: list[tuple[str, Source, int]]
) -> list[list[Array]]:
    """Return the sampled descriptors of each (key, source, index), by channel."""
    samples = []
    for key, source, index in images:
        levels = select_levels(_decode_image(spec, key, source), spec.channels)
        rng = np.random.default_rng([seed, index])
        samples.append(
            [
                channel.sample_patches(
                    level, -(-PATCHES_PER_ATOM * channel.atoms // image_count), rng
                )
                for channel, level in zip(spec.channels, levels, strict=True)
            ]
        )
    return samples


def learn_channel(
    image_folds: Array, fold_count: int, item: tuple[AnomalyChannel, Sequence[Array]]
) -> list[PatchDictionary]:
    """Learn a channel's dictionaries from the sampled descriptors of each image."""
    channel, samples = item
    folds = np.repeat(image_folds, list(map(len, samples)))
    # The model's dictionary gets as many patches as a fold's. With more, new images would score
    # lower than the held-out ones that set the threshold.
    model_mask = np.arange(len(folds)) % fold_count != fold_count - 1
    return learn_dictionaries(
        np.concatenate(samples),
        [*(folds != fold for fold in range(fold_count)), model_mask],
        channel.pose_permutations,
        channel.dimensions,
        channel.atoms,
    )


def score_images(
    namespace: CacheNamespace,
    spec: AnomalySpec,
    dictionaries: Sequence[Dictionaries],
    images: list[tuple[str, Source, int]],
) -> dict[str, Array]:
    """Compute and store the pooled residuals of each (key, source, fold)."""
    residuals = {
        _format_key(key, fold): pool_maps(
            compute_residual_maps(
                _decode_image(spec, key, source), spec.channels, dictionaries[fold]
            )
        )
        for key, source, fold in images
    }
    namespace.write_block({"residuals": np.array(list(residuals.values()))}, list(residuals))
    return residuals


def _format_key(content_key: str, fold: int) -> str:
    return f"{content_key}-{fold}"


def _decode_image(spec: AnomalySpec, key: str, source: Source) -> Array:
    try:
        return spec.decode_image(read_source(source, key))[0]
    except UnreadableFileError as error:
        raise InputError(f"{format_source_name(source, 0)}: {error}.") from None
