"""The typed results of a model for a batch of images."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from dsc.types import Array
lazy from dsc.model.model import ModelOutput


@dataclass(frozen=True, eq=False)
class BatchResult:
    """The base of a model's result. Each field is a numeric array with a row per readable image."""

    image_indices: Array  # (image,): ascending indices into the input images

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches`, and sort the rows by image index."""
        batches = [batch for batch in batches if len(batch)]
        if not batches:
            return cls(*(np.empty(0, int) for _ in fields(cls)))
        order = np.argsort(np.concatenate([batch.image_indices for batch in batches]))
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*(np.concatenate(column)[order] for column in columns))

    def __len__(self) -> int:
        return len(self.image_indices)

    def shift_indices(self, offset: int) -> Self:
        """Return a copy with `offset` added to `image_indices`."""
        return replace(self, image_indices=self.image_indices + offset)


@dataclass(frozen=True, eq=False)
class Predictions(BatchResult):
    """A classifier's result. Classes are in order of decreasing probability."""

    class_indices: Array  # (image, rank): indices into `Model.classes`
    probabilities: Array  # (image, rank)
    is_unfamiliar: Array  # (image,): all False if the model has no out-of-distribution detector
    scores: Array  # (image, class): the scorer's, in class order; or (image, 0) if not needed
    shift_residuals: Array  # (image, statistic), or (image, 0) if the model has no shift test

    @classmethod
    def select_top(cls, image_indices: Sequence[int], batch: ModelOutput, top: int) -> Predictions:
        """Select each image's `top` most probable classes. The lower class index wins a tie."""
        probabilities, is_unfamiliar = batch.probabilities, batch.is_unfamiliar
        order = np.argsort(-probabilities, axis=1, kind="stable")[:, :top].astype(np.int32)
        no_columns = np.empty((len(order), 0), np.float32)
        return cls(
            np.array(image_indices, int),
            order,
            np.take_along_axis(probabilities, order, axis=1),
            np.zeros(len(order), bool) if is_unfamiliar is None else is_unfamiliar,
            no_columns if batch.scores is None else batch.scores.astype(np.float32),
            no_columns if batch.shift_residuals is None else batch.shift_residuals,
        )
