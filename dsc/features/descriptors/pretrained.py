"""A pretrained network's layers as patch descriptors, and its output as a global descriptor."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
lazy from scipy.ndimage import uniform_filter

from dsc.errors import InputError
from dsc.features.blocks import FeatureBlock
from dsc.features.descriptors.global_descriptors import ImageDescriptor
from dsc.features.descriptors.patches import PatchDescriptor, Patches
from dsc.features.networks.layouts import MAX_LAYER_COUNT
from dsc.features.networks.network import Digest, Length, Network
from dsc.types import Array


@dataclass(frozen=True)
class NetworkLayer(PatchDescriptor):
    """The L2-normalized activations at each position of one layer, in row-major order."""

    version: ClassVar[int] = 1
    memory: ClassVar[int] = Network.memory

    network: Network
    index: Annotated[int, Field(ge=0, lt=MAX_LAYER_COUNT)]  # from the shallowest
    # Whether the positive and the negative values have separate columns, for coders that take
    # descriptors as histograms.
    nonnegative: bool = False
    window: Annotated[int, Field(ge=1, le=9)] = 1  # positions per axis that a patch averages

    def check_together(self) -> None:
        if self.index >= (layer_count := len(self.network.layer_shapes)):
            raise InputError(
                f"The setting layer is {self.index + 1}, but the network {self.network.name!r} "
                f"has only {layer_count} to choose from."
            )

    def __call__(self, image: Array) -> Patches:
        return self.create_patches(self.network.compute_layer(image, self.index))

    def create_patches(self, activations: Array) -> Patches:
        """Convert the (patch, channel) `activations` of a square grid to descriptors."""
        side = math.isqrt(len(activations))
        if self.window > 1:
            grid = activations.reshape(side, side, -1)
            activations = uniform_filter(grid, self.window, mode="mirror", axes=(0, 1))
            activations = activations.reshape(side**2, -1)
        values = _normalize_last_axis(activations)
        if self.nonnegative:
            values = np.maximum(np.hstack([values, -values]), 0)
        return Patches(values, _compute_grid_centres(side).copy())


@dataclass(frozen=True)
class NetworkEmbedding(ImageDescriptor):
    """The pooled output, such as a class token, and the mean patch, each L2-normalized."""

    version: ClassVar[int] = 1
    memory: ClassVar[int] = Network.memory

    network: Network

    @property
    def seconds(self) -> float:  # type: ignore[override]
        return self.network.seconds

    @property
    def parts(self) -> tuple[FeatureBlock, ...]:
        return _list_blocks(("pooled output", "mean patch"), self.network.embedding_lengths)

    @property
    def length(self) -> int:
        return sum(self.network.embedding_lengths)

    def __call__(self, image: Array) -> Array:
        return np.concatenate([*map(_normalize_last_axis, self.network.compute_embeddings(image))])


@dataclass(frozen=True)
class Dinov2(ImageDescriptor):
    """The `NetworkEmbedding` of a DINOv2 network, as models of formats 1 and 2 declare it."""

    version: ClassVar[int] = 2
    memory: ClassVar[int] = Network.memory
    seconds: ClassVar[float] = 0.1

    model: str
    digest: Digest
    width: Length
    bfloat16: bool = False

    def __post_init__(self) -> None:
        _ = self.network  # it resolves its source in the client

    @cached_property
    def network(self) -> Network:
        return Network(self.model, self.digest, bfloat16=self.bfloat16)

    @property
    def parts(self) -> tuple[FeatureBlock, ...]:
        return _list_blocks(("class token", "mean patch"), (self.width, self.width))

    @property
    def length(self) -> int:
        return 2 * self.width

    def __call__(self, image: Array) -> Array:
        return NetworkEmbedding(self.network)(image)


def _list_blocks(names: tuple[str, ...], lengths: tuple[int, ...]) -> tuple[FeatureBlock, ...]:
    return tuple(
        FeatureBlock(f"pretrained {name}", length, rotation_invariant=False, pretrained=True)
        for name, length in zip(names, lengths, strict=True)
    )


def _normalize_last_axis(values: Array) -> Array:
    norms = np.sqrt(np.einsum("...j,...j->...", values, values))
    return np.divide(values, np.maximum(norms, 1e-12)[..., None], order="C")


@cache
def _compute_grid_centres(side: int) -> Array:
    """Return the (side², 2) y and x of the cell centres, as fractions."""
    return ((np.indices((side, side)).reshape(2, -1).T + 0.5) / side).astype(np.float32, order="C")
