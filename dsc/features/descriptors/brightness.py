"""A grey-level histogram, which complements gradient descriptors."""

from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np

from dsc.features.descriptors.global_descriptors import ImageDescriptor
from dsc.features.descriptors.patches import convert_to_grey
from dsc.types import Array

_BIN_COUNT = 16
_BIN_SPACING = 255 / (_BIN_COUNT - 1)
_BIN_WEIGHTS = np.exp(-0.5 * (np.arange(256) / _BIN_SPACING - np.arange(_BIN_COUNT)[:, None]) ** 2)


@dataclass(frozen=True)
class BrightnessHistogram(ImageDescriptor):
    """The square root of an L1-normalized grey-level histogram with Gaussian soft bins."""

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("cv2",)

    @property
    def length(self) -> int:
        return _BIN_COUNT

    @property
    def parts(self) -> tuple[tuple[str, int], ...]:
        return (("brightness", _BIN_COUNT),)

    def __call__(self, image: Array) -> Array:
        level_counts = cv2.calcHist([convert_to_grey(image)], [0], None, [256], [0, 256])
        counts = _BIN_WEIGHTS @ level_counts.ravel()
        return np.sqrt(counts / counts.sum()).astype(np.float32)
