"""Feature extraction: the specification of the features, and the state fitted for it."""

import math
import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from dsc._native.float16 import convert_to_float16
from dsc.batches import split_into_batches
from dsc.errors import InputError
from dsc.features.blocks import FeatureBlock, convert_to_feature_blocks
from dsc.features.coding.base import Arrays, Channel, Encoder, Projector
from dsc.features.coding.codes import Codes
from dsc.features.descriptors.bands import (
    COMPOSITE_PLANE_COUNT,
    BandDescriptor,
    BandHistograms,
    get_composite_image,
    select_descriptor_input,
)
from dsc.features.descriptors.geometry import compute_descriptors
from dsc.features.descriptors.global_descriptors import ImageDescriptor
from dsc.features.descriptors.patches import Patches
from dsc.features.layout import FeatureLayout
from dsc.fingerprints import compute_fingerprint
from dsc.imaging.decoding import DecoderVersion
from dsc.imaging.normalization import IntensityNormalizer
from dsc.types import Array

MAX_FEATURES = 1_000_000
MIN_COLOUR_FRACTION = 0.05  # with fewer colour training images, colour channels are dropped

MaxImageSize = Annotated[
    int, Field(ge=16, le=1024, description="images are reduced to at most this longest side")
]


@dataclass(frozen=True)
class FeatureSpec:
    """The feature vector: patch channels, each with a dictionary, then global descriptors."""

    version: ClassVar[int] = 1  # of the concatenation and quantization of features

    side: MaxImageSize = 300
    channels: tuple[Channel, ...] = ()
    global_descriptors: tuple[ImageDescriptor, ...] = ()
    bits: Literal[2, 16] = 16  # per value, in the long feature blocks
    normalizer: IntensityNormalizer = field(default_factory=IntensityNormalizer)
    band_channel: Channel | None = None  # a template, repeated per band of multiband images

    def check_together(self) -> None:
        if self.length > MAX_FEATURES:
            raise InputError(
                f"These settings give an image {self.length:,} features, and the limit is "
                f"{MAX_FEATURES:,}. Use fewer atoms or levels."
            )

    @property
    def parts(self) -> tuple[FeatureBlock, ...]:
        """The feature blocks in column order. Each has its own kernel weight."""
        components: tuple[Any, ...] = (*self.channels, *self.global_descriptors)
        blocks = []
        for index, component in enumerate(components):
            for block in map(copy, convert_to_feature_blocks(component.parts)):
                if index < len(self.channels) or component.memory:
                    block.component = index
                blocks.append(block)
        return tuple(blocks)

    @cached_property
    def length(self) -> int:
        return sum(length for _, length in self.parts)

    @cached_property
    def layout(self) -> FeatureLayout:
        """The quantization and storage layout of the features."""
        return FeatureLayout(tuple(length for _, length in self.parts), self.bits)

    @property
    def max_batch_size(self) -> int:
        """The maximum number of images to concatenate and quantize at once.

        Channel features are long, and allocating memory for many takes longer than filling it.
        """
        return 4 if self.channels else sys.maxsize

    @property
    def network_bytes(self) -> int:
        """The memory that the descriptors' networks occupy in each process."""
        descriptors = *(channel.descriptor for channel in self.channels), *self.global_descriptors
        networks = {getattr(descriptor, "network", descriptor) for descriptor in descriptors}
        return sum(getattr(network, "memory", 0) for network in networks)

    @cached_property
    def patch_counts(self) -> list[int]:
        """The approximate patch count of each channel, for an image of the maximum size."""
        return self._count_patches(
            np.zeros((self.side * 3 // 4, self.side, self.plane_count), np.uint8)
        )

    @property
    def plane_count(self) -> int:
        """The planes of a colour image: 3 for RGB, plus 1 per separately coded band."""
        return max(len(self.normalizer.names), COMPOSITE_PLANE_COUNT)

    def extract_patches(self, image: Array) -> list[Patches]:
        """Return the patch descriptors of `image`, one `Patches` per channel."""
        descriptors = [channel.descriptor for channel in self.channels]
        band_descriptors = [
            descriptor for descriptor in descriptors if isinstance(descriptor, BandDescriptor)
        ]
        shared_patches = iter(
            compute_descriptors(
                [d for d in descriptors if d not in band_descriptors], get_composite_image(image)
            )
        )
        return [
            descriptor(image) if descriptor in band_descriptors else next(shared_patches)
            for descriptor in descriptors
        ]

    def _count_patches(self, image: Array) -> list[int]:
        return [len(patches.values) for patches in self.extract_patches(image)]

    def estimate_seconds(self, image: Array | None = None) -> float:
        """Estimate the single-core extraction time for `image`, or for one of the maximum size."""
        patch_counts = self.patch_counts if image is None else self._count_patches(image)
        coding_seconds = math.sumprod(
            patch_counts, [c.coder.estimate_patch_seconds() for c in self.channels]
        )
        return (
            0.001
            + coding_seconds
            + sum(descriptor.seconds for descriptor in self.global_descriptors)
        )

    def drop_unneeded_colour_channels(self, has_colour: Array) -> FeatureSpec:
        """Drop the colour channels if the (image,) mask `has_colour` has too few true values."""
        if has_colour.mean() >= MIN_COLOUR_FRACTION:
            return self
        return replace(self, channels=tuple(c for c in self.channels if not c.needs_colour))

    def apply_normalizer(self, normalizer: IntensityNormalizer) -> FeatureSpec:
        """Return a copy with the fitted `normalizer`, and features for each of its band planes."""
        template: Any = self.band_channel
        if template is None or not (band_names := normalizer.names[COMPOSITE_PLANE_COUNT:]):
            return replace(self, normalizer=normalizer.drop_band_planes())
        channels = tuple(
            replace(
                template,
                name=f"{name} {template.name}",
                descriptor=BandDescriptor(template.descriptor, plane),
            )
            for plane, name in enumerate(band_names, COMPOSITE_PLANE_COUNT)
        )
        global_descriptors = (*self.global_descriptors, BandHistograms(len(band_names)))
        return replace(
            self,
            normalizer=normalizer,
            channels=self.channels + channels,
            global_descriptors=global_descriptors,
        )

    def compute_descriptor_fingerprint(self, channel: Channel) -> str:
        return compute_fingerprint(DecoderVersion(), self.side, self.normalizer, channel.descriptor)


class FittedChannel(NamedTuple):
    """The fitted state of one channel."""

    codebook: Encoder
    arrays: Arrays  # the fitted parameters of projection and pooling
    objectives: Array  # after each round of dictionary learning

    def encode_patches(self, channel: Channel, patches: Patches) -> tuple[Array, Codes]:
        """Return one image's projected descriptors and their codes, as pooling takes them."""
        rows = channel.project_patches(self.arrays, patches)
        return rows, self.codebook.encode(rows)


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """A mapping from decoded images to features, quantized as they are in the cache."""

    spec: FeatureSpec
    fitted_channels: tuple[FittedChannel, ...] = ()  # one per channel of `spec`

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint(
            DecoderVersion(), self.spec, [fitted[:2] for fitted in self.fitted_channels]
        )

    @cached_property
    def _projectors(self) -> list[Projector]:
        pairs = zip(self.spec.channels, self.fitted_channels, strict=True)
        return [channel.create_projector(fitted.arrays) for channel, fitted in pairs]

    def __getstate__(self) -> dict[str, Any]:
        """Omit the projectors, whose memory layout is specific to this process."""
        return {name: value for name, value in vars(self).items() if name != "_projectors"}

    def __call__(self, image: Array) -> Array:
        """Return the (feature,) vector of one image."""
        return self.extract_batch([image])[0]

    def extract_batch(self, images: Sequence[Array]) -> Array:
        """Return the (image, feature) matrix of `images`."""
        spec = self.spec
        features: Array = np.empty((len(images), spec.length), spec.layout.dtype)
        for rows in split_into_batches(range(len(images)), spec.max_batch_size):
            image_batch = images[rows.start : rows.stop]
            pooled = [self.pool_channels(spec.extract_patches(image))[0] for image in image_batch]
            features[rows.start : rows.stop] = spec.layout.round_to_stored_precision(
                self.append_global_features(pooled, image_batch)
            )
        return features

    def pool_channels(self, channel_patches: Sequence[Patches]) -> tuple[Array, list[Codes]]:
        """Encode and pool one image's patches. Return the features and each channel's codes.

        Images are encoded separately, so a result does not depend on the rest of the batch.
        """
        vectors, all_codes = [np.empty(0, np.float32)], []
        for channel, fitted, project, patches in zip(
            self.spec.channels, self.fitted_channels, self._projectors, channel_patches, strict=True
        ):
            rows = project(patches)
            codes = fitted.codebook.encode(rows)
            vectors.append(channel.pool_codes(fitted.arrays, rows, codes, patches.positions))
            all_codes.append(codes)
        return convert_to_float16(np.concatenate(vectors)), all_codes

    def append_global_features(self, pooled: Sequence[Array], images: Sequence[Array]) -> Array:
        """Append the global descriptors to `pooled`, giving (image, feature) float16."""
        blocks: list[Sequence[Array] | Array] = [pooled]
        for descriptor in self.spec.global_descriptors:
            inputs = [select_descriptor_input(descriptor, image) for image in images]
            block = convert_to_float16(np.asarray(descriptor.batch(inputs), np.float32))
            blocks.append(block)
            if block.shape != (len(images), descriptor.length) or not np.isfinite(block).all():
                raise InputError(
                    f"{type(descriptor).__name__} must give {descriptor.length} finite values for "
                    "each image, with a magnitude of at most 65,504."
                )
        segments = [segment for row in zip(*blocks, strict=True) for segment in row]
        return np.concatenate(segments).reshape(len(pooled), -1)
