"""Export of a timm or transformers vision model as a graph. Only this module needs PyTorch."""

import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
lazy import timm
lazy import transformers

from dsc.features.networks.layouts import MAX_LAYER_COUNT, convert_to_patch_rows

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class _Backbone(NamedTuple):
    """A loaded model, with the normalization that it expects."""

    module: torch.nn.Module
    # From normalized pixels to each stage's output, the final feature map, and the pooled output.
    compute_outputs: Callable[[Any], tuple[Sequence[Any], Any, Any]]
    mean: Sequence[float]
    std: Sequence[float]


class _FeatureModule(torch.nn.Module):
    """A map from (1, size, size, 3) uint8 to the selected layers and two embeddings."""

    def __init__(self, backbone: _Backbone) -> None:
        super().__init__()
        self.module, self.compute_outputs = backbone.module, backbone.compute_outputs
        self.register_buffer("mean", 255 * torch.tensor(backbone.mean).reshape(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(backbone.std).reshape(-1, 1, 1))

    def forward(self, image: Any) -> tuple[Any, ...]:
        pixels = (image.float().permute(0, 3, 1, 2) - self.mean) / self.std
        layers, feature_map, pooled = self.compute_outputs(pixels)
        mean_patch = convert_to_patch_rows(feature_map).mean(0, keepdim=True)
        return *_select_layers(layers), mean_patch if pooled is None else pooled, mean_patch


def export_network(directory: Path, input_size: int) -> Any:
    """Return the exported program of the checkpoint in `directory`, loading no code from it."""
    config = json.loads((directory / "config.json").read_bytes())
    if "architecture" in config:
        backbone = _load_timm_model(directory, config.get("pretrained_cfg", config), input_size)
    else:
        backbone = _load_transformers_model(directory)
    example = torch.zeros((1, input_size, input_size, 3), dtype=torch.uint8)
    with torch.no_grad():
        return torch.export.export(_FeatureModule(backbone).eval(), (example,))


def _select_layers(layers: Sequence[Any]) -> Sequence[Any]:
    """Select the last stages of a convolutional network, or evenly spaced transformer blocks."""
    step = max(len(layers) // MAX_LAYER_COUNT, 1)
    return layers[::-step][:MAX_LAYER_COUNT][::-1]


def _load_timm_model(directory: Path, settings: dict[str, Any], input_size: int) -> _Backbone:
    module = timm.create_model(
        f"local-dir:{directory}",
        pretrained=True,
        img_size=input_size if settings.get("fixed_input_size") else None,
    )

    def compute_outputs(pixels: Any) -> tuple[Sequence[Any], Any, Any]:
        # Hooks give the tensors that later layers read, so that the graph can be split at them.
        layers: list[Any] = []
        hooks = [
            module.get_submodule(stage["module"]).register_forward_hook(
                lambda _module, _inputs, output: layers.append(output)
            )
            for stage in module.feature_info
        ]
        feature_map = module.forward_features(pixels)
        for hook in hooks:
            hook.remove()
        return layers, feature_map, module.forward_head(feature_map, pre_logits=True)

    return _Backbone(module, compute_outputs, settings["mean"], settings["std"])


def _load_transformers_model(directory: Path) -> _Backbone:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # an unused classification head is expected
    module, loading_info = transformers.AutoModel.from_pretrained(
        directory,
        trust_remote_code=False,
        use_safetensors=True,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing_keys := [key for key in loading_info["missing_keys"] if "pooler" not in key]:
        raise ValueError(f"it lacks {len(missing_keys)} weights, such as {min(missing_keys)}")
    module = getattr(module, "vision_model", module)  # of an image-text model such as CLIP
    parameters = inspect.signature(module.forward).parameters
    if "pixel_values" not in parameters:
        raise ValueError(f"it is a {module.config.model_type} model, which takes no images")
    options = {name: True for name in ["interpolate_pos_encoding"] if name in parameters}

    def compute_outputs(pixels: Any) -> tuple[Sequence[Any], Any, Any]:
        output = module(pixel_values=pixels, output_hidden_states=True, **options)
        feature_map = output.last_hidden_state
        # `pooler_output` has random weights if the checkpoint is a classifier's.
        has_class_token = len(convert_to_patch_rows(feature_map)) < feature_map.shape[1]
        has_class_token &= feature_map.ndim == 3
        return output.hidden_states[1:], feature_map, feature_map[:, 0] if has_class_token else None

    path = directory / "preprocessor_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    mean, std = settings.get("image_mean", _IMAGENET_MEAN), settings.get("image_std", _IMAGENET_STD)
    return _Backbone(module, compute_outputs, mean, std)
