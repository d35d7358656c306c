"""Baseline methods, as scikit-learn classifiers of image paths. They need torch."""

import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch import nn
from torch.nn import functional

from dsc.features.descriptors.pretrained import NetworkEmbedding
from dsc.features.networks.network import Network
from dsc.imaging.decoding import decode_image

IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
    :, :, None, None
]
BATCH_SIZE = 32


def load_normalized_image(path, image_size):
    with Image.open(path) as image:
        square = image.convert("RGB").resize((image_size, image_size), Image.Resampling.BICUBIC)
    return (
        torch.from_numpy(np.array(square)).permute(2, 0, 1) / 255 - IMAGENET_MEAN
    ) / IMAGENET_STD


@cache
def _load_dinov2():
    return NetworkEmbedding(Network.from_source("facebook/dinov2-small"))


def dinov2(path):
    """Return the class token and the mean patch token, as in the paper's linear evaluation."""
    return _load_dinov2()(decode_image(Path(path).read_bytes(), 448))


@cache
def _load_resnet18_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


@torch.inference_mode()
def resnet18(path):
    """Return the mean of the last feature map. Implemented here to depend on torch only."""
    weights, batch = _load_resnet18_weights(), load_normalized_image(path, 224)[None]

    def apply_conv_norm(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = functional.max_pool2d(apply_conv_norm(batch, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        inner = apply_conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = apply_conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + apply_conv_norm(inner, f"{block}.conv2", f"{block}.bn2")).relu()
    return x.mean(dim=(2, 3))[0].numpy()


@cache
def _embed_image(network, path):
    return network(path)


def _embed_images(paths, network):
    return np.stack([_embed_image(network, path) for path in paths])


def build_linear_probe(network):
    """Build a logistic regression on `network`'s embeddings, with a cross-validated penalty."""
    return make_pipeline(
        FunctionTransformer(_embed_images, kw_args={"network": network}),
        StandardScaler(),
        GridSearchCV(LogisticRegression(max_iter=500), {"alpha": np.logspace(3, -2, 6)}, cv=3),
    )


class ScratchNetwork(ClassifierMixin, BaseEstimator):
    """A ResNet-9, trained with shifts and flips for `seconds`, on a one-cycle schedule."""

    def __init__(self, seconds=60.0):
        self.seconds = seconds

    def fit(self, paths, labels):
        start = time.process_time()
        torch.manual_seed(0)
        self.classes_, class_ids = np.unique(labels, return_inverse=True)
        with Image.open(paths[0]) as first_image:
            self.image_size_ = 32 if max(first_image.size) <= 32 else 64
        images, targets = self._load_images(paths), torch.from_numpy(class_ids)
        self.network_ = _build_resnet9(len(self.classes_)).to(memory_format=torch.channels_last)
        optimiser = torch.optim.SGD(
            self.network_.parameters(), 0.0, momentum=0.9, weight_decay=5e-3, nesterov=True
        )
        while (progress := (time.process_time() - start) / self.seconds) < 1:
            optimiser.param_groups[0]["lr"] = np.interp(progress, [0, 0.2, 1], [0.002, 0.05, 0])
            rows = torch.randperm(len(images))[:BATCH_SIZE]
            scores = self.network_(_augment_batch(images[rows]))
            optimiser.zero_grad()
            functional.cross_entropy(scores, targets[rows], label_smoothing=0.1).backward()
            optimiser.step()
        return self

    def predict(self, paths):
        self.network_.eval()
        with torch.inference_mode():
            batches = self._load_images(paths).split(256)
            scores = [self.network_(tensor) + self.network_(tensor.flip(3)) for tensor in batches]
        return self.classes_[torch.cat(scores).argmax(dim=1).numpy()]

    def _load_images(self, paths):
        return torch.stack([load_normalized_image(path, self.image_size_) for path in paths])


class _ResidualBlock(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def _build_resnet9(class_count, width=32):
    def build_conv_block(in_multiplier, out_multiplier):
        convolution = nn.Conv2d(
            in_multiplier * width or 3, out_multiplier * width, 3, padding=1, bias=False
        )
        return nn.Sequential(convolution, nn.BatchNorm2d(out_multiplier * width), nn.ReLU())

    return nn.Sequential(
        build_conv_block(0, 1),
        *(
            build_conv_block(1, 2),
            nn.MaxPool2d(2),
            _ResidualBlock(build_conv_block(2, 2), build_conv_block(2, 2)),
        ),
        *(build_conv_block(2, 4), nn.MaxPool2d(2)),
        *(
            build_conv_block(4, 8),
            nn.MaxPool2d(2),
            _ResidualBlock(build_conv_block(8, 8), build_conv_block(8, 8)),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, class_count)),
    )


def _augment_batch(images):
    image_size = images.shape[-1]
    padded = functional.pad(images, (image_size // 8,) * 4, mode="reflect")
    corners = torch.randint(image_size // 4 + 1, (len(images), 2)).tolist()
    crops = torch.stack(
        [
            tensor[:, y : y + image_size, x : x + image_size]
            for tensor, (y, x) in zip(padded, corners, strict=True)
        ]
    )
    crops[::2] = crops[::2].flip(3)
    return crops.contiguous(memory_format=torch.channels_last)
