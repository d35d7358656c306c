"""Fit and score classifiers on splits, for both evaluation and cross-validation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsc.anomaly.metrics import compute_auroc
from dsc.classifiers.dual import LEAVE_ONE_OUT
from dsc.classifiers.groups import count_groups_per_class
from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.evaluation.intervals import compute_accuracy_interval
from dsc.pipeline.evaluation.metrics import compute_balanced_weights
from dsc.pipeline.evaluation.splits import (
    DEFAULT_FOLD_COUNT,
    Split,
    describe_validation_folds,
    make_validation_folds,
)
from dsc.pipeline.stages.classifier import FitResult, SplitScores, TrainingProblem, score_problems
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.gram import Grams
from dsc.pipeline.stages.repair import repair_labels
from dsc.runtime.job import Job
from dsc.storage.urls import format_truncated_list
from dsc.types import Array
lazy from dsc.label_noise.repairs import Repairer


@dataclass(frozen=True)
class ValidationResult:
    """Held-out scores of training images, each from a classifier that was not trained on it."""

    dataset: Dataset
    rows: Array
    scores: Array  # (row, class)
    scheme: str  # the cross-validation scheme, such as "5 folds"
    repaired: bool  # whether each fold's training labels were repaired

    @property
    def true_labels(self) -> Array:
        return self.dataset.labels[self.rows]

    def compute_summary(self, group_option: str = "") -> dict[str, Any]:
        """Return the accuracy and balanced accuracy, each with its 95% confidence interval.

        `group_option` names the source of the data set's groups, if it has any.
        """
        is_correct, groups = (
            self.scores.argmax(axis=1) == self.true_labels,
            self.dataset.groups[self.rows],
        )
        summary = {"how": self.scheme, "repaired": self.repaired, "images": len(is_correct)}
        summary["grouped_by"] = group_option if self.dataset.has_declared_groups else None
        summary["untested_classes"] = self.dataset.find_absent_classes(self.rows)
        for name, weights in (
            ("accuracy", np.full(len(is_correct), 1 / len(is_correct))),
            ("balanced_accuracy", compute_balanced_weights(self.true_labels)),
        ):
            held_out_fraction = float(
                weights @ (1 / np.bincount(self.dataset.labels)[self.true_labels])
            )
            held_out_fraction = (
                held_out_fraction
                if self.scheme == LEAVE_ONE_OUT
                else max(held_out_fraction, 1 / DEFAULT_FOLD_COUNT)
            )
            mean, *interval = compute_accuracy_interval(
                is_correct, weights, groups, held_out_fraction
            )
            summary |= {name: round(mean, 12), f"{name}_interval": interval}
        if self.scores.shape[1] == 2:
            summary["auroc"] = compute_auroc(np.diff(self.scores)[:, 0], self.true_labels == 1)
        return summary


def cross_validate_classifier(
    job: Job,
    grams: Grams,
    config: PipelineConfig,
    dataset: Dataset,
    problem: TrainingProblem,
    fitted: FitResult,
) -> ValidationResult:
    """Return the held-out scores of `fitted` if they are free of leakage, else run k-fold."""
    group_counts = count_groups_per_class(dataset.labels, dataset.groups)
    if untestable_classes := [
        dataset.classes[class_id] for class_id in np.flatnonzero(group_counts == 1)
    ]:
        job.show_warning(
            "The accuracy excludes classes that cannot be cross-validated, with only one group "
            f"or one image: {format_truncated_list(untestable_classes, 10)}."
        )
    if not config.repair and np.any(dataset.training_labels != dataset.labels):
        # The suggestions were computed from every fold's labels, so each fold repairs its own.
        config = replace(config, repair=PipelineConfig.from_settings(repair="trust").repair)
    # The classifier holds near-duplicates out together, except in self-training. Its scores on
    # held-out groups are optimistic, since it was tuned on them and they may be few.
    needs_folds = dataset.has_groups or (dataset.has_near_duplicates and len(problem.unlabelled))
    if fitted.held_out is not None and not config.repair and not needs_folds:
        return ValidationResult(dataset, *fitted.held_out, repaired=False)
    folds, class_count = make_validation_folds(dataset, job.seed), len(dataset.classes)
    labels = [dataset.labels[fold.train] for fold in folds]
    if config.repair:
        labels = repair_splits(job, grams, config.repair, dataset, folds, labels)
    trials = run_trials(job, grams, config, dataset, folds, labels)
    rows = np.concatenate([np.empty(0, int), *(fold.test for fold in folds)])
    scores = np.concatenate([np.empty((0, class_count)), *(trial.scores for trial in trials)])
    scheme = describe_validation_folds(folds)
    return ValidationResult(dataset, rows, scores, scheme, bool(config.repair))


def run_trials(
    job: Job,
    grams: Grams,
    config: PipelineConfig,
    dataset: Dataset,
    splits: list[Split],
    labels: list[Array],
) -> list[SplitScores]:
    """Fit and score each split. `labels` holds its training labels; no other labels are read.

    The scores have shape (test row, class), and are -inf for a class absent from training.
    """
    problems, problem_class_ids = [], []
    for split_index, ((train, test), given_labels) in enumerate(zip(splits, labels, strict=True)):
        problem, class_ids = make_problem(
            dataset, train, given_labels, test, job.seed + split_index
        )
        problems.append(problem)
        problem_class_ids.append(class_ids)
    # A problem with one class needs no classifier: that class is always predicted.
    multiclass_problems = [
        p for p, class_ids in zip(problems, problem_class_ids, strict=True) if len(class_ids) > 1
    ]
    solutions = iter(
        score_problems(job, config.classifier, grams, multiclass_problems)
        if multiclass_problems
        else []
    )
    trials = []
    for problem, class_ids in zip(problems, problem_class_ids, strict=True):
        problem_scores, inverse_temperature = next(solutions) if len(class_ids) > 1 else (0, None)
        scores = np.full((len(problem.test), len(dataset.classes)), -np.inf, np.float32)
        scores[:, class_ids] = problem_scores
        trials.append(SplitScores(scores, inverse_temperature))
    return trials


def make_problem(
    dataset: Dataset, rows: Array, labels: Array, test: Array, seed: int
) -> tuple[TrainingProblem, Array]:
    """Return the problem on the distinct images of `rows`, and the ids of its classes."""
    distinct_indices = dataset.find_distinct_indices(rows, labels)
    class_ids, renumbered_labels = np.unique(labels[distinct_indices], return_inverse=True)
    train, unlabelled = rows[distinct_indices], dataset.select_unlabelled_rows(test)
    problem = TrainingProblem(
        train, renumbered_labels, test, seed, unlabelled, dataset.cluster_ids[train]
    )
    if dataset.has_declared_groups:
        problem = problem._replace(groups=dataset.groups[train])
    if dataset.unlabelled:
        problem = problem._replace(
            joint_clusters=dataset.unlabelled.cluster_ids[problem.support_rows]
        )
    return problem, class_ids


def repair_splits(
    job: Job,
    grams: Grams,
    repairer: Repairer,
    dataset: Dataset,
    splits: list[Split],
    labels: list[Array],
) -> list[Array]:
    """Repair the training `labels` of each split, independently of the other splits."""
    return [
        repair_labels(job, grams, repairer, dataset, rows, given_labels, job.seed + index).labels
        if np.ptp(given_labels)
        else given_labels
        for index, ((rows, _), given_labels) in enumerate(zip(splits, labels, strict=True))
    ]
