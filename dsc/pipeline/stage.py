"""The stage protocol, and the state that the stages of a command share."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dsc.cache.store import Store
from dsc.datasets.manifest import Manifest
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.runtime.job import Job
from dsc.types import Array
lazy from dsc.duplicates.hashes import PerceptualHashIndex
lazy from dsc.label_noise.repairs import RepairResult
lazy from dsc.model.extractor import FeatureExtractor
lazy from dsc.model.model import Model
lazy from dsc.pipeline.evaluation.cross_validate import ValidationResult
lazy from dsc.pipeline.evaluation.results import Evaluation, VariantResult
lazy from dsc.pipeline.evaluation.splits import Splits, SplitSpec
lazy from dsc.pipeline.stages.anomaly_results import AnomalyEvaluation, TrainedDetector
lazy from dsc.pipeline.stages.classifier import FitResult, SplitScores, TrainingProblem
lazy from dsc.pipeline.stages.cleaning import CleaningResult
lazy from dsc.pipeline.stages.dataset import Dataset
lazy from dsc.pipeline.stages.gram import Grams
lazy from dsc.pipeline.stages.scan import ScanResults

if TYPE_CHECKING:
    from dsc.pipeline.regions.state import RegionState


@dataclass(frozen=True)
class Inputs:
    """The images of a command, none of which has been read."""

    manifest: Manifest
    unlabelled: Manifest | None = None
    embeddings: Array | None = None  # (listed image, feature), supplied by the user
    test_start: int | None = None  # the index in `manifest` at which a separate test set starts

    @property
    def unlabelled_count(self) -> int:
        return len(self.unlabelled.paths) if self.unlabelled else 0

    @property
    def image_count(self) -> int:
        return len(self.manifest.paths) + self.unlabelled_count

    def get_test_mask(self, images: Dataset) -> Array | None:
        """Return the (row,) mask of the separate test set, or None if there is no such set."""
        return None if self.test_start is None else images.positions >= self.test_start


class State:
    """The outputs of the stages. An attribute is unset until its stage has run."""

    images: Dataset
    extractor: FeatureExtractor
    grams: Grams  # the feature table, and its Gram matrices
    # train and clean
    training_hashes: PerceptualHashIndex | None
    repaired: RepairResult | None = None
    problem: TrainingProblem
    class_ids: Array  # (model class,): indices into `images.classes`
    fitted: FitResult
    validation: ValidationResult
    model: Model
    cleaning: CleaningResult
    # evaluate
    splits: dict[SplitSpec, Splits]
    split_labels: list[Array]  # the current variant's training labels, for each split
    repair_cache: dict[str, list[Array]]  # repaired `split_labels`, valid for the current `grams`
    trials: list[SplitScores]
    results: dict[int, VariantResult]  # by the index of the variant
    evaluation: Evaluation
    # --regions
    regions: RegionState
    # the anomaly methods
    detector: TrainedDetector
    anomaly_evaluation: AnomalyEvaluation

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.keys: dict[type, Hashable] = {}  # of the last stage of each type that ran
        self.on_stage_start: Callable[[Stage, State], None] = lambda stage, state: None

    def get_dictionary_training_rows(self, split_spec: SplitSpec | None) -> Array:
        """Return the rows that train in every split, or all rows if `split_spec` is None."""
        return (
            self.splits[split_spec].dictionary_training_rows
            if split_spec
            else np.arange(len(self.images))
        )


class CacheView:
    """A read-only store, and the outputs that a plan has found in it so far."""

    scans: ScanResults
    images: Dataset | None = None
    extractor: FeatureExtractor | None = None

    def __init__(self, store: Store, seed: int, inputs: Inputs) -> None:
        self.store, self.seed, self.inputs = store, seed, inputs

    def get_dictionary_training_rows(self, images: Dataset, split_spec: SplitSpec | None) -> Array:
        """Return the rows that `State.get_dictionary_training_rows` will return."""
        if split_spec is None:
            return np.arange(len(images))
        return split_spec.make_splits(
            images, self.seed, self.inputs.get_test_mask(images)
        ).dictionary_training_rows


class Stage:
    """One unit of a command. Only `run` is required."""

    @property
    def key(self) -> Hashable:
        """Stages of one type with equal keys have equal outputs: they are planned and run once."""
        return self

    @property
    def compiles_kernels(self) -> bool:
        """Whether the job should start compiling the training kernels before the first stage."""
        return False

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        """Estimate memory, disk and time. Raise InputError if `shape` is not supported."""
        return []

    def find_cached(self, cache: CacheView) -> float:
        """Return the fraction of the output that is in the store, without writing to it."""
        return 0.0

    def run(self, job: Job, state: State) -> None:
        """Compute whatever the store lacks, and assign the output to `state`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Pipeline(Stage):
    """A sequence of stages. It is a stage itself, so pipelines nest."""

    method: str  # labels the rows of the plan
    stages: Sequence[Stage]
    split_spec: SplitSpec | None = None  # None if all images train
    fold_count: int = 0  # of the cross-validation that follows training on all images

    def iter_stages(self) -> Iterator[tuple[Pipeline, Stage]]:
        """Yield the innermost stages in order, each with the pipeline that contains it."""
        for stage in self.stages:
            yield from stage.iter_stages() if isinstance(stage, Pipeline) else [(self, stage)]

    def run(self, job: Job, state: State) -> None:
        for stage in self.stages:
            if state.keys.get(type(stage)) != stage.key:
                state.on_stage_start(stage, state)
                stage.run(job, state)
                state.keys[type(stage)] = stage.key
