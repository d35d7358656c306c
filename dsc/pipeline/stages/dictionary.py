"""The stages that sample training descriptors, build their graph and learn the dictionaries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsc.batches import split_into_batches
from dsc.cache.namespace import Block, CacheNamespace
from dsc.cache.thumbnails import get_thumbnail_namespace, load_normalized_thumbnail
from dsc.datasets.sources import Source, format_source_name, read_source
from dsc.errors import InputError
from dsc.features.coding import dictionary
from dsc.features.coding.base import Arrays, Channel, LearningInputs, SparseCoder
from dsc.features.coding.dictionary import DictionaryLearningState, NeighbourGraph
from dsc.features.coding.pyramid import PyramidChannel, SpatialPyramid
from dsc.features.descriptors.patches import Patches, concatenate_patches
from dsc.fingerprints import compute_fingerprint
from dsc.indexing import find_first_indices
from dsc.model.extractor import FeatureExtractor, FeatureSpec, FittedChannel
from dsc.model.serialize import deserialize_value, serialize_value
from dsc.parallel import CompletedFuture, TaskFuture
from dsc.pipeline.stages import normalization
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.estimate import (
    DECODING_BYTES,
    CacheContext,
    ResourceEstimate,
    WorkloadSize,
)
from dsc.pipeline.stages.features import estimate_seconds_per_image
from dsc.runtime.images import map_images
from dsc.runtime.job import Job
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

SAMPLING_CAPTION, GRAPH_CAPTION = "Sampling templates", "Linking similar templates"
LEARNING_CAPTION = "Learning dictionaries"
_MIN_IMAGES, _MAX_IMAGES = 250, 1000  # more are read only if these give too few descriptors
_IMAGES_PER_TASK = 16
_GRAPH_SECONDS = 1e-9  # per pair of training descriptors
_LEARNING_SECONDS = 8e-9  # per training descriptor, atom and round
_MIN_CHECKPOINTED_SECONDS = 1.0  # of a channel's estimated learning time


class _ChannelNamespaces(NamedTuple):
    """The cache namespaces of a channel's training descriptors, checkpoints and dictionary."""

    templates: CacheNamespace
    rounds: CacheNamespace
    dictionary: CacheNamespace


def learn_extractor(
    job: Job,
    spec: FeatureSpec,
    dataset: Dataset,
    training_rows: Array,
    base_extractor: FeatureExtractor | None = None,
) -> FeatureExtractor:
    """Learn all channels concurrently, from the images of `training_rows` only.

    The normalizer and channels of `base_extractor` are reused. Only the colour channels that it
    lacks are then learned.
    """
    spec = normalization.attach_normalizer(job, spec, dataset, training_rows, base_extractor)
    spec, channels, training_rows = _select_learning_inputs(
        spec, dataset, training_rows, base_extractor
    )
    namespaces = _get_namespaces(job, spec, channels, dataset, training_rows)
    if missing := {
        channel: channel_cache
        for channel, channel_cache in namespaces.items()
        if not channel_cache.dictionary.get_first_block()
    }:
        unsampled = {
            channel: channel_cache.templates
            for channel, channel_cache in missing.items()
            if not channel_cache.templates.get_first_block()
        }
        if unsampled:
            _sample_descriptors(job, spec, unsampled, dataset, training_rows)
        _learn_dictionaries(job, missing)
    extractor = _load_extractor(spec, namespaces, base_extractor)
    if extractor is None:
        raise InputError("The store was emptied while it was in use. Run the command again.")
    return extractor


def load_cached_result(
    cache: CacheContext,
    spec: FeatureSpec,
    dataset: Dataset,
    training_rows: Array,
    base_extractor: FeatureExtractor | None = None,
) -> FeatureExtractor | None:
    """Return the result of `learn_extractor` if it is fully cached, or else None."""
    if base_extractor is None:
        if (normalizer := normalization.load_cached_result(cache, dataset, training_rows)) is None:
            return None
        spec = spec.apply_normalizer(normalizer)
    spec, channels, training_rows = _select_learning_inputs(
        spec, dataset, training_rows, base_extractor
    )
    return _load_extractor(
        spec, _get_namespaces(cache, spec, channels, dataset, training_rows), base_extractor
    )


