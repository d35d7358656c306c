"""The stages that look for groups that the user did not declare, and report their leakage."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from dsc.classifiers import leakage
from dsc.classifiers.balanced_ridge import BalancedRidge
from dsc.datasets.groupings import Grouping, iter_groupings
from dsc.fingerprints import compute_fingerprint
from dsc.indexing import find_first_indices
from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.evaluation.cross_validate import ValidationResult, cross_validate_classifier
from dsc.pipeline.evaluation.splits import describe_validation_folds, make_validation_folds
from dsc.pipeline.extraction import ConfiguredStage
from dsc.pipeline.stage import Pipeline, State
from dsc.pipeline.stages.dataset import Dataset
from dsc.runtime.job import Job
from dsc.storage.urls import format_truncated_list
from dsc.thread_limits import limit_to_one_thread
from dsc.types import Array

SEARCH_CAPTION, VALIDATION_CAPTION = "Looking for groups", "Scoring held-out groups"
MAX_CANDIDATE_COUNT = 16
# Hyperparameters that were tuned on so few images fit their labels, so each fold tunes its own.
MAX_RETUNED_IMAGE_COUNT = 100
# The weight of a file name's drop in accuracy, against a column's or a directory's. Names often
# divide a group by class, and holding out one class of a group exaggerates the drop.
FILE_NAME_WEIGHT = 0.5
MIN_REPORTED_DROP = 0.01  # of the cross-validated balanced accuracy


class _Candidate(NamedTuple):
    grouping: Grouping
    group_ids: Array  # (row,)

    def describe_groups(self) -> str:
        examples = format_truncated_list(sorted(set(self.grouping.names) - {""}))
        return f"Images with the same {self.grouping.description} ({examples}) resemble each other"


class ValidateOnUndeclaredGroups(ConfiguredStage):
    """Cross-validate on whole groups, if undeclared ones inflate the accuracy.

    It replaces `state.validation` and the model's summary of it. It must be the last stage, so that
    no parameter of the model depends on file names.
    """

    def run(self, job: Job, state: State) -> None:
        ungrouped = state.model.summary.get("cross_validation")
        if not (ungrouped and (candidates := _list_candidates(state))):
            return
        trained = state.fitted.trained
        if not (found := _find_leakage(job, state, candidates, trained and trained.weights)):
            return
        candidate = candidates[found.grouping_index]
        dataset, option = state.images, candidate.grouping.option
        records = [
            record._replace(group=candidate.grouping.names[position])
            for record, position in zip(dataset.records, dataset.positions.tolist(), strict=True)
        ]
        validation = self._cross_validate(job, state, replace(dataset, records=records))
        if not len(validation.rows):
            return
        summary = validation.compute_summary(option)
        if ungrouped["balanced_accuracy"] - summary["balanced_accuracy"] < MIN_REPORTED_DROP:
            return
        job.show_warning(
            f"{candidate.describe_groups()}, so the reported accuracy holds out whole groups. Add "
            f"`{option}` to tune and calibrate on them too, or `--group none` to ignore them."
        )
        summary["ungrouped"] = ungrouped
        state.validation = validation
        state.model = replace(
            state.model, summary=state.model.summary | {"cross_validation": summary}
        )

    def _cross_validate(self, job: Job, state: State, dataset: Dataset) -> ValidationResult:
        """Score the folds that declared groups would give, with the model's own hyperparameters.

        Where those cannot be reused, each fold is trained in full.
        """
        problem, trained = state.problem, state.fitted.trained
        if (
            trained is None
            or not isinstance(trained.classifier, BalancedRidge)
            or state.validation.repaired
            or len(problem.unlabelled)
            or len(problem.train) <= MAX_RETUNED_IMAGE_COUNT
        ):
            return cross_validate_classifier(
                job, state.grams, self.config, dataset, problem, state.fitted
            )
        folds, fold_indices = make_validation_folds(dataset, job.seed), np.full(len(dataset), -1)
        for fold_index, fold in enumerate(folds):
            fold_indices[fold.test] = fold_index
        fold_indices, scores = fold_indices[problem.train], np.empty((0, len(dataset.classes)))
        if folds:
            with job.open_stage(VALIDATION_CAPTION), limit_to_one_thread():
                scores = leakage.score_folds(
                    trained.classifier,
                    state.grams,
                    problem.train,
                    trained.weights,
                    problem.labels,
                    fold_indices,
                )
        rows = problem.train[fold_indices >= 0]
        return ValidationResult(dataset, rows, scores, describe_validation_folds(folds), False)


@dataclass(frozen=True, eq=False, kw_only=True)
class WarnOfUndeclaredGroups(Pipeline):
    """Warn if the splits of `evaluate` divide undeclared groups that inflate the accuracy.

    Its stages extract the features of `config`. They run only if the store lacks the result.
    """

    config: PipelineConfig

    def run(self, job: Job, state: State) -> None:
        assert self.split_spec
        dataset, splits = state.images, state.splits[self.split_spec]
        train, test = splits.splits[0]
        candidates = [
            candidate
            for candidate in _list_candidates(state)
            if np.isin(candidate.group_ids[test], candidate.group_ids[train]).any()
        ]
        if not candidates:
            return
        key = compute_fingerprint(
            (leakage.VERSION, self.config.features, self.config.kernel, job.seed),
            (np.array(dataset.keys), dataset.labels, dataset.cluster_ids, dataset.embeddings),
            splits.dictionary_training_rows,
            [candidate.group_ids for candidate in candidates],
        )
        namespace = job.store.get_namespace("results", key)
        if block := namespace.get_first_block():
            found = block.record["leakage"] and leakage.Leakage(*block.record["leakage"])
        else:
            super().run(job, state)
            found = _find_leakage(job, state, candidates)
            namespace.write_block({}, leakage=found and list(found))
        if found:
            candidate = candidates[found.grouping_index]
            job.show_warning(
                f"{candidate.describe_groups()}, and the splits divide these groups. Holding them "
                f"out lowers a ridge classifier's accuracy from {found.shuffled_accuracy:.0%} to "
                f"{found.grouped_accuracy:.0%}. For the accuracy on new groups, add "
                f"`{candidate.grouping.option}`; `--group none` skips this check."
            )


def _list_candidates(state: State) -> list[_Candidate]:
    """List the manifest's distinct, plausible groupings, in order of preference."""
    dataset, seen_partitions = state.images, set()
    rows = find_first_indices(dataset.cluster_ids)

    def is_new_and_plausible(candidate: _Candidate) -> bool:
        group_ids = candidate.group_ids[rows]
        is_new = (partition := group_ids.tobytes()) not in seen_partitions
        seen_partitions.add(partition)
        return is_new and leakage.is_plausible_grouping(dataset.labels[rows], group_ids)

    candidates = (
        _Candidate(grouping, _number_groups(grouping.names, dataset.positions))
        for grouping in iter_groupings(state.inputs.manifest)
    )
    return list(islice(filter(is_new_and_plausible, candidates), MAX_CANDIDATE_COUNT))


