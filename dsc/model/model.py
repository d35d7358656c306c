"""A trained model: everything that prediction needs, independent of the cache."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dsc import __version__
from dsc.classifiers.calibration import compute_probabilities
from dsc.classifiers.quantification import MAX_QUANTIFIED_CLASSES, Quantifier
from dsc.duplicates.hashes import PerceptualHashIndex
from dsc.errors import InputError
from dsc.model.extractor import FeatureExtractor
from dsc.model.file import read_model, write_model
from dsc.model.migrations import MODEL_FORMAT, migrate_record
from dsc.model.pruning import PrunedExtractor, find_weighted_blocks
from dsc.model.scorers import EstimatorScorer, LinearScorer, Scorer
from dsc.model.serialize import MissingPluginError, deserialize_value, serialize_value
from dsc.model.validate import (
    check_model,
    check_ood_detector,
    check_scorer_round_trip,
    sanitize_settings,
)
from dsc.ood.detector import OodDetector
from dsc.ood.shift import ShiftTest
from dsc.storage.urls import redact_url
from dsc.types import Array

ANOMALY_KIND = "anomaly"  # the `kind` in the record of a saved anomaly detector
NO_OOD_DETECTOR_MESSAGE = (
    "This model cannot tell which images are unfamiliar: it is of format 1, or had too few "
    "training images to hold some out. Train it again, with more if need be."
)


class ModelOutput(NamedTuple):
    """The class probabilities and out-of-distribution (OOD) flags of a batch of images."""

    probabilities: Array  # (image, class)
    is_unfamiliar: Array | None  # (image,), or None if the model has no OOD detector
    scores: Array | None = None  # (image, class): the scorer's
    shift_residuals: Array | None = None  # (image, statistic), if the model has a shift test


@dataclass(frozen=True, eq=False)
class Model:
    """A feature extractor, a scorer and an optional out-of-distribution (OOD) detector."""

    method: str
    settings: dict[str, Any]
    classes: list[str]
    extractor: FeatureExtractor
    scorer: Scorer
    inverse_temperature: float  # of the softmax that turns scores into probabilities
    summary: dict[str, Any]  # training statistics
    # A prefix of each training image's hash, to detect leakage into a test set.
    training_hashes: Array | None = None
    ood_detector: OodDetector | None = None
    near_duplicate_index: PerceptualHashIndex | None = None  # of the training images
    quantifier: Quantifier | None = None  # held-out scores, for counts, priors and thresholds

    @property
    def shift_test(self) -> ShiftTest | None:
        return self.ood_detector.shift_test if self.ood_detector else None

    def get_quantifier(self, option: str) -> Quantifier:
        """Return the quantifier, or raise InputError that names the `option` that needs it."""
        if self.quantifier:
            return self.quantifier
        if (class_count := len(self.classes)) > MAX_QUANTIFIED_CLASSES:
            raise InputError(
                f"{option} supports {MAX_QUANTIFIED_CLASSES:,} classes, not {class_count:,}."
            )
        raise InputError(
            f"{option} needs held-out scores, which this model lacks: it is of format 1 or 2, or "
            "had too few training images to hold some out. Train it again, with more if need be."
        )

    def extract_features(self, images: Sequence[Array]) -> Array:
        """Return the (image, feature) float32 for `predict_batch`. Unused blocks are zero."""
        return self._pruned_extractor.extract_batch(images)

    @cached_property
    def _pruned_extractor(self) -> PrunedExtractor:
        """The extractor without the blocks that neither the scorer nor the OOD detector weights."""
        spec = self.extractor.spec
        is_used = np.ones(len(spec.parts), bool)
        if isinstance(self.scorer, LinearScorer):
            is_used = find_weighted_blocks(spec, self.scorer.weights)
        if self.ood_detector:
            is_used |= np.not_equal(self.ood_detector.sketcher.weights, 0)
        return PrunedExtractor(self.extractor, is_used)

    def predict_batch(self, features: Array, image_statistics: Sequence[Array]) -> ModelOutput:
        """Return calibrated probabilities and OOD flags for (image, feature) float32.

        `image_statistics` has one vector per image, computed at the resolution of the scan.
        """
        scores = self.scorer.compute_scores(features)
        class_probabilities = self.compute_probabilities(scores)
        if self.ood_detector is None:
            return ModelOutput(class_probabilities, None, scores)
        return ModelOutput(
            *self.ood_detector.detect_and_calibrate(
                features, np.asarray(image_statistics), class_probabilities
            ),
            scores,
            self.ood_detector.compute_shift_residuals(features, class_probabilities),
        )

    def compute_probabilities(self, scores: Array) -> Array:
        return compute_probabilities(scores, self.inverse_temperature)

    def save(self, url: str | os.PathLike[str], force: bool = False) -> None:
        arrays: dict[str, Array] = {}
        record = {field.name: getattr(self, field.name) for field in fields(self)} | {
            "format": MODEL_FORMAT,
            "version": __version__,
            "extractor": serialize_value(self.extractor, "extractor", arrays, self.method),
            "scorer": serialize_value(self.scorer, "head", arrays, self.method),
            "training_hashes": serialize_value(
                self.training_hashes, "trained_on", arrays, self.method
            ),
            "ood_detector": serialize_value(self.ood_detector, "familiarity", arrays),
            "near_duplicate_index": serialize_value(self.near_duplicate_index, "pictures", arrays),
            "quantifier": serialize_value(self.quantifier, "quantifier", arrays),
        }
        if isinstance(self.scorer, EstimatorScorer):
            check_scorer_round_trip(
                self.scorer, deserialize_value(record["scorer"], arrays), self.extractor.spec.length
            )
        write_model(os.fspath(url), arrays, record, force)

    @classmethod
    def load(cls, url: str | os.PathLike[str]) -> Model:
        return cls.from_contents(url, *read_model(os.fspath(url)))

    @classmethod
    def from_contents(
        cls, url: str | os.PathLike[str], arrays: dict[str, Array], record: dict[str, Any]
    ) -> Model:
        """Migrate, deserialize and validate a saved model. `url` is used in error messages."""
        if record.get("kind") == ANOMALY_KIND:
            raise InputError(f"{redact_url(url)} is an anomaly detector; this needs a classifier.")
        with reject_invalid_model(url, arrays):
            record = migrate_record(record)
            method, extractor = (
                str(record["method"]),
                deserialize_value(record["extractor"], arrays),
            )
            model = cls(
                method,
                sanitize_settings(method, dict(record["settings"]), extractor),
                [str(name) for name in record["classes"]],
                extractor,
                deserialize_value(record["scorer"], arrays),
                float(record["inverse_temperature"]),
                dict(record["summary"]),
                deserialize_value(record["training_hashes"], arrays),
                deserialize_value(record["ood_detector"], arrays),
                deserialize_value(record["near_duplicate_index"], arrays),
                deserialize_value(record.get("quantifier"), arrays),
            )
            check_model(model.extractor, model.scorer, len(model.classes))
            if model.quantifier and len(model.quantifier.class_sizes) != len(model.classes):
                raise ValueError(f"its held-out scores are not of {len(model.classes)} classes")
            if model.ood_detector is not None:
                check_ood_detector(model.ood_detector, model.extractor, len(model.classes))
        return model


@contextmanager
def reject_invalid_model(url: str | os.PathLike[str], arrays: dict[str, Array]) -> Iterator[None]:
    """Raise InputError if `arrays` are not finite, or if building the model from them fails."""
    try:
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("it holds NaN or infinity")
        yield
    except ImportError, OSError, MissingPluginError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{redact_url(url)} is not a model that dsc wrote: {cause}.") from error
