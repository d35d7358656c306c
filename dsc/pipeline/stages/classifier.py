"""The stages that train a classifier on stored features, for one problem or for many."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from dsc._native.float16 import convert_to_float16
from dsc.batches import split_into_batches
from dsc.cache.feature_table import FeatureTable
from dsc.classifiers import linear
from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.classifiers.calibration import fit_inverse_temperature
from dsc.classifiers.dual import HeldOutScores
from dsc.classifiers.linear import LinearHead, TrainedHead
from dsc.classifiers.solver.runner import SolverRunner
from dsc.methods.pipeline_config import Classifier
from dsc.model.extractor import FeatureSpec
from dsc.model.scorers import EstimatorScorer, IntersectionScorer, LinearScorer, Scorer
from dsc.parallel import SERIAL_EXECUTOR, Executor
from dsc.pipeline.stages import unlabelled
from dsc.pipeline.stages.classifier_cost import estimate_estimator, estimate_linear
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.gram import Grams
from dsc.runtime.job import Job
from dsc.thread_limits import limit_to_one_thread
from dsc.types import Array
lazy from dsc.classifiers.base import ScoringClassifier

_MAX_SINGLE_THREAD_SAMPLES = 2_000  # samples
_VALUES_PER_SCORING_TASK = 2**25  # features in one task


class TrainingProblem(NamedTuple):
    train: Array  # sorted rows
    labels: Array  # of those rows, numbered from 0 with none absent
    test: Array
    seed: int
    unlabelled: Array = np.empty(0, int)  # sorted rows, after all those of labelled images
    clusters: Array | None = None  # the near-duplicate cluster id of each row of `train`
    joint_clusters: Array | None = None  # of each row of `support_rows`, found without the labels
    groups: Array | None = None  # the group id of each row of `train`, if groups were declared

    @property
    def support_rows(self) -> Array:
        """The training and unlabelled rows, of which the classifier is a weighted sum."""
        return np.concatenate([self.train, self.unlabelled])


class FitResult(NamedTuple):
    head: Scorer
    held_out: HeldOutScores | None  # of some of the table's rows, where training gives such scores
    choices: dict[str, Any]  # the hyperparameters selected from the data
    trained: TrainedHead | None = None  # if the classifier is a linear head


class SplitScores(NamedTuple):
    scores: Array  # of the test rows
    # For the softmax of `scores`; None if training gave no held-out scores to fit it on.
    inverse_temperature: float | None


def fit_classifier(
    job: Job, classifier: Classifier, grams: Grams, problem: TrainingProblem
) -> FitResult:
    """Train on the problem's rows of the stored features."""
    return _create_trainer(classifier).fit(job, grams, problem)


def score_problems(
    job: Job, classifier: Classifier, grams: Grams, problems: list[TrainingProblem]
) -> list[SplitScores]:
    """Train on each problem, and score its test rows."""
    return _create_trainer(classifier).score(job, grams, problems)


def estimate_resources(
    classifier: Classifier, spec: FeatureSpec, workload: WorkloadSize
) -> list[ResourceEstimate]:
    """Estimate the steps that train `classifier` on each of the problems in `workload`."""
    return _create_trainer(classifier).estimate_resources(spec, workload)


def _create_trainer(classifier: Classifier) -> _LinearTrainer | _EstimatorTrainer:
    if isinstance(classifier, LinearHead):
        return _LinearTrainer(classifier)
    return _EstimatorTrainer(classifier)


@dataclass(frozen=True)
class _LinearTrainer:
    """Trains a linear head on Gram matrices that the workers compute."""

    head: LinearHead

    def estimate_resources(
        self, spec: FeatureSpec, workload: WorkloadSize
    ) -> list[ResourceEstimate]:
        return estimate_linear(self.head, spec, workload)

    def fit(self, job: Job, grams: Grams, problem: TrainingProblem) -> FitResult:
        trained = _train_linear_head(self.head, grams, problem)
        choices = self.head.describe_choices(trained, grams.table.parts)
        if len(problem.unlabelled):
            is_used = trained.dual.coefficients[len(problem.train) :].any(axis=1)
            choices["unlabelled_images"] = int(is_used.sum())
        if held_out := trained.dual.held_out:
            held_out = held_out._replace(rows=problem.train[held_out.rows])
        scorer = _build_scorer(trained, grams, problem.support_rows)
        return FitResult(scorer, held_out, choices, trained)

    def score(self, job: Job, grams: Grams, problems: list[TrainingProblem]) -> list[SplitScores]:
        if len(problems) > 1 and all(self._fits_in_task(grams, problem) for problem in problems):
            with job.open_task_stage(linear.SPLITS_CAPTION) as executor:
                serial_grams = replace(grams, runner=SolverRunner())
                return list(executor(partial(train_split, self.head, serial_grams), problems))
        return [self._score_problem(job, grams, problem) for problem in problems]

    def _fits_in_task(self, grams: Grams, problem: TrainingProblem) -> bool:
        """Return whether one task can solve `problem` from the Gram matrices in memory."""
        solver = linear.select_solver(self.head, len(problem.train), problem.labels.max() + 1)
        in_memory = grams.is_cached(problem.train, problem.test)
        return solver == "exact" and in_memory and not len(problem.unlabelled)

    def _score_problem(self, job: Job, grams: Grams, problem: TrainingProblem) -> SplitScores:
        trained = _train_linear_head(self.head, grams, problem)
        if grams.kernel == "linear":
            scores = linear.score_test_rows(trained, grams, problem.support_rows, problem.test)
        else:
            scorer = _build_scorer(trained, grams, problem.support_rows)
            scores = score_rows(job, scorer, grams.table, problem.test)
        return SplitScores(scores, _fit_held_out_temperature(trained, problem))