def _number_groups(names: list[str], positions: Array) -> Array:
    """Return the first row of each row's group. A row with an empty name is its own group."""
    first_rows: dict[str, int] = {}
    return np.array(
        [
            first_rows.setdefault(name, row) if (name := names[position]) else row
            for row, position in enumerate(positions.tolist())
        ]
    )


def _find_leakage(
    job: Job, state: State, candidates: list[_Candidate], weights: Array | None = None
) -> leakage.Leakage | None:
    """Return the strongest leakage among `candidates`. The kernel `weights` default to equal."""
    dataset, rows = state.images, find_first_indices(state.images.cluster_ids)
    weights = np.ones(len(state.grams.table.parts)) if weights is None else weights
    groupings = [candidate.group_ids[rows] for candidate in candidates]
    with job.open_stage(SEARCH_CAPTION), limit_to_one_thread():
        leakages = leakage.find_leakages(
            state.grams, rows, weights, dataset.labels[rows], groupings, job.seed
        )

    def weight_accuracy_drop(found: leakage.Leakage) -> float:
        is_from_file_name = candidates[found.grouping_index].grouping.is_from_file_name
        return found.accuracy_drop * (FILE_NAME_WEIGHT if is_from_file_name else 1)

    return max(leakages, key=weight_accuracy_drop, default=None)
