"""The feature configurations of methods, each with its user-facing settings."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Protocol

from pydantic import Field

from dsc.errors import InputError
from dsc.features.coding.pyramid import PyramidChannel
from dsc.features.descriptors import global_descriptors
from dsc.features.descriptors.brightness import BrightnessHistogram
from dsc.features.descriptors.pretrained import NetworkEmbedding, NetworkLayer
from dsc.features.descriptors.sift import OpenCvSift, Sift
from dsc.features.network_channel import build_network_channels
from dsc.features.networks.layouts import MAX_LAYER_COUNT
from dsc.features.networks.network import DEFAULT_INPUT_SIZE, InputSize, Network
from dsc.features.networks.sources import MOBILENET, NO_NETWORK
from dsc.features.residual.bands import build_band_channel
from dsc.features.residual.default import build_default_channels
from dsc.model.extractor import FeatureSpec, MaxImageSize

MAX_PATCHES = 50_000  # per image

RetainedArrays = Annotated[
    tuple[Literal["descriptors", "codes"], ...],
    Field(max_length=2, description="what is stored besides features"),
]
SiftImplementation = Annotated[
    Literal["sift", "opencv-sift"], Field(description="whose SIFT describes a patch")
]
NetworkSource = Annotated[
    str, Field(description="a timm or transformers network: REPOSITORY[@REVISION] or a directory")
]
LayerNumber = Annotated[
    int, Field(ge=1, le=MAX_LAYER_COUNT, description="the network's layer; 1 is the shallowest")
]
GlobalDescriptorName = Annotated[
    Literal["pixels", "wavelet", "gradients", "curvatures"],
    Field(description="what describes the whole image"),
]
GlobalDescriptorSize = Annotated[
    Annotated[int, Field(ge=16, le=160)] | Literal["auto"],
    Field(description="images are stretched to a square of this side"),
]
_GLOBAL_DESCRIPTOR_CLASSES = {
    "pixels": global_descriptors.PixelDescriptor,
    "wavelet": global_descriptors.WaveletDescriptor,
    "gradients": global_descriptors.GradientHistograms,
    "curvatures": global_descriptors.CurvatureDescriptor,
}


class Features(Protocol):
    """A dataclass of settings, including those of its nested components."""

    def build_spec(self) -> FeatureSpec:
        """Return the channels and descriptors that these settings specify."""


@dataclass(frozen=True)
class Residuals:
    """The default method's features: pooled residuals of sparse codes."""

    side: MaxImageSize = 300
    atoms: Annotated[
        int, Field(ge=2, le=8192, description="the dictionaries' size, shared out among channels")
    ] = 256
    colour: Annotated[
        Literal["auto", "never"],
        Field(description="whether colour is used when the images have it"),
    ] = "auto"
    keep: RetainedArrays = ()

    def build_spec(self) -> FeatureSpec:
        channels = build_default_channels(self.atoms)
        selected_channels = tuple(
            c for c in channels if self.colour == "auto" or not c.needs_colour
        )
        return FeatureSpec(
            self.side,
            selected_channels,
            (BrightnessHistogram(),),
            bits=2,
            band_channel=build_band_channel(self.atoms),
        )


@dataclass(frozen=True)
class Pyramids:
    """The papers' features: one patch descriptor, one coder, and spatial pyramid pooling."""

    channel: PyramidChannel = field(default_factory=PyramidChannel)
    side: MaxImageSize = 300
    descriptor: SiftImplementation = "sift"
    keep: RetainedArrays = ("descriptors", "codes")
    model: Annotated[
        str, Field(description="a pretrained network whose layer replaces SIFT, or none")
    ] = NO_NETWORK
    layer: LayerNumber = 3

    def build_spec(self) -> FeatureSpec:
        channel, sift = self.channel, self.channel.descriptor
        if self.model != NO_NETWORK:
            layer = NetworkLayer(Network.from_source(self.model), self.layer - 1, nonnegative=True)
            name = f"layer {self.layer}"
            return FeatureSpec(self.side, (replace(channel, descriptor=layer, name=name),))
        if isinstance(sift, Sift):
            if (self.side / sift.step) ** 2 * len(sift.cells) > MAX_PATCHES:
                raise InputError(
                    f"side={self.side} and step={sift.step} give an image more than "
                    f"{MAX_PATCHES:,} patches. Raise step or lower side."
                )
            if self.descriptor == "opencv-sift":
                channel = replace(channel, descriptor=OpenCvSift(sift.cells, sift.step))
        return FeatureSpec(self.side, (channel,))


@dataclass(frozen=True)
class WholeImages:
    """A built-in global descriptor for aligned images, selected by name."""

    input: GlobalDescriptorName = "pixels"
    size: GlobalDescriptorSize = "auto"

    def build_spec(self) -> FeatureSpec:
        descriptor_class = _GLOBAL_DESCRIPTOR_CLASSES[self.input]
        return FeatureSpec(
            global_descriptors=(
                descriptor_class() if self.size == "auto" else descriptor_class(self.size),
            )
        )


@dataclass(frozen=True)
class Described:
    """The unmodified output of any global descriptor."""

    descriptor: global_descriptors.ImageDescriptor
    side: MaxImageSize = 300

    def build_spec(self) -> FeatureSpec:
        return FeatureSpec(self.side, global_descriptors=(self.descriptor,))


@dataclass(frozen=True)
class Pretrained:
    """A pretrained network's pooled output, and pooled residuals of sparse codes of its layers."""

    model: NetworkSource = MOBILENET
    size: InputSize = DEFAULT_INPUT_SIZE

    def build_spec(self) -> FeatureSpec:
        network = Network.from_source(self.model, self.size)
        return FeatureSpec(
            max(self.size, 448), build_network_channels(network), (NetworkEmbedding(network),)
        )


@dataclass(frozen=True)
class ResidualsAndPretrained:
    """The default method's features, concatenated with those of a pretrained network."""

    residuals: Residuals = field(default_factory=Residuals)
    pretrained: Pretrained = field(default_factory=Pretrained)

    def build_spec(self) -> FeatureSpec:
        spec, network_spec = self.residuals.build_spec(), self.pretrained.build_spec()
        return replace(
            spec,
            channels=spec.channels + network_spec.channels,
            global_descriptors=spec.global_descriptors + network_spec.global_descriptors,
        )
