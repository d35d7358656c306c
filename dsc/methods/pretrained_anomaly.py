"""Anomaly detection with a pretrained network's layer as a further channel."""

from dataclasses import dataclass

from dsc.anomaly.channels import AnomalyChannel
from dsc.features.descriptors.pretrained import NetworkLayer
from dsc.features.networks.network import InputSize, Network
from dsc.features.networks.sources import MOBILENET
from dsc.methods.anomaly import AnomalyFeatures
from dsc.methods.features import LayerNumber, NetworkSource
from dsc.methods.method import Method


@dataclass(frozen=True)
class PretrainedAnomalyFeatures(AnomalyFeatures):
    """The channels of `AnomalyFeatures`, and one layer of a network, which runs no further."""

    model: NetworkSource = MOBILENET
    size: InputSize = 448
    layer: LayerNumber = 3

    def build_channels(self) -> tuple[AnomalyChannel, ...]:
        layer = NetworkLayer(Network.from_source(self.model, self.size), self.layer - 1, window=3)
        layer.check_together()
        channel = AnomalyChannel(layer, dimensions=96, atoms=self.atoms, smoothing=0.6)
        return *super().build_channels(), channel


ANOMALY_AND_PRETRAINED = Method(
    "anomaly, with a layer of a small pretrained network",
    PretrainedAnomalyFeatures(),  # type: ignore[arg-type]
    None,
)
