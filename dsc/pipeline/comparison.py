"""`dsc evaluate`: compare variants on identical splits, or score a saved model."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
lazy from sklearn.base import clone

from dsc.classifiers.calibration import compute_probabilities
from dsc.classifiers.dual import rank_in_class
from dsc.errors import InputError
from dsc.fingerprints import compute_fingerprint
from dsc.imaging.decoding import DecoderVersion
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.model import Model
from dsc.pipeline.evaluation import metrics
from dsc.pipeline.evaluation.cross_validate import make_problem, repair_splits, run_trials
from dsc.pipeline.evaluation.grid import Variant
from dsc.pipeline.evaluation.intervals import ConfidenceInterval, compute_paired_difference
from dsc.pipeline.evaluation.results import Evaluation, VariantResult
from dsc.pipeline.evaluation.splits import Split, Splits, SplitSpec
from dsc.pipeline.extraction import (
    LoadDataset,
    ShareGramMatrix,
    build_feature_stages,
    extract_features,
    uses_embeddings,
)
from dsc.pipeline.saved_model import evaluate_model
from dsc.pipeline.stage import Pipeline, Stage, State
from dsc.pipeline.stages import classifier, prediction
from dsc.pipeline.stages.dataset import Dataset
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.training import FitClassifier, RepairLabels
from dsc.pipeline.undeclared_groups import WarnOfUndeclaredGroups
from dsc.runtime.job import Job
from dsc.storage.urls import format_truncated_list
from dsc.types import Array
lazy from dsc.label_noise.synthetic_noise import add_noise

MAX_EXAMPLE_MODEL_IMAGES = 4000

# The arrays "predicted", "confidence" and "labels", concatenated over the splits, and whether the
# confidence is calibrated.
type SplitOutputs = tuple[dict[str, Array], bool]


def build_comparison_pipeline(variants: list[Variant]) -> Pipeline:
    """Return the stages that produce `state.evaluation`, with one result for each variant."""
    # The state holds one feature table, so variants that share one must run consecutively.
    groups: dict[object, list[int]] = {}
    for index, variant in enumerate(variants):
        features = variant.config and (variant.config.features, variant.config.kernel)
        groups.setdefault((variant.split_spec, features), []).append(index)
    first_recipes = {i: variants[indices[0]].config for indices in groups.values() for i in indices}
    variant_pipelines = []
    for position, index in enumerate(chain(*groups.values()), start=1):
        variant, stages = variants[index], list[Stage]()
        config, first_recipe, split_spec = variant.config, first_recipes[index], variant.split_spec
        if config and first_recipe:
            stages = [
                *build_feature_stages(first_recipe, split_spec),
                ShareGramMatrix(first_recipe, split_spec),
                RepairSplitLabels(config, split_spec),
                ScoreSplits(config, split_spec),
            ]
        caption = (
            f"{variant.name} ({position} of {len(variants)})" if variants[1:] else variant.name
        )
        method = config.method if config else variant.name
        variant_pipelines.append(
            EvaluateVariant(
                method, stages, split_spec, variant=variant, index=index, caption=caption
            )
        )
    stages = [
        LoadDataset(
            decodes_images=not all(e.config and uses_embeddings(e.config) for e in variants)
        ),
        SplitImages(list(dict.fromkeys(variant.split_spec for variant in variants))),
        *variant_pipelines,
        CompareVariants(),
    ]
    first_pipeline = next(
        (pipeline for pipeline in variant_pipelines if pipeline.stages), variant_pipelines[0]
    )
    if config := first_pipeline.variant.config:  # next, while the state holds its features
        split_spec = first_pipeline.variant.split_spec
        check = WarnOfUndeclaredGroups(
            config.method, build_feature_stages(config, split_spec), split_spec, config=config
        )
        stages.insert(stages.index(first_pipeline) + 1, check)
    return Pipeline(first_pipeline.method, stages, first_pipeline.split_spec)


def build_scoring_pipeline(model: Model) -> Pipeline:
    """Return the stages that produce `state.evaluation` for a saved model."""
    return Pipeline(model.method, [LoadDataset(min_classes=1), ScoreModel(model)])


@dataclass(frozen=True, eq=False)
class ScoreModel(Stage):
    """Score a saved model on the images that it was not trained on."""

    model: Model

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        return prediction.estimate_resources(self.model.extractor.spec, shape)

    def run(self, job: Job, state: State) -> None:
        state.evaluation = evaluate_model(job, state.images, self.model)


@dataclass(frozen=True, eq=False)
class SplitImages(Stage):
    """Draw the splits of every spec, and warn of classes and images that cannot be tested."""

    split_specs: list[SplitSpec]

    def run(self, job: Job, state: State) -> None:
        dataset, is_test = state.images, state.inputs.get_test_mask(state.images)
        state.splits = {
            spec: spec.make_splits(dataset, job.seed, is_test) for spec in self.split_specs
        }
        state.results = {}
        for splits in state.splits.values():
            job.show_info(f"Splits: {splits.description}.")
            train, test = (
                np.concatenate(row_arrays) for row_arrays in zip(*splits.splits, strict=True)
            )
            for rows, message in (
                (test, "Not tested, for want of images"),
                (train, "Only among the test images, and so counted as wrong"),
            ):
                if absent_classes := dataset.find_absent_classes(rows):
                    job.show_warning(f"{message}: {format_truncated_list(absent_classes, 10)}.")
        if is_test is None:
            return
        if overlap_count := np.isin(dataset.groups[is_test], dataset.groups[~is_test]).sum():
            job.show_warning(
                f"Left out {overlap_count:,} test images that are, or belong with, training images."
            )


class RepairSplitLabels(RepairLabels):
    """Correct the training labels of each split. Variants with equal inputs share the result."""

    def run(self, job: Job, state: State) -> None:
        assert self.split_spec
        if repairer := self.config.repair:
            splits, labels = state.splits[self.split_spec].splits, state.split_labels
            key = compute_fingerprint(repairer, labels)
            if key not in state.repair_cache:
                state.repair_cache[key] = repair_splits(
                    job, state.grams, repairer, state.images, splits, labels
                )
            state.split_labels = state.repair_cache[key]


class ScoreSplits(FitClassifier):
    """Fit the classifier on each split, and score its test images."""

    def run(self, job: Job, state: State) -> None:
        assert self.split_spec
        splits = state.splits[self.split_spec].splits
        state.trials = run_trials(
            job, state.grams, self.config, state.images, splits, state.split_labels
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class EvaluateVariant(Pipeline):
    """Compute one row of the results. Its stages run only if the store lacks its predictions."""

    variant: Variant
    index: int  # of the row
    caption: str

    def run(self, job: Job, state: State) -> None:
        variant, config, dataset = self.variant, self.variant.config, state.images
        splits, noise = state.splits[variant.split_spec], variant.noise
        true_labels = given_labels = [dataset.labels[split.train] for split in splits.splits]
        if noise.rate:
            given_labels = [
                add_noise(labels, len(dataset.classes), noise.rate, noise.kind, job.seed + index)
                for index, labels in enumerate(true_labels)
            ]
        state.split_labels = given_labels
        with job.label_stages(self.caption):
            if config:
                arrays, calibrated = self._run_recipe(job, state, config, splits)
            else:
                arrays, calibrated = self._run_estimator(job, state, splits.splits)
        sizes = [[len(train), len(test)] for train, test in splits.splits]
        train_offsets, test_offsets = np.cumsum(sizes, axis=0)[:-1].T
        result = state.results[self.index] = VariantResult(
            variant.name,
            config.repair.name if config else "none",
            dict(config.settings) if config else {},
            dict(variant.point),
            noise,
            splits,
            np.split(arrays["predicted"], test_offsets),
            np.split(arrays["confidence"], test_offsets),
            config=config,
        )
        repair_scores = []
        if noise.rate or result.repair != "none":
            used_labels = np.split(arrays["labels"], train_offsets)
            repair_scores = list(
                map(
                    metrics.compute_repair_scores,
                    true_labels,
                    given_labels,
                    used_labels,
                    strict=True,
                )
            )
        if result.repair == "none":  # the other scores are those of a repair's changes
            repair_scores = [{"labels_right": scores["labels_right"]} for scores in repair_scores]
        result.compute_scores(dataset.labels, calibrated, repair_scores)

    def _run_recipe(
        self, job: Job, state: State, config: PipelineConfig, splits: Splits
    ) -> SplitOutputs:
        dataset = state.images
        components = DecoderVersion(), config.features, config.classifier, config.repair, job.seed
        inputs = (
            (
                np.array(dataset.keys),
                dataset.pixel_ids,
                dataset.cluster_ids,
                dataset.groups,
                dataset.reviewed,
            ),
            dataset.positions if dataset.embeddings is not None else None,
            dataset.embeddings,
            dataset.unlabelled and (np.array(dataset.unlabelled.keys), *dataset.unlabelled[2:]),
        )
        problems = (
            splits.splits,
            splits.dictionary_training_rows,
            state.split_labels,
            len(dataset.classes),
        )
        namespace = job.store.get_namespace(
            "results", compute_fingerprint(components, inputs, problems)
        )
        if block := namespace.get_first_block():
            job.show_info("Using results that are already in the store.")
            return block.read(), block.record["calibrated"]
        super().run(job, state)
        trials = state.trials
        calibrated = all(trial.inverse_temperature is not None for trial in trials)
        confidence = [
            compute_probabilities(t.scores, t.inverse_temperature or 1).max(1) for t in trials
        ]
        arrays = {
            "predicted": np.concatenate([trial.scores.argmax(axis=1) for trial in trials]),
            "confidence": np.concatenate(confidence),
            "labels": np.concatenate(state.split_labels),
        }
        namespace.write_block(arrays, calibrated=calibrated)
        return arrays, calibrated

    def _run_estimator(self, job: Job, state: State, splits: list[Split]) -> SplitOutputs:
        """Fit a user's estimator on paths or arrays and class names, in this process."""
        dataset, name, predicted = state.images, self.variant.name, list[int]()
        class_ids = {label: class_id for class_id, label in enumerate(dataset.classes)}
        with job.open_stage(f"Training {name}", len(splits), "splits") as progress:
            for (train, test), labels in zip(splits, state.split_labels, strict=True):
                distinct_indices = dataset.find_distinct_indices(train, labels)
                estimator = clone(self.variant.estimator)
                sources = [dataset.sources[row] for row in train[distinct_indices]]
                estimator.fit(sources, np.array(dataset.classes)[labels[distinct_indices]])
                output = [
                    *map(str, np.ravel(estimator.predict([dataset.sources[r] for r in test])))
                ]
                if len(output) != len(test) or not class_ids.keys() >= set(output):
                    raise InputError(
                        f"{name} must predict a class for each of {len(test):,} images, and gave "
                        f"{len(output):,} values: {format_truncated_list(output)}."
                    )
                predicted += [class_ids[label] for label in output]
                job.advance_stage(progress)
        arrays = {"predicted": np.array(predicted), "confidence": np.zeros(len(predicted))}
        return arrays | {"labels": np.concatenate(state.split_labels)}, False


