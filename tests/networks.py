"""Tiny pretrained networks with random weights. Equal weights are converted once per session."""

import pytest


def write_transformer(directory, seed=0):
    """Save a DINOv2 network of two blocks in transformers' format, and return it."""
    torch, transformers = _import_libraries("transformers")
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=518
    )
    network = transformers.Dinov2Model(config).eval()
    network.save_pretrained(directory)
    return network


def write_convolutional_network(directory):
    """Save a small EfficientNet in timm's format, and return it."""
    torch, timm = _import_libraries("timm")
    torch.manual_seed(0)
    network = timm.create_model("test_efficientnet")
    for _ in range(40):  # batch normalization needs statistics, or the activations vanish
        network(torch.randn(4, 3, 64, 64))
    timm.models._hub.save_for_hf(network.eval(), directory, safe_serialization=True)
    return network


def _import_libraries(name):
    # Not `importorskip("openvino")`: only dsc's import of it disables its telemetry.
    pytest.importorskip("dsc.features.networks.runtime")
    return pytest.importorskip("torch"), pytest.importorskip(name)
