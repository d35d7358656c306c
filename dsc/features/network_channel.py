"""Residual channels on the layers of a pretrained network."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dsc.features.blocks import FeatureBlock
from dsc.features.coding.base import Arrays
from dsc.features.coding.coder import Coder
from dsc.features.coding.pca import fit_pca
from dsc.features.descriptors.patches import Patches
from dsc.features.descriptors.pretrained import NetworkLayer
from dsc.features.networks.network import Network
from dsc.features.residual.channel import ResidualChannel
from dsc.features.residual.moments import PoolingLevel
from dsc.types import Array

# The eight blocks of four layers then start with the same total weight as the embedding's two.
LAYER_PRIOR_WEIGHT = 0.25


@dataclass(frozen=True)
class NetworkChannel(ResidualChannel):
    """A residual channel without mirroring, which does not permute a network's activations."""

    version: ClassVar[int] = 1
    # A sampled image passes through the network a second time.
    sampled_image_count: ClassVar[int] = 32

    descriptor: NetworkLayer  # type: ignore[assignment]

    @property
    def parts(self) -> tuple[FeatureBlock, ...]:
        return tuple(
            FeatureBlock(name, length, False, pretrained=True, prior_weight=LAYER_PRIOR_WEIGHT)
            for name, length in super().parts
        )

    def fit_projection(self, sample: Patches) -> tuple[Arrays, Array]:
        """Fit the PCA whitening. Return its arrays and the projected training descriptors."""
        pca = fit_pca(sample.values, self.component_count)
        axes, _ = self._whiten(pca.axes, 255 * pca.deviations)
        arrays = {"axes": axes, "origin": pca.mean @ axes, "signs": np.ones_like(axes[0])}
        return arrays, self.project_patches(arrays, sample)


def build_network_channels(network: Network) -> tuple[NetworkChannel, ...]:
    """Return a channel for each layer of `network`, pooled over the whole image."""
    image_count = NetworkChannel.sampled_image_count
    return tuple(
        NetworkChannel(
            f"pretrained layer {index + 1}",
            NetworkLayer(network, index),
            Coder(16, lam=0.5, nonnegative_codes=True, steps=4),
            (PoolingLevel(1), PoolingLevel(2)),
            component_count=min(channel_count, 126),
            position_weight=0.0,
            templates=int(np.clip(image_count * patch_count, 100, 4096)),
        )
        for index, (patch_count, channel_count) in enumerate(network.layer_shapes)
    )
