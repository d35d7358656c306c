"""The training stages that store held-out scores in the model, and a threshold on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dsc.classifiers.quantification import Quantifier
from dsc.model.operating_point import find_normal_index, find_operating_point
from dsc.pipeline.stage import Stage, State
from dsc.runtime.job import Job


class FitQuantifier(Stage):
    """Add a sample of the cross-validated scores to the model."""

    def run(self, job: Job, state: State) -> None:
        dataset, validation, class_ids = state.images, state.validation, state.class_ids
        # Wrong labels would be mistaken for the classifier's confusions.
        labels = dataset.training_labels if state.repaired is None else state.repaired.labels
        indices = np.argsort(validation.rows)  # rows are in hash order, which is random
        indices = indices[np.isin(labels[validation.rows[indices]], class_ids)]
        rows = validation.rows[indices]
        quantifier = Quantifier.fit(
            validation.scores[np.ix_(indices, class_ids)],
            np.searchsorted(class_ids, labels[rows]),
            dataset.groups[rows] if dataset.has_declared_groups else None,
            np.bincount(state.problem.labels),
            state.model.inverse_temperature,
        )
        state.model = replace(state.model, quantifier=quantifier)


@dataclass(frozen=True)
class SetOperatingPoint(Stage):
    """Store the threshold of a two-class model, if `false_positive_rate` is given."""

    normal_label: str | None = None
    false_positive_rate: float | None = None

    def check_classes(self, classes: Sequence[str]) -> None:
        """Raise InputError if the options do not apply to `classes`."""
        find_normal_index(classes, self.normal_label, self.false_positive_rate)

    def run(self, job: Job, state: State) -> None:
        if point := find_operating_point(state.model, self.normal_label, self.false_positive_rate):
            job.show_info(point.format_description(state.model.classes))
            state.model = point.store_in(state.model)
