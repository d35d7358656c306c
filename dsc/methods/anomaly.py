"""The methods that learn from normal images alone, and their settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from dsc.anomaly.channels import AnomalyChannel
from dsc.features.descriptors.bands import COMPOSITE_PLANE_COUNT, BandDescriptor
from dsc.features.descriptors.colour import ColourDescriptor
from dsc.features.descriptors.root_gradients import RootGradients
from dsc.methods.catalog import find_method
from dsc.methods.method import Method, replace_settings, select_nested_values
from dsc.methods.pipeline_config import parse_settings
from dsc.settings import validate_component


@dataclass(frozen=True)
class AnomalyFeatures:
    """Gradient and colour patches at several scales."""

    atoms: Annotated[
        int, Field(ge=8, le=16_384, description="the size of each channel's dictionary")
    ] = 1024
    resolution: Annotated[
        Literal["auto", "full", "half", "quarter"],
        Field(description="the finest scale; auto is half from 768 pixels a side"),
    ] = "auto"
    exposure: Annotated[
        Literal["auto", "keep", "normalize"],
        Field(description="whether each image is scaled to the same mean brightness"),
    ] = "auto"

    def build_channels(self) -> tuple[AnomalyChannel, ...]:
        """Return the channels of a grey or RGB image."""
        # The hue of a small spot lies in the later components of the finest colour patches. Coarser
        # ones would respond to changes of lighting more than to defects.
        return (
            AnomalyChannel(ColourDescriptor((4,), 8), 0, 64, self.atoms, 0.6),
            AnomalyChannel(RootGradients(4, 8), atoms=self.atoms, smoothing=0.6),
            AnomalyChannel(ColourDescriptor((8,), 8), atoms=self.atoms),
            AnomalyChannel(RootGradients(8, 8), atoms=self.atoms),
            AnomalyChannel(RootGradients(8, 8), level=1, atoms=self.atoms),
            AnomalyChannel(RootGradients(8, 4), level=2, atoms=self.atoms),
        )

    def build_band_channels(self, plane_count: int) -> tuple[AnomalyChannel, ...]:
        """Return the channels of the planes that follow a multi-band image's composite."""
        descriptor = ColourDescriptor((8,), 8)
        return tuple(
            AnomalyChannel(BandDescriptor(descriptor, plane), atoms=self.atoms)
            for plane in range(COMPOSITE_PLANE_COUNT, plane_count)
        )


ANOMALY = Method(
    "Anomaly detection from normal images alone: LLC reconstruction residuals",
    AnomalyFeatures(),  # type: ignore[arg-type]
    None,
)


@dataclass(frozen=True)
class AnomalyConfig:
    """An anomaly method with its settings resolved and validated."""

    method: str
    settings: Mapping[str, Any]  # including defaults
    features: AnomalyFeatures

    @classmethod
    def from_settings(cls, method: str, settings: Mapping[str, Any] | None) -> AnomalyConfig:
        """Apply `settings` to the defaults of `method`. Values may be command-line text."""
        definition = find_method(method)
        values, overrides = parse_settings(method, definition.get_bindings(), settings)
        features = replace_settings(
            definition.features, select_nested_values("features", overrides)
        )
        validate_component(features)
        return cls(method, values, features)
