"""`dsc evaluate --regions`: the accuracy on held-out regions, or that of a saved model."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dsc._native.float16 import convert_to_float32
from dsc.datasets.manifest import Manifest
from dsc.errors import InputError
from dsc.model.model import Model
from dsc.model.pixel_scorer import PixelScorer
from dsc.pipeline.evaluation.grid import LabelNoise
from dsc.pipeline.evaluation.metrics import MeanStd
from dsc.pipeline.evaluation.results import Evaluation, VariantResult
from dsc.pipeline.evaluation.splits import Split, Splits
from dsc.pipeline.maps.blocks import TaskCache
from dsc.pipeline.regions.dataset import RegionDataset
from dsc.pipeline.regions.training import METHOD_NAME, READING_CAPTION
from dsc.pipeline.stage import Stage, State
from dsc.pipeline.stages.dataset import create_placeholder_dataset
from dsc.runtime.job import Job
from dsc.storage.urls import format_truncated_list
from dsc.types import Array


class CollectFolds(Stage):
    """Report the cross-validation that `FitNetworks` has run."""

    def run(self, job: Job, state: State) -> None:
        held_out, folds, summary = state.regions.held_out, state.regions.folds, state.model.summary
        if held_out is None:
            raise InputError("Cross-validation needs two classes with two separate regions each.")
        splits = [
            Split(
                np.flatnonzero(mask), np.flatnonzero(held_out.is_tested & (folds.indices == fold))
            )
            for fold, mask in enumerate(held_out.training_masks)
        ]
        state.evaluation = _build_evaluation(
            state.regions.dataset,
            Splits(
                [split for split in splits if len(split.test)],
                np.empty(0, int),
                summary["cross_validation"]["how"],
            ),
            held_out.scores.argmax(axis=1),
            state.model,
        )


@dataclass(frozen=True, eq=False)
class ScoreSavedModel(Stage):
    """Classify pixels of the regions with `model`. Classes are matched by name."""

    model: Model

    def run(self, job: Job, state: State) -> None:
        model, scorer = self.model, self.model.scorer
        assert isinstance(scorer, PixelScorer)
        dataset = RegionDataset.from_manifest(state.inputs.manifest, None, job.seed)
        if unknown_classes := [name for name in dataset.classes if name not in model.classes]:
            job.show_warning(
                f"The model has never seen {format_truncated_list(unknown_classes, 10)}: "
                "those regions count as wrong."
            )
        with job.open_stage(READING_CAPTION, len(dataset.samples), "pixels") as progress:
            dataset, features = dataset.extract_features(
                TaskCache(job, 0),
                model.extractor,
                [scorer.pooling],
                partial(job.advance_stage, progress),
            )
        if not len(dataset.samples):
            raise InputError("The regions cover only pixels with no data.")
        dataset = dataset.drop_absent_classes()
        pixels, windows = (convert_to_float32(array).T for array in features.values())
        scores = scorer.window_weight * scorer.window_network.compute_scores(windows)
        scores += scorer.pixel_network.compute_scores(pixels)
        dataset = replace(dataset, classes=list(dict.fromkeys(dataset.classes + model.classes)))
        class_ids = np.array([dataset.classes.index(name) for name in model.classes])
        rows = np.arange(len(dataset.samples))
        splits = Splits([Split(rows[:0], rows)], rows[:0], "a saved model")
        state.evaluation = _build_evaluation(
            dataset, splits, class_ids[scores.argmax(axis=0)], model
        )
        hashes = model.training_hashes
        if hashes is not None and np.isin(dataset.hash_regions(), hashes).any():
            job.show_warning(
                "Some of these regions have the exact outlines of the model's training regions, so "
                "this is reported as a training accuracy."
            )
            state.evaluation.results[0].on_training_images = True


def _build_evaluation(
    dataset: RegionDataset, splits: Splits, predicted: Array, model: Model
) -> Evaluation:
    """Return an evaluation whose rows are the samples, and whose scores weigh them by area."""

    def compute_scores(rows: Array) -> dict[str, float]:
        tested = samples.select(rows)
        is_correct = predicted[rows] == tested.labels
        return {
            "accuracy": float(np.average(is_correct, weights=tested.areas)),
            "balanced_accuracy": float(is_correct @ tested.compute_balanced_weights()),
        }

    samples, tests = dataset.samples, [split.test for split in splits.splits]
    settings = {"window": model.summary["window"]}
    result = VariantResult(
        METHOD_NAME,
        "none",
        settings,
        {},
        LabelNoise(),
        splits,
        [predicted[rows] for rows in tests],
        [],
    )
    result.split_scores = [compute_scores(rows) for rows in tests]
    for name, mean in compute_scores(result.test_rows).items():
        result.scores[name] = MeanStd.from_values(
            [scores[name] for scores in result.split_scores]
        )._replace(mean=mean)
    sources = [dataset.scenes[index].source for index in samples.scenes]
    pixels = create_placeholder_dataset(
        Manifest.from_labels(sources, np.array(dataset.classes)[samples.labels])
    )
    return Evaluation(replace(pixels, positions=samples.scenes), dataset.classes, [result])
