"""`dsc train --method anomaly`: from normal images to a detector with a calibrated threshold."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dsc.anomaly.fusion import POOLED_SIDE, calibrate_fusion
from dsc.errors import InputError
from dsc.imaging.normalization import IntensityNormalizer
from dsc.methods.anomaly import AnomalyConfig
from dsc.model.anomaly import AnomalyModel, AnomalySpec
from dsc.pipeline.anomaly import residuals
from dsc.pipeline.anomaly.prediction import estimate_image_cost
from dsc.pipeline.anomaly.residuals import CrossFitting
from dsc.pipeline.stage import CacheView, Stage, State
from dsc.pipeline.stages import normalization
from dsc.pipeline.stages.anomaly_results import ScoredImages, TrainedDetector
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.runtime.job import Job
from dsc.types import Array

MAX_HELD_OUT_IMAGES = 5_000  # normal ones, and as many anomalies
_MIN_HALVED_SIDE = 768  # pixels
_HALVING_COUNTS = {"full": 0, "half": 1, "quarter": 2}
# Exposure is normalized if the images' mean brightness has a larger deviation in the logarithm.
_MAX_EXPOSURE_SPREAD = 0.15
_LEARNING_SECONDS = 0.5  # for one channel of 1,024 atoms


@dataclass(frozen=True, eq=False)
class TrainDetector(Stage):
    """Learn the dictionaries, score held-out images, and calibrate the fusion and threshold.

    `pixel_count` is that of a typical image at full resolution, for the estimates.
    """

    config: AnomalyConfig
    normal_label: str
    false_positive_rate: float
    pixel_count: int

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        features, image_count = self.config.features, min(shape.train_count, MAX_HELD_OUT_IMAGES)
        channels = features.build_channels() + features.build_band_channels(shape.band_count + 3)
        worker_bytes, seconds = estimate_image_cost(channels, self.pixel_count, shape.band_count)
        sample_bytes = 512 * residuals.PATCHES_PER_ATOM * features.atoms  # for one channel
        dictionary_bytes = 128 * (residuals.FOLD_COUNT + 1) * features.atoms * len(channels)
        residual_bytes = 4 * POOLED_SIDE**2 * len(channels) * image_count
        sampling_seconds = seconds * min(image_count, residuals.MAX_DICTIONARY_IMAGES)
        learning_seconds = _LEARNING_SECONDS * len(channels) * (features.atoms / 1024) ** 2
        steps = [
            (
                residuals.SAMPLING_CAPTION,
                len(channels) * sample_bytes,
                worker_bytes,
                0,
                sampling_seconds,
            ),
            (
                residuals.LEARNING_CAPTION,
                len(channels) * sample_bytes,
                8 * sample_bytes,
                dictionary_bytes,
                learning_seconds,
            ),
            (
                residuals.SCORING_CAPTION,
                4 * residual_bytes,
                worker_bytes,
                residual_bytes,
                seconds * image_count,
            ),
        ]
        return [ResourceEstimate(*step) for step in steps]

    def find_cached(self, cache: CacheView) -> float:
        if not (dataset := cache.images):
            return 0.0
        normal_rows, anomalous_rows = self._split_rows(dataset, np.arange(len(dataset)))
        if (normalizer := normalization.load_cached_result(cache, dataset, normal_rows)) is None:
            return 0.0
        spec = self._build_spec(dataset, normal_rows, normalizer)
        fitting = CrossFitting.from_rows(dataset, normal_rows, cache.seed)
        keys = residuals.get_residual_keys(dataset, fitting, np.append(normal_rows, anomalous_rows))
        namespace = residuals.get_namespace(cache, "results", spec, dataset, fitting)
        return len(namespace.locate_keys(keys)) / len(keys)

    def run(self, job: Job, state: State) -> None:
        state.detector = self.fit_detector(job, state.images, np.arange(len(state.images)))

    def fit_detector(self, job: Job, dataset: Dataset, training_rows: Array) -> TrainedDetector:
        """Train on `training_rows` of `dataset`. Only the normal ones reach the dictionaries."""
        normal_rows, anomalous_rows = self._split_rows(dataset, training_rows)
        fitting = CrossFitting.from_rows(dataset, normal_rows, job.seed)
        normalizer = normalization.fit_or_load_normalizer(job, dataset, normal_rows)
        spec = self._build_spec(dataset, normal_rows, normalizer)
        dictionaries = residuals.learn_fold_dictionaries(job, spec, dataset, fitting)
        rows = np.append(normal_rows, anomalous_rows)
        pooled = residuals.compute_held_out_residuals(
            job, spec, dataset, fitting, dictionaries, rows
        )
        is_anomalous = np.arange(len(rows)) >= len(normal_rows)
        calibration = calibrate_fusion(
            pooled, is_anomalous, dataset.groups[rows], self.false_positive_rate
        )
        summary: dict[str, Any] = {
            "images": len(training_rows),
            "seed": job.seed,
            "normal_images": len(normal_rows),
            "normal_groups": len(np.unique(dataset.groups[normal_rows])),
            "known_anomalies": len(anomalous_rows),
            "cross_validated_recall": calibration.recall,
            "longest_sides": _get_side_range(dataset, normal_rows),
        }
        model = AnomalyModel(
            self.config.method,
            dict(self.config.settings),
            self.normal_label,
            spec,
            dictionaries[-1],
            calibration.fusion,
            np.sort(calibration.scores[~is_anomalous]),
            self.false_positive_rate,
            summary,
            np.unique(dataset.short_hashes[training_rows]),
        )
        if model.rate_warning:
            job.show_warning(model.rate_warning)
        return TrainedDetector(model, ScoredImages(rows, calibration.scores, is_anomalous))

    def _split_rows(self, dataset: Dataset, rows: Array) -> tuple[Array, Array]:
        """Return the distinct normal and anomalous rows. They are in the order of their hashes."""
        rows = rows[dataset.find_distinct_indices(rows)]
        is_anomalous = get_anomaly_mask(dataset, self.normal_label)[rows]
        if is_anomalous.all():
            raise InputError(f"No readable training image has the label {self.normal_label!r}.")
        return rows[~is_anomalous][:MAX_HELD_OUT_IMAGES], rows[is_anomalous][:MAX_HELD_OUT_IMAGES]

    def _build_spec(
        self, dataset: Dataset, normal_rows: Array, normalizer: IntensityNormalizer
    ) -> AnomalySpec:
        """Resolve the settings that are `auto`, from the scan of the normal images."""
        assert dataset.longest_sides is not None and dataset.image_statistics is not None
        features = self.config.features
        side = float(np.median(dataset.longest_sides[normal_rows]))
        halving_count = _HALVING_COUNTS.get(features.resolution, int(side >= _MIN_HALVED_SIDE))
        means = dataset.image_statistics[normal_rows, 0].astype(float)
        is_exposure_varied = np.log(means + 0.02).std() > _MAX_EXPOSURE_SPREAD
        return AnomalySpec(
            features.build_channels() + features.build_band_channels(len(normalizer.names)),
            normalizer,
            halving_count,
            bool(is_exposure_varied)
            if features.exposure == "auto"
            else features.exposure == "normalize",
        )


def get_anomaly_mask(dataset: Dataset, normal_label: str) -> Array:
    """Return the (row,) mask of the images whose class is not `normal_label`."""
    return np.array([name != normal_label for name in dataset.classes])[dataset.labels]


def _get_side_range(dataset: Dataset, rows: Array) -> dict[str, int]:
    assert dataset.longest_sides is not None
    return {
        "min": int(dataset.longest_sides[rows].min()),
        "max": int(dataset.longest_sides[rows].max()),
    }
