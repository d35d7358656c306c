"""The metrics of an evaluation on two classes: AUROC, and the recall at a false positive rate."""

import numpy as np

from dsc.anomaly.metrics import compute_auroc, compute_threshold
from dsc.model.operating_point import find_normal_index
from dsc.pipeline.evaluation.metrics import MeanStd
from dsc.pipeline.evaluation.results import Evaluation
from dsc.types import Array


def add_two_class_scores(
    evaluation: Evaluation, normal_label: str | None, false_positive_rate: float | None
) -> None:
    """Add `auroc`, and `recall_at_rate` if a rate is given, to the results' scores.

    Both describe the ROC curve of each split's test images. A split that tests one class has
    neither, nor has a model that gives no confidence.
    """
    normal_index = find_normal_index(evaluation.classes, normal_label, false_positive_rate) or 0
    if len(evaluation.classes) != 2:
        return
    for result in (result for result in evaluation.results if result.confidence):
        values_by_name: dict[str, list[float]] = {}
        for split, predicted, confidence, split_scores in zip(
            result.splits.splits,
            result.predicted,
            result.confidence,
            result.split_scores,
            strict=True,
        ):
            if not confidence.any():
                continue
            probabilities = np.where(predicted == normal_index, 1 - confidence, confidence)
            is_positive = evaluation.images.labels[split.test] != normal_index
            scores = _compute_scores(probabilities, is_positive, false_positive_rate)
            split_scores.update(scores)
            for name, value in scores.items():
                values_by_name.setdefault(name, []).append(value)
        for name, values in values_by_name.items():
            result.scores[name] = MeanStd.from_values(values)


def _compute_scores(
    probabilities: Array, is_positive: Array, false_positive_rate: float | None
) -> dict[str, float]:
    if (auroc := compute_auroc(probabilities, is_positive)) is None:
        return {}
    if false_positive_rate is None:
        return {"auroc": auroc}
    threshold = compute_threshold(np.sort(probabilities[~is_positive]), false_positive_rate)
    recall = float(np.mean(probabilities[is_positive] > threshold))
    return {"auroc": auroc, "recall_at_rate": recall}
