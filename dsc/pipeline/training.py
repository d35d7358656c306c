"""`dsc train`: from labelled images to a calibrated model with a cross-validated accuracy."""

from dataclasses import replace

import numpy as np

from dsc.classifiers.calibration import fit_inverse_temperature
from dsc.errors import InputError
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.model import Model
from dsc.pipeline.evaluation.cross_validate import cross_validate_classifier, make_problem
from dsc.pipeline.evaluation.splits import DEFAULT_FOLD_COUNT
from dsc.pipeline.extraction import (
    ConfiguredStage,
    LoadDataset,
    ShareGramMatrix,
    build_feature_stages,
)
from dsc.pipeline.quantification import FitQuantifier, SetOperatingPoint
from dsc.pipeline.stage import Pipeline, Stage, State
from dsc.pipeline.stages import classifier, ood, repair, unlabelled
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.undeclared_groups import ValidateOnUndeclaredGroups
from dsc.runtime.job import Job
from dsc.storage.urls import format_truncated_list


def build_training_pipeline(
    config: PipelineConfig, base_model: Model | None, operating_point: SetOperatingPoint
) -> Pipeline:
    """Return the stages that produce `state.model`, reusing any dictionaries of `base_model`."""
    stages = [
        LoadDataset(),
        *build_feature_stages(config, base_extractor=base_model.extractor if base_model else None),
        HashTrainingImages(),  # here, because a large cluster is still extracting features
        ShareGramMatrix(config),
        RepairLabels(config),
        FitClassifier(config),
        CrossValidate(config),
        BuildModel(config),
        FitOodDetector(config),
        FitQuantifier(),
        operating_point,
        ValidateOnUndeclaredGroups(config),
    ]
    return Pipeline(config.method, stages, fold_count=DEFAULT_FOLD_COUNT)


class HashTrainingImages(Stage):
    """Collect the perceptual hashes by which the model recognizes its training images."""

    def run(self, job: Job, state: State) -> None:
        state.training_hashes = state.images.build_perceptual_hash_index(job.map)


class RepairLabels(ConfiguredStage):
    """Correct noisy labels, if the config has a repair."""

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        return (
            repair.estimate_resources(self.get_largest_spec(shape), shape)
            if self.config.repair
            else []
        )

    def run(self, job: Job, state: State) -> None:
        if self.config.repair:
            dataset, rows = state.images, state.get_dictionary_training_rows(None)
            state.repaired = repair.repair_labels(
                job, state.grams, self.config.repair, dataset, rows, dataset.labels, job.seed
            )


class FitClassifier(ConfiguredStage):
    """Fit the classifier on all images, with self-training if some are unlabelled."""

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        spec = self.get_largest_spec(shape)
        if shape.unlabelled_count:
            unlabelled.validate_self_training(self.config, shape.train_count)
        self.config.check_size(shape.train_count)
        steps = classifier.estimate_resources(self.config.classifier, spec, shape)
        return unlabelled.estimate_resources(spec, shape) + steps

    def run(self, job: Job, state: State) -> None:
        dataset, rows, labels = (
            state.images,
            state.get_dictionary_training_rows(None),
            state.images.training_labels,
        )
        if state.repaired is not None:
            labels = state.repaired.labels
            changed_count = np.sum(labels != dataset.labels)
            job.show_info(f"The repair changed {changed_count:,} of {len(rows):,} labels.")
        state.problem, state.class_ids = make_problem(dataset, rows, labels, rows[:0], job.seed)
        if len(state.class_ids) < 2:
            raise InputError(
                "The repair left one class. Train on the given labels, without a repair."
            )
        if empty_classes := np.delete(dataset.classes, state.class_ids).tolist():
            job.show_warning(
                f"The repair left no image in {format_truncated_list(empty_classes, 10)}."
            )
        state.fitted = classifier.fit_classifier(
            job, self.config.classifier, state.grams, state.problem
        )


class CrossValidate(ConfiguredStage):
    """Compute held-out scores for the training images. `FitClassifier` estimates their cost."""

    def run(self, job: Job, state: State) -> None:
        state.validation = cross_validate_classifier(
            job, state.grams, self.config, state.images, state.problem, state.fitted
        )


class BuildModel(ConfiguredStage):
    """Calibrate the classifier by temperature scaling, and assemble the model."""

    def run(self, job: Job, state: State) -> None:
        dataset, validation, config = state.images, state.validation, self.config
        summary = {"images": len(dataset), "seed": job.seed, "repair": config.repair.name}
        summary |= state.fitted.choices
        if dataset.longest_sides is not None:
            median, percentile_99 = np.quantile(
                dataset.longest_sides, [0.5, 0.99], method="higher"
            ).tolist()
            summary["longest_sides"] = {"median": median, "large": percentile_99}
        if len(validation.rows):
            group_option = state.inputs.manifest.group_option
            summary["cross_validation"] = validation.compute_summary(group_option)
        state.model = Model(
            config.method,
            dict(config.settings),
            [dataset.classes[class_id] for class_id in state.class_ids],
            state.extractor,
            state.fitted.head,
            fit_inverse_temperature(validation.scores, validation.true_labels),
            summary,
            training_hashes=np.unique(dataset.short_hashes),
            near_duplicate_index=state.training_hashes,
        )


class FitOodDetector(ConfiguredStage):
    """Fit the out-of-distribution detector on the held-out probabilities."""

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        return ood.estimate_resources(self.get_largest_spec(shape), shape)

    def run(self, job: Job, state: State) -> None:
        validation, class_ids = state.validation, state.class_ids
        held_out_probabilities = state.model.compute_probabilities(validation.scores[:, class_ids])
        is_correct = class_ids[held_out_probabilities.argmax(axis=1)] == validation.true_labels
        detector = ood.fit_ood_detector(
            job,
            state.grams.table,
            state.fitted.choices.get("weights", {}),
            state.images,
            state.problem.train,
            state.problem.labels,
            ood.HeldOutRowPredictions(validation.rows, held_out_probabilities, is_correct),
            state.extractor.spec.normalizer,
        )
        state.model = replace(state.model, ood_detector=detector)