def estimate_resources(spec: FeatureSpec, workload: WorkloadSize) -> list[ResourceEstimate]:
    """Estimate the steps of `learn_extractor`, assuming descriptors of 128 values."""
    if not (channels := spec.channels):
        return []
    descriptor_bytes = sum(4 * 128 * channel.templates for channel in channels)
    product_bytes = sum(4 * channel.coder.atoms**2 for channel in channels)
    image_count = min(workload.train_count, max(map(_count_sampled_images, channels)))
    sampling_seconds = image_count * estimate_seconds_per_image(spec, workload) / 2
    steps = [
        ResourceEstimate(
            SAMPLING_CAPTION,
            descriptor_bytes,
            DECODING_BYTES,
            descriptor_bytes // 4,
            sampling_seconds,
        )
    ]
    if node_counts := [
        channel.templates for channel in channels if channel.coder.count_graph_links()
    ]:
        seconds = _GRAPH_SECONDS * sum(count**2 for count in node_counts)
        steps.append(
            ResourceEstimate(GRAPH_CAPTION, 0, 4 * descriptor_bytes, 50 * sum(node_counts), seconds)
        )
    seconds = sum(map(_estimate_learning_seconds, channels))
    worker_bytes, checkpoint_bytes = (
        4 * descriptor_bytes + 8 * product_bytes,
        max(channel.rounds for channel in channels) * product_bytes,
    )
    return [
        *steps,
        ResourceEstimate(
            LEARNING_CAPTION, 0, worker_bytes, descriptor_bytes // 4 + checkpoint_bytes, seconds
        ),
    ]


def _estimate_learning_seconds(channel: Channel) -> float:
    return _LEARNING_SECONDS * channel.rounds * channel.templates * channel.coder.atoms


def _select_learning_inputs(
    spec: FeatureSpec,
    dataset: Dataset,
    training_rows: Array,
    base_extractor: FeatureExtractor | None,
) -> tuple[FeatureSpec, Sequence[Channel], Array]:
    """Return the final spec, the channels to learn, and the distinct `training_rows`."""
    colour, labels = dataset.colour[training_rows], dataset.labels[training_rows]
    # Colour may be the only feature that distinguishes a small class.
    if not (2 * np.bincount(labels, colour) > np.bincount(labels)).any():
        spec = spec.drop_unneeded_colour_channels(colour)
    channels = spec.channels
    if base_extractor:
        names = {channel.name for channel in base_extractor.spec.channels}
        channels = tuple(
            channel for channel in channels if channel.needs_colour and channel.name not in names
        )
        spec = replace(base_extractor.spec, channels=base_extractor.spec.channels + channels)
    return spec, channels, training_rows[find_first_indices(dataset.pixel_ids[training_rows])]


def _get_namespaces(
    cache: CacheContext,
    spec: FeatureSpec,
    channels: Sequence[Channel],
    dataset: Dataset,
    training_rows: Array,
) -> dict[Channel, _ChannelNamespaces]:
    images_key = compute_fingerprint(
        "".join(dataset.pixel_hashes[row] for row in training_rows.tolist()), cache.seed
    )
    namespaces, get_namespace = {}, cache.store.get_namespace
    for channel in channels:
        counts = channel.templates, _count_descriptors_per_image(channel, len(training_rows))
        descriptor_key = compute_fingerprint(
            spec.compute_descriptor_fingerprint(channel), *counts, images_key
        )
        dictionary_key = compute_fingerprint(descriptor_key, _reset_pyramid(channel))
        namespaces[channel] = _ChannelNamespaces(
            get_namespace("templates", descriptor_key),
            get_namespace("rounds", dictionary_key),
            get_namespace("dictionaries", dictionary_key),
        )
    return namespaces


