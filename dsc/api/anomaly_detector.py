"""Anomaly detection as a scikit-learn estimator."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
lazy from pandas import DataFrame

from dsc.api.anomaly import train_detector
from dsc.api.options import DetectionOptions, RunOptions, TrainOptions
from dsc.api.predict import collect_table
from dsc.api.session import open_job
from dsc.datasets.sources import convert_to_sources, format_source_name, read_source
from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError, create_unknown_name_error
from dsc.methods.catalog import ANOMALY_METHODS
from dsc.model.anomaly import DEFAULT_FALSE_POSITIVE_RATE, AnomalyModel
from dsc.pipeline.anomaly.prediction import AnomalyPredictor
from dsc.pipeline.prediction import collect_results
from dsc.pipeline.stage import State
from dsc.runtime.threads import map_on_threads
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array
lazy from dsc.pipeline.planning import Plan


class AnomalyDetector(BaseEstimator):
    """A detector of images that differ, anywhere, from the normal images that it was trained on.

    Parameters
    ----------
    method : str, default "anomaly"
        An anomaly method of `dsc methods`.
    settings : dict, optional
        The method's settings.
    false_positive_rate : float, default 0.05
        The fraction of normal images that may be flagged. It can be changed after `fit`.
    normal_label : str, optional
        The normal class. By default the only class, or one with a name such as good.
    store, client, seed, progress : optional
        As for `ImageClassifier`.

    Attributes
    ----------
    classes_ : array of shape (2,)
        The normal class, and "anomaly".
    threshold_ : float
        The anomaly score above which an image is an anomaly.
    skipped_ : list of (path, reason)
    """

    def __init__(
        self,
        method: str = "anomaly",
        settings: Mapping[str, Any] | None = None,
        *,
        false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
        normal_label: str | None = None,
        store: str | os.PathLike[str] | None = None,
        client: Any = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        self.method, self.settings = method, settings
        self.false_positive_rate, self.normal_label = false_positive_rate, normal_label
        self.store, self.client, self.seed, self.progress = store, client, seed, progress

    def fit(self, X: Any, y: Any = None, groups: Any = None, **reading: Any) -> Self:
        """Train on n images.

        Parameters
        ----------
        X : sequence of n paths or arrays, or a directory, a .zip or a label table
        y : sequence of shape (n,), optional
            Labels. Images of other classes than the normal one are known anomalies.
        groups : sequence of shape (n,), optional
            A group, such as the images of one part, is held out whole.
        **reading
            How to read X, such as `pattern`: as for `dsc.evaluate`.
        """
        if self.method not in ANOMALY_METHODS:
            raise create_unknown_name_error("anomaly method", str(self.method), ANOMALY_METHODS)
        parameters = self.get_params(deep=False)
        options = TrainOptions(images=X, labels=y, groups=groups, **parameters, **reading)
        if not isinstance(state := train_detector(options), State):
            raise InputError("`fit` has no dry_run. Use `dsc train --dry-run`.")
        self._pattern = options.pattern if "{channel}" in (options.pattern or "") else None
        self.model_, self.skipped_ = state.detector.model, state.images.skipped
        return self

    @property
    def classes_(self) -> Array:
        return np.array(self.model_.classes)

    @property
    def threshold_(self) -> float:
        return self.get_model().threshold

    def predict(self, X: Any) -> Array:
        """Return the normal class or "anomaly" for each image in X, and "" if it is unreadable."""
        model = self.get_model()
        sources = convert_to_sources(X, InputOptions(pattern=getattr(self, "_pattern", None)))
        with open_job(RunOptions(**self._get_run_options())) as job:
            results = collect_results(job, AnomalyPredictor(model), sources)
        labels = np.full(len(sources), "", self.classes_.dtype)
        labels[results.image_indices] = np.where(
            results.scores > model.threshold, *model.classes[::-1]
        )
        return labels

    def predict_table(self, X: Any, **options: Any) -> DataFrame | Plan:
        """Return the table of `dsc predict`, with a row for each readable image.

        Parameters
        ----------
        X : sequence of paths or arrays, or a file, a directory or a table
        **options
            The command's options, such as `maps`, `report` and `false_positive_rate`.

        Returns
        -------
        DataFrame
            `path`, `label`, `anomaly_score`, `p_value`, and the strongest region in pixels as `x`,
            `y`, `width` and `height`. With `dry_run`, the plan instead.
        """
        if isinstance(X, str | os.PathLike) and getattr(self, "_pattern", None):
            options = {"pattern": self._pattern} | options
        return collect_table(self.get_model(), X, **self._get_run_options() | options)

    def predict_map(self, X: Any) -> Array:
        """Return the float32 (height, width) anomaly map of X, one path or array."""
        model, (source,) = self.get_model(), convert_to_sources([X])
        try:
            return model.detect_anomalies(read_source(source), map_on_threads).compute_map()
        except UnreadableFileError as error:
            raise InputError(f"Cannot use {format_source_name(source, 0)}: {error}.") from None

    def save(self, path: str | os.PathLike[str], force: bool = False) -> None:
        """Save the model to `path`. Other content than a model is replaced only with `force`."""
        self.get_model().save(path, force)

    @classmethod
    def from_model(cls, model: AnomalyModel, **parameters: Any) -> Self:
        """Return a fitted detector, as `dsc.load` does."""
        detector = cls(
            model.method,
            model.settings,
            false_positive_rate=model.false_positive_rate,
            normal_label=model.normal_label,
            seed=model.summary.get("seed", 0),
            **parameters,
        )
        detector.model_ = model
        return detector

    def get_model(self) -> AnomalyModel:
        """Return the model at the current `false_positive_rate`."""
        check_is_fitted(self)
        rate = DetectionOptions(false_positive_rate=self.false_positive_rate).false_positive_rate
        return replace(self.model_, false_positive_rate=rate or DEFAULT_FALSE_POSITIVE_RATE)

    def _get_run_options(self) -> dict[str, Any]:
        return {"store": self.store, "client": self.client, "progress": self.progress}

    def __sklearn_clone__(self) -> Self:
        """Return a clone that shares `client`, which cannot be copied."""
        return type(self)(**self.get_params())
