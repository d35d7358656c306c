"""The memory layouts of a network's feature maps."""

import math
from typing import Any

MAX_LAYER_COUNT = 4  # the layers of a network that serve as descriptors


def convert_to_patch_rows(feature_map: Any) -> Any:
    """Return a (patch, channel) view of one square image's feature map, in row-major order.

    `feature_map` is an array or a tensor of shape (1, channel, y, x), (1, y, x, channel) or
    (1, token, channel). Class and register tokens precede the patches, and are dropped.
    """
    values = feature_map[0]
    if values.ndim == 2:
        return values[-(math.isqrt(len(values)) ** 2) :]
    if values.shape[1] == values.shape[2]:
        return values.reshape(len(values), -1).T
    return values.reshape(-1, values.shape[2])
