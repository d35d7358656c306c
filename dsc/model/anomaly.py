"""A trained anomaly detector: everything that prediction needs, independent of the cache."""

import os
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from dsc import __version__
from dsc.anomaly.channels import AnomalyChannel, MapFunction, compute_residual_maps, halve_image
from dsc.anomaly.dictionary import PatchDictionary
from dsc.anomaly.fusion import ScoreFusion, find_strongest_region, pool_maps
from dsc.anomaly.metrics import compute_threshold
from dsc.datasets.sources import ImageContent
from dsc.features.descriptors.bands import get_composite_image
from dsc.imaging.decoding import FULL_SIZE
from dsc.imaging.normalization import IntensityNormalizer
from dsc.model.file import write_model
from dsc.model.migrations import MODEL_FORMAT
from dsc.model.model import ANOMALY_KIND
from dsc.model.serialize import deserialize_value, serialize_value
from dsc.model.validate import sanitize_settings
from dsc.settings import validate_component
from dsc.thread_limits import limit_to_one_thread
from dsc.types import Array

ANOMALY_LABEL = "anomaly"
DEFAULT_FALSE_POSITIVE_RATE = 0.05
_NORMALIZED_MEAN = 100  # grey level


@dataclass(frozen=True)
class AnomalySpec:
    """How an image becomes the working image, and the channels that describe that."""

    version: ClassVar[int] = 1

    channels: tuple[AnomalyChannel, ...]
    normalizer: IntensityNormalizer
    halving_count: Annotated[int, Field(ge=0, le=4)]
    normalizes_exposure: bool

    def decode_image(self, content: ImageContent) -> tuple[Array, tuple[int, int]]:
        """Return the working image, and the original's width and height."""
        image = content.decode_pixels(FULL_SIZE, self.normalizer)
        size = image.shape[1], image.shape[0]
        for _ in range(self.halving_count):
            image = halve_image(image)
        if self.normalizes_exposure:
            gain = _NORMALIZED_MEAN / max(get_composite_image(image).mean(), 1)
            image = cv2.convertScaleAbs(image, alpha=gain)
        return image, size


class Detection(NamedTuple):
    """The result for one image."""

    score: float
    box: tuple[int, ...]  # the x, y, width and height of the strongest region, in pixels
    coarse_map: Array  # (row, column), covering the whole image
    size: tuple[int, int]  # the image's width and height

    def compute_map(self) -> Array:
        """Return the float32 map on the image's own pixel grid."""
        return cv2.resize(self.coarse_map, self.size)


@dataclass(frozen=True, eq=False)
class AnomalyModel:
    """A dictionary for each channel, the fusion of their residuals, and its calibration."""

    kind: ClassVar[str] = ANOMALY_KIND

    method: str
    settings: dict[str, Any]
    normal_label: str
    spec: AnomalySpec
    dictionaries: tuple[PatchDictionary, ...]
    fusion: ScoreFusion
    normal_scores: Array  # of held-out normal images, in ascending order
    false_positive_rate: Annotated[float, Field(gt=0, lt=1)]
    summary: dict[str, Any]  # training statistics
    training_hashes: Array  # as in `Model`

    @property
    def classes(self) -> list[str]:
        return [self.normal_label, ANOMALY_LABEL]

    @property
    def threshold(self) -> float:
        """The score above which an image is an anomaly."""
        return compute_threshold(self.normal_scores, self.false_positive_rate)

    @property
    def rate_warning(self) -> str | None:
        """A warning if the held-out normal images are too few for `false_positive_rate`."""
        image_count, rate = len(self.normal_scores), self.false_positive_rate
        if image_count >= (min_count := int(np.ceil(1 / rate - 1e-9)) - 1):
            return None
        return (
            f"A false-positive rate of {rate:g} needs {min_count:,} normal images, and there are "
            f"{image_count:,}. The threshold is their highest score, which up to "
            f"{1 / (image_count + 1):.1%} of new normal images are expected to exceed."
        )

    def describe(self) -> dict[str, Any]:
        """Return the threshold, and what training chose."""
        return {
            "false_positive_rate": self.false_positive_rate,
            "threshold": self.threshold,
            "reduction": 2**self.spec.halving_count,
            "normalizes_exposure": self.spec.normalizes_exposure,
            "channel_weights": self.fusion.weights.tolist(),
            "rotation_invariant": [each.pose_axis is not None for each in self.dictionaries],
        }

    def detect_anomalies(self, content: ImageContent, map_channels: MapFunction = map) -> Detection:
        """Score one image, running its channels with `map_channels`. Raises UnreadableFileError."""
        image, size = self.spec.decode_image(content)
        maps = compute_residual_maps(image, self.spec.channels, self.dictionaries, map_channels)
        score = self.fusion.compute_scores(pool_maps(maps)[None])[0]
        coarse_map, peak_map = self.fusion.fuse_maps(maps)
        return Detection(float(score), find_strongest_region(peak_map, size), coarse_map, size)

    def save(self, url: str | os.PathLike[str], force: bool = False) -> None:
        arrays: dict[str, Array] = {}
        record = {"format": MODEL_FORMAT, "version": __version__, "kind": self.kind}
        for field in fields(self):
            value = getattr(self, field.name)
            is_json = isinstance(value, dict)
            record[field.name] = value if is_json else serialize_value(value, field.name, arrays)
        write_model(os.fspath(url), arrays, record, force)

    @classmethod
    def from_record(cls, arrays: dict[str, Array], record: dict[str, Any]) -> AnomalyModel:
        """Deserialize and validate a saved model. An invalid one may raise any exception."""
        values: dict[str, Any] = {
            field.name: dict(record[field.name])
            if field.name in ("settings", "summary")
            else deserialize_value(record[field.name], arrays)
            for field in fields(cls)
        }
        model = cls(**values)
        validate_component(model)
        if model.normal_scores.ndim != 1 or not (np.diff(model.normal_scores) >= 0).all():
            raise ValueError("its held-out scores are not one ascending sequence")
        sides = model.summary["longest_sides"]
        if not 0 < sides["min"] <= sides["max"] < FULL_SIZE:
            raise ValueError(f"its longest_sides are {sides}, expected a range of pixel counts")
        model._check_trial_image()
        return replace(model, settings=sanitize_settings(model.method, model.settings, model.spec))

    def _check_trial_image(self) -> None:
        """Score a random image, leaving out networks: they are loaded only where needed."""
        plane_count = max(len(self.spec.normalizer.names), 3)
        image = np.random.default_rng(0).integers(256, size=(32, 32, plane_count), dtype=np.uint8)
        pairs = zip(self.spec.channels, self.dictionaries, strict=True)
        with limit_to_one_thread(), np.errstate(all="ignore"):
            maps = [
                np.ones((8, 8), np.float32)
                if getattr(channel.descriptor, "memory", 0)
                else channel.compute_map(image, dictionary, (8, 8))
                for channel, dictionary in pairs
            ]
            (score,) = self.fusion.compute_scores(pool_maps(np.stack(maps))[None])
        if not np.isfinite(score - self.threshold):
            raise ValueError(f"the score of a test image is {score}, expected a finite value")