class CompareVariants(Stage):
    """Compute each variant's paired difference from the best on the same splits and noise."""

    def run(self, job: Job, state: State) -> None:
        results = [state.results[index] for index in sorted(state.results)]
        _set_differences_from_best(state.images, results)
        if result := next((result for result in results if result.needs_more_splits), None):
            job.show_info(
                f"The intervals include the uncertainty from only {len(result.predicted)} splits. "
                "More splits (--repeats or --folds) would narrow them."
            )
        state.evaluation = Evaluation(state.images, state.images.classes, results)


def _set_differences_from_best(dataset: Dataset, results: list[VariantResult]) -> None:
    for result in results:
        comparable_results = [
            r for r in results if r.splits is result.splits and r.noise == result.noise
        ]
        best = max(
            comparable_results, key=lambda candidate: candidate.scores["balanced_accuracy"].mean
        )
        if result is best:
            result.behind_best = (
                ConfidenceInterval(0.0, 0.0, 0.0) if len(comparable_results) > 1 else None
            )
        else:
            paired_predictions = result.splits.splits, result.predicted, best.predicted
            result.behind_best = compute_paired_difference(
                dataset.labels,
                dataset.groups,
                *paired_predictions,
                comparison_count=len(comparable_results) - 1,
            )


def fit_example_model(
    job: Job, dataset: Dataset, config: PipelineConfig, splits: Splits
) -> Model | None:
    """Fit an uncalibrated model on the first split, for a report to visualize.

    Return None if that split has fewer than two training classes.
    """
    rows, test_rows = splits.splits[0]
    ranks = rank_in_class(dataset.labels[rows], np.random.default_rng(job.seed))
    rows = np.sort(rows[np.argsort(ranks, kind="stable")[:MAX_EXAMPLE_MODEL_IMAGES]])
    problem, class_ids = make_problem(dataset, rows, dataset.labels[rows], test_rows, job.seed)
    if len(class_ids) < 2:
        return None
    extractor, grams = extract_features(job, config, dataset, splits.dictionary_training_rows)
    head = classifier.fit_classifier(job, config.classifier, grams, problem).head
    classes, summary = [dataset.classes[class_id] for class_id in class_ids], {"images": len(rows)}
    return Model(config.method, dict(config.settings), classes, extractor, head, 1.0, summary)
