"""The end-to-end pipeline as one scikit-learn estimator."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
lazy from pandas import DataFrame
lazy from sklearn.metrics import accuracy_score

from dsc.api.deferred_base import DeferredClassifier, check_is_fitted
from dsc.api.options import PredictOptions, RunOptions, TrainOptions
from dsc.api.predict import collect_counts, collect_table
from dsc.api.session import open_job
from dsc.datasets.sources import Source, convert_to_sources
from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError
from dsc.model.loading import load_model
from dsc.model.model import NO_OOD_DETECTOR_MESSAGE, Model
from dsc.model.predictions import Predictions
from dsc.pipeline.prediction import predict
from dsc.types import Array
lazy from dsc.api.anomaly_detector import AnomalyDetector
lazy from dsc.api.inputs import parse_labels
lazy from dsc.api.maps import ClassMap, compute_class_map
lazy from dsc.api.train import train_model
lazy from dsc.pipeline.planning import Plan

_SETTING_PREFIX = "settings__"


class ImageClassifier(DeferredClassifier):
    """An end-to-end classifier of images given as paths, URLs or arrays.

    An unreadable image is skipped with a warning: `fit` lists it in `skipped_`, and `predict`
    gives it the label "" (and `predict_proba` a row of NaN), so that no row shifts. If all
    the images are unreadable, or over 20% and more than two, InputError is raised.

    Parameters
    ----------
    method : str, default "residual"
        See `dsc methods`.
    settings : dict, optional
        The method's settings. `set_params` and `GridSearchCV` address one as `settings__atoms`.
    repair : {"trust", "sipb", "rgc"}, optional
        Repair the labels first.
    dictionary : path, optional
        A saved model whose dictionaries are reused, so that only new images are encoded.
    store : path or URL, optional
        The cache of intermediate results. The default is in the user's cache directory.
    client : distributed.Client, optional
        The Dask client that runs the tasks. Without one they run on threads.
    seed : int, default 0
        The random seed.
    progress : bool, optional
        Whether to show progress. The default shows it in a terminal or a notebook.

    Attributes
    ----------
    classes_ : array of shape (classes,)
    cross_validation_ : dict or None
        `accuracy` and `balanced_accuracy`, each with its 95% interval, and `how` (the protocol).
    skipped_ : list of (path, reason)
    """

    def __init__(
        self,
        method: str | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        repair: str | None = None,
        dictionary: str | os.PathLike[str] | None = None,
        store: str | os.PathLike[str] | None = None,
        client: Any = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        self.method, self.settings, self.repair = method, settings, repair
        self.dictionary, self.store, self.client = dictionary, store, client
        self.seed, self.progress = seed, progress

    def fit(
        self, X: Any, y: Any = None, groups: Any = None, unlabelled: Any = None, **reading: Any
    ) -> Self:
        """Train on n images.

        Parameters
        ----------
        X : sequence of n paths or arrays, or a directory, a .zip or a label table
        y : sequence of shape (n,), optional
            Names or numbers. Not needed for a directory or a table.
        groups : sequence of shape (n,), optional
            A group is never divided between the training and test sets of a fold.
        unlabelled : sequence of paths or arrays, or a directory or a CSV, optional
            Unlabelled images for semi-supervised training.
        **reading
            How to read X, such as `label_column` or `image_folder`: as for `dsc.evaluate`.
            For two classes, also `false_positive_rate` and `normal_label`.
        """
        options = TrainOptions(
            images=X,
            labels=y,
            groups=groups,
            unlabelled=unlabelled,
            **self.get_params(deep=False),
            **reading,
        )
        if options.dry_run:
            raise InputError("`fit` has no dry_run. Use `dsc train --dry-run`.")
        training = train_model(options)
        # The channels of a new image are assembled from files as those of a training image were.
        self._pattern = options.pattern if "{channel}" in (options.pattern or "") else None
        model, self.skipped_ = training.model, training.images.skipped
        labels = [] if y is None else parse_labels(y)
        if not all(isinstance(label, str) for label in labels):
            label_by_name = {str(label): label for label in labels}
            summary = model.summary | {
                "label_values": [label_by_name[name] for name in model.classes]
            }
            model = replace(model, summary=summary)
        return self._set_model(model)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. `settings__NAME` changes only that setting."""
        super().set_params(**{k: v for k, v in params.items() if not k.startswith(_SETTING_PREFIX)})
        if setting_overrides := {
            k.removeprefix(_SETTING_PREFIX): v
            for k, v in params.items()
            if k.startswith(_SETTING_PREFIX)
        }:
            self.settings = {**(self.settings or {}), **setting_overrides}
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return calibrated probabilities of shape (images, classes), in the order of `classes_`.

        X is a sequence of paths or arrays, or one file, directory or CSV. Each row of a CSV gives
        one row, even if its path is repeated.
        """
        check_is_fitted(self)
        sources, class_count = self._list_sources(X), len(self.classes_)
        predictions = self._predict_top(sources, class_count)
        probabilities = np.full((len(sources), class_count), np.nan)
        rows = predictions.image_indices[:, None]
        probabilities[rows, predictions.class_indices] = predictions.probabilities
        return probabilities[:, self._columns]

    def unfamiliar(self, X: Any) -> Array:
        """Return whether each image in X is out of distribution, as booleans of shape (images,).

        Such an image's probabilities are all under 0.6. An unreadable image counts as unfamiliar.
        Raises InputError for a model without an out-of-distribution detector, as in format 1.
        """
        check_is_fitted(self)
        if self.model_.ood_detector is None:
            raise InputError(NO_OOD_DETECTOR_MESSAGE)
        sources = self._list_sources(X)
        predictions = self._predict_top(sources, 1)
        is_unfamiliar = np.ones(len(sources), bool)
        is_unfamiliar[predictions.image_indices] = predictions.is_unfamiliar
        return is_unfamiliar

    def _list_sources(self, X: Any) -> list[Source]:
        return convert_to_sources(X, InputOptions(pattern=getattr(self, "_pattern", None)))

    def _predict_top(self, sources: list[Source], top: int) -> Predictions:
        store = None if self.store is None else os.fspath(self.store)
        with open_job(RunOptions(store=store, client=self.client, progress=self.progress)) as job:
            return job.run_with_retries(lambda: predict(job, self.model_, sources, top))

    def predict(self, X: Any) -> Array:
        """Return the class of each image in X, of shape (images,).

        It is the most probable one, unless `fit` was given a `false_positive_rate`.
        """
        labels, is_readable = self._predict_labels(X)
        if not is_readable.all():
            labels = labels.astype(object)
            labels[~is_readable] = ""
        return labels

    def _predict_labels(self, X: Any) -> tuple[Array, Array]:
        """Return the labels, which are arbitrary for unreadable images, and the readable mask."""
        check_is_fitted(self)
        sources = self._list_sources(X)
        predictions = self._predict_top(sources, 1)
        class_indices = np.full(len(sources), -1)
        class_indices[predictions.image_indices] = predictions.class_indices[:, 0]
        return self.classes_[np.argsort(self._columns)][class_indices], class_indices >= 0

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on X with labels y. An unreadable image counts as an error."""
        predicted, is_readable = self._predict_labels(X)
        weights = np.ones(len(predicted)) if sample_weight is None else np.asarray(sample_weight)
        correct_weight = accuracy_score(
            parse_labels(y, self.classes_),
            predicted,
            normalize=False,
            sample_weight=weights * is_readable,
        )
        return float(correct_weight / weights.sum())

    def predict_map(
        self, X: Any, *, stride: int | None = None, tile: int | None = None
    ) -> ClassMap:
        """Classify every pixel of one image, as `dsc predict --maps` does, but in memory.

        Parameters
        ----------
        X : path, or array of shape (height, width) or (height, width, band)
        stride : int, optional
            The distance between windows in pixels.
        tile : int, optional
            The window of a model that was trained on whole images. The default is their size.

        Returns
        -------
        indices, scores : arrays of shape (height, width)
            The index in `classes_`, from 1, with 0 for no data; and its probability in percent.
        """
        check_is_fitted(self)
        sources = self._list_sources(X if isinstance(X, str | os.PathLike) else [X])
        run_options = self._add_run_options({"stride": stride, "tile": tile})
        options = PredictOptions(model=self.model_, sources=[], **run_options)
        return compute_class_map(options, sources, self._columns)

    def predict_tiles(self, X: Any, tile: int, *, top: int = 1, **options: Any) -> DataFrame | Plan:
        """Label large images tile by tile, at full resolution, as `dsc predict --tile` does.

        Parameters
        ----------
        X : path or sequence of paths
            Image files, directories or tables.
        tile : int
            The tile size in pixels: about that of the training images.
        top : int, default=1
            The number of most probable classes to return.
        **options
            The command's options, such as `out` and `report`.

        Returns
        -------
        DataFrame
            A row for each tile, with `path`, `label`, `score` and `unfamiliar`, and its bounds in
            pixels as `x`, `y`, `width` and `height`. With `dry_run`, the plan instead.
        """
        return self.predict_table(X, tile=tile, top=top, **options)

    def predict_table(self, X: Any, **options: Any) -> DataFrame | Plan:
        """Return the columns of `dsc predict`, from one pass over the images.

        Parameters
        ----------
        X : sequence of paths or arrays, or one file, directory or table
        **options
            The command's options, such as `top`, `priors`, `false_positive_rate` and `report`.

        Returns
        -------
        DataFrame
            A row for each readable image, with `path`, `label`, `score` and `unfamiliar`. A
            repeated path has one row. With `dry_run`, the plan instead.
        """
        check_is_fitted(self)
        return self._convert_labels(collect_table(self.model_, X, **self._add_run_options(options)))

    def estimate_counts(self, X: Any, groups: Any = None, **options: Any) -> DataFrame | Plan:
        """Estimate how many images of each class there are, as `dsc predict --counts` does.

        Parameters
        ----------
        X : sequence of n paths or arrays, or one file, directory or table
        groups : sequence of shape (n,), optional
            Each group is counted separately. The option `group` finds them in the paths instead.
        **options
            The command's options.

        Returns
        -------
        DataFrame
            A row for each `group` and `label`: the group's `image_count`, the `predicted_count`,
            the `estimated_count` with its 95% interval from `count_low` to `count_high`, and
            whether the group is `shifted`, which makes them unreliable. With `dry_run`, the plan.
        """
        check_is_fitted(self)
        options = self._add_run_options(options)
        return self._convert_labels(collect_counts(self.model_, X, groups, **options))

    def _add_run_options(self, options: dict[str, Any]) -> dict[str, Any]:
        defaults = {"store": self.store, "client": self.client, "progress": self.progress}
        return defaults | {"pattern": getattr(self, "_pattern", None)} | options

    def _convert_labels(self, table: DataFrame | Plan) -> DataFrame | Plan:
        """Replace the class names in the label columns with the values of `classes_`."""
        if isinstance(table, DataFrame):
            labels = self.classes_[np.argsort(self._columns)]
            label_by_name = dict(zip(self.model_.classes, labels, strict=True))
            for column in table.filter(like="label"):
                table[column] = table[column].map(label_by_name)
        return table

    def save(self, path: str | os.PathLike[str], force: bool = False) -> None:
        """Save the model to `path`, replacing an existing model only once the new one is complete.

        Other content is overwritten only with `force`.
        """
        check_is_fitted(self)
        self.model_.save(path, force)

    def _set_model(self, model: Model) -> Self:
        labels = np.array(model.summary.get("label_values", model.classes))
        self._columns = np.argsort(labels, kind="stable")
        self.model_, self.classes_ = model, labels[self._columns]
        self.cross_validation_ = model.summary.get("cross_validation")
        return self

    def __sklearn_clone__(self) -> Self:
        """Return a clone that shares `client`, which cannot be copied."""
        parameters = self.get_params()
        parameters["settings"] = self.settings and dict(self.settings)
        return type(self)(**parameters)


def load(
    path: str | os.PathLike[str], *, store: str | os.PathLike[str] | None = None, client: Any = None
) -> ImageClassifier | AnomalyDetector:
    """Read a saved model as a fitted estimator. None of its content is run as code.

    Parameters
    ----------
    path : path or URL
        What `dsc train --out` or `ImageClassifier.save` wrote.
    store, client : optional
        As for `ImageClassifier`.
    """
    model = load_model(path)
    if not isinstance(model, Model):
        return AnomalyDetector.from_model(model, store=store, client=client)
    repair, seed = model.summary.get("repair"), model.summary.get("seed", 0)
    classifier = ImageClassifier(
        model.method, model.settings, repair=repair, store=store, client=client, seed=seed
    )
    return classifier._set_model(model)