@dataclass(frozen=True)
class _EstimatorTrainer:
    """Fits a scikit-learn classifier on the whole feature matrix, in one process."""

    estimator: Any

    def estimate_resources(
        self, spec: FeatureSpec, workload: WorkloadSize
    ) -> list[ResourceEstimate]:
        return estimate_estimator(spec, workload)

    def fit(self, job: Job, grams: Grams, problem: TrainingProblem) -> FitResult:
        with job.open_task_stage(linear.TRAINING_CAPTION) as executor:
            scorer = _fit_estimator(self.estimator, grams.table, problem, executor)
        _report_component_count(job, self.estimator, _get_tuned_parameters(scorer))
        return FitResult(scorer, None, _get_tuned_parameters(scorer))

    def score(self, job: Job, grams: Grams, problems: list[TrainingProblem]) -> list[SplitScores]:
        if len(problems) == 1:
            scorer = self.fit(job, grams, problems[0]).head
            return [SplitScores(score_rows(job, scorer, grams.table, problems[0].test), None)]
        with job.open_task_stage(linear.SPLITS_CAPTION) as executor:
            results = list(
                executor(partial(train_estimator, self.estimator, grams.table), problems)
            )
        _report_component_count(job, self.estimator, results[0][1])
        return [scored for scored, _ in results]


def _train_supervised(
    classifier: LinearHead, grams: Grams, problem: TrainingProblem
) -> TrainedHead:
    rows, labels, seed = problem.train, problem.labels, problem.seed
    return linear.train_head(
        classifier, grams, rows, labels, seed, problem.clusters, problem.groups
    )


def train_split(classifier: LinearHead, grams: Grams, problem: TrainingProblem) -> SplitScores:
    trained = _train_supervised(classifier, grams, problem)
    products = grams.compute_weighted_gram(problem.test, problem.train, trained.weights)
    return SplitScores(
        trained.dual.compute_scores(products), _fit_held_out_temperature(trained, problem)
    )


def _train_linear_head(
    classifier: LinearHead, grams: Grams, problem: TrainingProblem
) -> TrainedHead:
    # NumPy and SciPy have separate thread pools, and each busy-waits while the other works.
    # With an iterative solver, the client only tunes, on a similarly small sample.
    row_count = len(problem.support_rows)
    use_one_thread = row_count <= _MAX_SINGLE_THREAD_SAMPLES or not classifier.is_exact(
        len(problem.train)
    )
    with limit_to_one_thread() if use_one_thread else nullcontext():
        if len(problem.unlabelled):
            return unlabelled.train_semi_supervised(
                cast(AutoTunedRidge, classifier),  # validation accepts no other head
                grams,
                problem.train,
                problem.labels,
                problem.unlabelled,
                problem.seed,
                problem.clusters,
                problem.joint_clusters,
                problem.groups,
            )
        return _train_supervised(classifier, grams, problem)


def _fit_held_out_temperature(trained: TrainedHead, problem: TrainingProblem) -> float | None:
    held_out = trained.dual.held_out
    return (
        fit_inverse_temperature(held_out.scores, problem.labels[held_out.rows])
        if held_out
        else None
    )


def _build_scorer(trained: TrainedHead, grams: Grams, rows: Array) -> Scorer:
    bias = trained.dual.bias.astype(np.float32)
    if grams.kernel == "linear":
        return LinearScorer(linear.compute_feature_weights(trained, grams, rows), bias)
    references = np.concatenate(
        [convert_to_float16(grams.table.read(batch)) for batch in split_into_batches(rows, 512)]
    )
    return IntersectionScorer(references, trained.dual.coefficients.astype(np.float32), bias)


def _fit_estimator(
    estimator: Any,
    table: FeatureTable,
    problem: TrainingProblem,
    executor: Executor = SERIAL_EXECUTOR,
) -> EstimatorScorer:
    """Fit a scikit-learn classifier, with all training features in memory."""
    features = table.read(problem.train)
    return EstimatorScorer.fit(estimator, features, problem.labels, problem.seed, executor)


def train_estimator(
    estimator: Any, table: FeatureTable, problem: TrainingProblem
) -> tuple[SplitScores, dict[str, Any]]:
    head = _fit_estimator(estimator, table, problem)
    scores = [
        head.compute_scores(table.read(rows)) for rows in split_into_batches(problem.test, 1024)
    ]
    return SplitScores(np.concatenate(scores), None), _get_tuned_parameters(head)


def _get_tuned_parameters(head: EstimatorScorer) -> dict[str, Any]:
    return head.estimator.choices() if isinstance(head.estimator, ScoringClassifier) else {}


def _report_component_count(job: Job, estimator: Any, choices: dict[str, Any]) -> None:
    used_count, requested_count = (
        choices.get("components"),
        estimator.get_params().get("components"),
    )
    if used_count and used_count < requested_count:
        job.show_info(
            f"The training images allow {used_count} principal components, not {requested_count}."
        )


def score_rows(job: Job, scorer: Scorer, table: FeatureTable, rows: Array) -> Array:
    index_batches = table.batch_by_block(
        rows, int(np.clip(_VALUES_PER_SCORING_TASK // table.length, 16, 512))
    )
    with job.open_stage(linear.SCORING_CAPTION, len(rows), "images") as stage:
        results = []
        task = partial(score_images, scorer, table)
        for scores in job.map(
            task, [rows[indices] for indices in index_batches], has_large_arguments=True
        ):
            results.append(scores)
            job.advance_stage(stage, len(scores))
    return np.concatenate(results)[np.argsort(np.concatenate(index_batches))]


def score_images(scorer: Scorer, table: FeatureTable, rows: Array) -> Array:
    return scorer.compute_scores(table.read(rows))