def _reset_pyramid(channel: Channel) -> Channel:
    """Reset the pyramid, so that methods that differ only in pooling share a dictionary."""
    return (
        replace(channel, pyramid=SpatialPyramid())
        if isinstance(channel, PyramidChannel)
        else channel
    )


def _count_sampled_images(channel: Channel) -> int:
    """Return the number of images to sample descriptors from, which grows with the atoms."""
    default_count = int(np.clip(2 * channel.coder.atoms, _MIN_IMAGES, _MAX_IMAGES))
    return getattr(channel, "sampled_image_count", default_count)


def _count_descriptors_per_image(channel: Channel, image_count: int) -> int:
    """Return the descriptors to sample per image. More than 8 per atom would be redundant."""
    per_image_count = -(-channel.templates // min(image_count, _count_sampled_images(channel)))
    return min(per_image_count, max(8 * channel.coder.atoms, 512))


def _sample_descriptors(
    job: Job,
    spec: FeatureSpec,
    namespaces: dict[Channel, CacheNamespace],
    dataset: Dataset,
    training_rows: Array,
) -> None:
    """Store each channel's training descriptors, sampled in one pass over the images.

    A channel's sample is independent of the other channels.
    """
    patch_lists: dict[Channel, list[Patches]] = {channel: [] for channel in namespaces}
    with job.open_stage(
        SAMPLING_CAPTION,
        min(len(training_rows), max(map(_count_sampled_images, namespaces))),
        "images",
    ) as stage:
        read_count = 0
        # A channel that needs few images is complete after a first, smaller batch.
        stops = {min(_MIN_IMAGES, *map(_count_sampled_images, namespaces))}
        stops.update(range(_MIN_IMAGES, len(training_rows), _MIN_IMAGES))
        shuffled_rows = np.random.default_rng(job.seed).permutation(training_rows)
        for rows in np.split(shuffled_rows, sorted(stops)):
            incomplete_channels = [
                channel
                for channel in namespaces
                if sum(len(p.values) for p in patch_lists[channel]) < channel.templates
            ]
            if not incomplete_channels or not len(rows):
                break
            read_count += len(rows)
            stage.total_count = max(stage.total_count, read_count)
            task_arguments = (
                replace(spec, channels=tuple(incomplete_channels)),
                [
                    _count_descriptors_per_image(channel, len(training_rows))
                    for channel in incomplete_channels
                ],
            )
            task = partial(
                sample_templates, get_thumbnail_namespace(job.store), *task_arguments, job.seed
            )
            items = [(dataset.keys[r], dataset.sources[r], dataset.pixel_hashes[r]) for r in rows]
            item_batches = split_into_batches(items, _IMAGES_PER_TASK)
            for batch, batch_patches in zip(
                item_batches, map_images(job, task, item_batches), strict=True
            ):
                for channel, patches in zip(incomplete_channels, batch_patches, strict=True):
                    patch_lists[channel].append(patches)
                job.advance_stage(stage, len(batch))
        stage.total_count = read_count
        for channel, namespace in namespaces.items():
            values, positions = concatenate_patches(patch_lists.pop(channel))
            order = np.random.default_rng([job.seed, 1]).permutation(len(values))
            indices = order[: channel.templates]
            namespace.write_block(
                {"descriptors": values.take(indices, 0), "positions": positions[indices]}
            )


def sample_templates(
    thumbnails: CacheNamespace,
    spec: FeatureSpec,
    sample_counts: list[int],
    seed: int,
    images: list[tuple[str, Source, str]],
) -> list[Patches]:
    """Sample `sample_counts[i]` random patches of each image for channel `i`."""
    patch_lists: list[list[Patches]] = [[] for _ in sample_counts]
    for key, source, pixel_hash in images:
        try:
            image = load_normalized_thumbnail(
                thumbnails, read_source(source, key), spec.side, spec.normalizer
            )
        except UnreadableFileError as error:
            raise InputError(
                f"{format_source_name(source, 0)}: {error}. Run the command again."
            ) from None
        for patches, sample_count, channel_patches in zip(
            spec.extract_patches(image), sample_counts, patch_lists, strict=True
        ):
            rng = np.random.default_rng([seed, int(pixel_hash, 16)])
            indices = rng.permutation(len(patches.values))[:sample_count]
            channel_patches.append(Patches(*(array.take(indices, axis=0) for array in patches)))
    return [concatenate_patches(patch_list) for patch_list in patch_lists]


def _learn_dictionaries(job: Job, namespaces: dict[Channel, _ChannelNamespaces]) -> None:
    """Learn the dictionaries. Arrays stay on the workers, which store checkpoints and results."""
    executor = job.map
    prepared = {
        channel: executor.submit(prepare_channel, channel, channel_cache.templates)
        for channel, channel_cache in namespaces.items()
    }
    descriptors = {
        channel: executor.submit(_get_descriptors, future) for channel, future in prepared.items()
    }
    inputs = {
        channel: LearningInputs(task, executor.submit(len, task), CompletedFuture(None), job.seed)
        for channel, task in descriptors.items()
    }
    states = {
        channel: _restore_round(job, channel_cache.rounds)
        for channel, channel_cache in namespaces.items()
    }
    progress_futures: list[tuple[int, Channel, TaskFuture[str]]] = []

    def schedule_rounds(channel: Channel, stop: int) -> TaskFuture[DictionaryLearningState] | None:
        (start, state), checkpoints = states[channel], namespaces[channel].rounds
        rounds = channel.coder.schedule_rounds(inputs[channel], state, stop - start, executor)
        for index, state in enumerate(rounds, start):
            progress_futures.append(
                (index, channel, executor.submit(save_checkpoint, channel, checkpoints, state))
            )
            states[channel] = index + 1, state
        return state

    for channel in namespaces:
        if channel.coder.count_graph_links():
            with _build_or_load_graph(job, channel.coder, inputs[channel]) as graph:
                schedule_rounds(channel, stop=1)  # the first round needs no graph
            inputs[channel] = inputs[channel]._replace(graph=graph)
    with job.open_stage(LEARNING_CAPTION, 0, "rounds") as stage:
        write_futures = []
        for channel, channel_cache in namespaces.items():
            state, graph = schedule_rounds(channel, channel.rounds), inputs[channel].graph
            fitted_channel = executor.submit(
                finalize_channel, channel, prepared[channel], graph, state, job.seed
            )
            provenance = repr(_reset_pyramid(channel))
            write_futures.append(
                executor.submit(
                    store_dictionary, channel_cache.dictionary, provenance, fitted_channel
                )
            )
        stage.total_count = len(progress_futures)
        for _, channel, progress_future in sorted(progress_futures, key=lambda item: item[0]):
            job.advance_stage(stage, detail=progress_future.result(), series=channel.name)
        for write_future in write_futures:
            write_future.result()
    job.store.discard_namespaces(channel_cache.rounds for channel_cache in namespaces.values())


@contextmanager
def _build_or_load_graph(
    job: Job, coder: SparseCoder, inputs: LearningInputs
) -> Iterator[TaskFuture[Any]]:
    """Yield a future of the descriptors' similarity graph, and store it before exit."""
    descriptors, link_count = inputs.training_descriptors, coder.count_graph_links()
    name = job.map.submit(compute_fingerprint, coder.version, descriptors, link_count).result()
    namespace = job.store.get_namespace("graphs", name)
    if block := namespace.get_first_block():
        yield job.map.submit(_read_named_tuple, NeighbourGraph, block)
        return
    with job.open_task_stage(GRAPH_CAPTION) as executor:
        graph = dictionary.build_neighbour_graph(
            descriptors, inputs.descriptor_count.result(), link_count, executor
        )
        write_future = executor.submit(_write_graph, namespace, graph)
        yield graph
        write_future.result()


def _restore_round(
    job: Job, checkpoints: CacheNamespace
) -> tuple[int, TaskFuture[DictionaryLearningState] | None]:
    """Return the number of checkpointed rounds, and the state after them if there is one."""
    latest = max(checkpoints.list_blocks(), key=lambda block: block.record["round"], default=None)
    if latest is None:
        return 0, None
    return latest.record["round"], job.map.submit(
        _read_named_tuple, DictionaryLearningState, latest
    )


def prepare_channel(channel: Channel, descriptor_cache: CacheNamespace) -> tuple[Arrays, Array]:
    stored = descriptor_cache.list_blocks()[0].read()
    return channel.fit_projection(Patches(stored["descriptors"], stored["positions"]))


def _get_descriptors(prepared: tuple[Arrays, Array]) -> Array:
    return prepared[1]


def _read_named_tuple(cls: Any, block: Block) -> Any:
    return cls(**block.read())


def _write_graph(namespace: CacheNamespace, graph: NeighbourGraph) -> None:
    namespace.write_block(graph._asdict())


def save_checkpoint(
    channel: Channel, namespace: CacheNamespace, state: DictionaryLearningState
) -> str:
    """Store `state`, unless it is final or cheap to recompute, and return a progress message."""
    is_expensive = _estimate_learning_seconds(channel) >= _MIN_CHECKPOINTED_SECONDS
    if is_expensive and len(state.objectives) < channel.rounds:
        namespace.write_block(state._asdict(), round=len(state.objectives))
    return f"{channel.name} objective {state.objectives[-1]:.4f}"


def finalize_channel(
    channel: Channel,
    prepared: tuple[Arrays, Array],
    graph: NeighbourGraph | None,
    state: DictionaryLearningState | None,
    seed: int,
) -> FittedChannel:
    """Build the encoder, and the channel's arrays that depend on it."""
    arrays, descriptors = prepared
    encoder = channel.coder.build_encoder(descriptors, graph, state, seed)
    objectives = state.objectives if state else np.empty(0)
    return FittedChannel(encoder, channel.fit_pooling(arrays, descriptors, encoder), objectives)


def store_dictionary(
    namespace: CacheNamespace, provenance: str, fitted_channel: FittedChannel
) -> None:
    """Store `fitted_channel` without its coder, which the namespace's key identifies."""
    arrays: Arrays = {}
    packed = serialize_value(_replace_coder(fitted_channel, None), "", arrays)
    stored_arrays = {
        _shorten_array_name(name): np.ascontiguousarray(array) for name, array in arrays.items()
    }
    namespace.write_block(stored_arrays, made_by=provenance, learned=packed, names=list(arrays))


def _load_extractor(
    spec: FeatureSpec,
    namespaces: dict[Channel, _ChannelNamespaces],
    base_extractor: FeatureExtractor | None,
) -> FeatureExtractor | None:
    """Load the extractor. New dictionaries are loaded too, so cold and warm runs are identical."""
    fitted_channels = list(base_extractor.fitted_channels) if base_extractor else []
    for channel, channel_cache in namespaces.items():
        if not (block := channel_cache.dictionary.get_first_block()):
            return None
        stored_arrays = block.read()
        arrays = {name: stored_arrays[_shorten_array_name(name)] for name in block.record["names"]}
        fitted_channels.append(
            _replace_coder(deserialize_value(block.record["learned"], arrays), channel.coder)
        )
    return FeatureExtractor(spec, tuple(fitted_channels))


def _replace_coder(fitted_channel: Any, coder: Any) -> FittedChannel:
    return fitted_channel._replace(codebook=replace(fitted_channel.codebook, coder=coder))


def _shorten_array_name(name: str) -> str:
    """Return an array's name in the store: `atoms` for `.codebook.atoms`."""
    return name.split(".", 2)[-1].replace("_codes.", "_")
