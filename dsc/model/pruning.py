"""Feature extraction that omits the feature blocks to which a model gives no weight."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise, starmap
from typing import Any

import numpy as np

from dsc._native.float16 import convert_to_float32
from dsc.batches import split_into_batches
from dsc.model.extractor import FeatureExtractor, FeatureSpec
from dsc.types import Array


def find_weighted_blocks(spec: FeatureSpec, weights: Array) -> Array:
    """Return the (block,) mask of the blocks that have a non-zero (feature, class) weight."""
    return np.array(
        [
            any(map(np.any, split_into_batches(weights[columns], 1024)))  # stops at the first
            for columns in _list_block_columns(spec)
        ]
    )


class PrunedExtractor:
    """An extractor that runs only the channels and global descriptors with a block in use.

    A component that defines `select_blocks(is_used)` is replaced by the result, a copy that
    computes only a prefix of its blocks. The columns of the omitted blocks are zero.

    Parameters
    ----------
    extractor : FeatureExtractor
    is_used : array of shape (block,)
        The mask of the blocks of `extractor.spec.parts` that must be computed.
    """

    def __init__(self, extractor: FeatureExtractor, is_used: Array) -> None:
        spec, blocks = (
            extractor.spec,
            zip(is_used, _list_block_columns(extractor.spec), strict=True),
        )
        self._length = spec.length
        self._columns: list[slice] = []  # of each computed block, in the full feature vector

        def prune_component(component: Any) -> Any:
            is_block_used, columns = zip(*islice(blocks, len(component.parts)), strict=True)
            if not any(is_block_used):
                return None
            if hasattr(component, "select_blocks"):
                component = component.select_blocks(is_block_used)
            self._columns += columns[: len(component.parts)]
            return component

        channels = [
            (pruned_channel, fitted)
            for channel, fitted in zip(spec.channels, extractor.fitted_channels, strict=True)
            if (pruned_channel := prune_component(channel))
        ]
        pruned_spec = replace(
            spec,
            channels=tuple(channel for channel, _ in channels),
            global_descriptors=tuple(filter(None, map(prune_component, spec.global_descriptors))),
        )
        self.extractor = FeatureExtractor(pruned_spec, tuple(fitted for _, fitted in channels))

    def extract_batch(self, images: Sequence[Array]) -> Array:
        """Return the (image, feature) float32 matrix of `images`, with all the columns."""
        if not self._columns:
            return np.zeros((len(images), self._length), np.float32)
        computed = self.extractor.extract_batch(images)
        if computed.dtype != np.float32:
            computed = convert_to_float32(computed)
        if computed.shape[1] == self._length:
            return computed
        features = np.zeros((len(images), self._length), np.float32)
        for source, target in zip(
            _list_block_columns(self.extractor.spec), self._columns, strict=True
        ):
            features[:, target] = computed[:, source]
        return features


def _list_block_columns(spec: FeatureSpec) -> list[slice]:
    return list(starmap(slice, pairwise(accumulate(spec.layout.lengths, initial=0))))
