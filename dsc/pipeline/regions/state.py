"""The settings and the intermediate results that the stages of `--regions` share."""

from dataclasses import dataclass
from typing import NamedTuple

from dsc.classifiers.network import Network
from dsc.features.coding.base import Arrays
from dsc.features.dense.windows import WindowPooling
from dsc.pipeline.evaluation.splits import DEFAULT_FOLD_COUNT
from dsc.pipeline.maps.blocks import TaskCache
from dsc.pipeline.regions.dataset import RegionDataset
from dsc.pipeline.regions.fitting import TrainingSet
from dsc.pipeline.regions.samples import Folds
from dsc.pipeline.stage import Stage
from dsc.types import Array


class RegionSettings(NamedTuple):
    """The options of training on regions."""

    window_size: int | None = None  # None selects one of `WINDOW_SIZES`
    normal_label: str | None = None
    false_positive_rate: float = 0.05
    fold_count: int = DEFAULT_FOLD_COUNT


class HeldOutFit(NamedTuple):
    """A cross-validation of one window size."""

    training_masks: Array  # (fold, sample)
    is_tested: Array  # (sample,)
    window_networks: list[Network]  # one for each fold
    block_weights: Array  # of the pixel and the window logits
    scores: Array  # (sample, class) weighted held-out logits
    losses: Array  # (sample,), and 0 where not tested


class RegionState:
    """The outputs of the stages below. An attribute is unset until its stage has run."""

    dataset: RegionDataset
    cache: TaskCache
    features: Arrays  # as `extract_samples` returns them
    poolings: dict[int, WindowPooling]  # by window size
    folds: Folds
    windows: TrainingSet
    window_folds: Array  # the fold of each row of `windows`
    held_out: HeldOutFit | None  # None if no class can be held out


@dataclass(frozen=True)
class RegionStage(Stage):
    settings: RegionSettings
