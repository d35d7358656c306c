"""Cross-validation of the pixel and window networks on held-out regions."""

from typing import Any

import numpy as np

from dsc.classifiers.network import NetworkSettings
from dsc.pipeline.regions import fitting
from dsc.pipeline.regions.fitting import TrainingSet
from dsc.pipeline.regions.state import HeldOutFit, RegionState
from dsc.runtime.job import Job


def create_window_set(regions: RegionState, size: int) -> TrainingSet:
    dataset = regions.dataset
    features, labels = regions.features[f"windows_{size}"], dataset.samples.labels
    return TrainingSet(
        features, labels, regions.poolings[size], len(dataset.classes), dataset.normal_class
    )


def list_blocks(
    regions: RegionState, windows: TrainingSet
) -> list[tuple[TrainingSet, NetworkSettings]]:
    """Return the samples and the settings of the pixel network, and of the window network."""
    pixels = windows._replace(
        features=regions.features["pixels"],
        labels=regions.dataset.samples.labels,
        pooling=None,
        hard_count=0,
    )
    is_detector = windows.normal_class is not None
    return [
        (pixels, fitting.PIXEL_SETTINGS),
        (windows, fitting.DETECTION_SETTINGS if is_detector else fitting.TEXTURE_SETTINGS),
    ]


def cross_validate(
    job: Job, regions: RegionState, windows: TrainingSet, step_count: int | None = None
) -> HeldOutFit | None:
    """Fit both networks for each fold, and weigh them. Return None if no class can be held out."""
    assert windows.pooling
    samples, folds = regions.dataset.samples, regions.folds
    masks = folds.find_training_masks(samples, windows.pooling.size)
    is_tested = fitting.find_testable_samples(samples, folds, masks)
    if not is_tested.any():
        return None
    hard_masks = regions.window_folds[len(samples) :] != np.arange(len(masks))[:, None]
    all_masks = np.hstack([masks, hard_masks])
    all_masks[~masks.any(axis=1)] = True  # such a fold tests nothing
    block_scores = []
    for part, settings in list_blocks(regions, windows):
        settings = settings._replace(step_count=step_count or settings.step_count)
        networks = part.fit_networks(
            job.map, settings, job.seed, list(all_masks[:, : len(part.labels)])
        )
        block_scores.append(part.score_held_out(networks, folds))
    losses = np.zeros(len(samples))
    weights, losses[is_tested] = fitting.fit_block_weights(
        np.array(block_scores)[:, is_tested], samples.select(is_tested), folds.units[is_tested]
    )
    return HeldOutFit(
        masks, is_tested, networks, weights, np.tensordot(weights, block_scores, 1), losses
    )


def summarize_held_out(regions: RegionState, held_out: HeldOutFit) -> dict[str, Any]:
    folds, is_tested = regions.folds, held_out.is_tested
    samples, predicted = (
        regions.dataset.samples.select(is_tested),
        held_out.scores[is_tested].argmax(axis=1),
    )
    return {
        "how": f"{folds.fold_count} folds",
        "grouped_by": folds.unit_name,
        "repaired": False,
        "images": len(np.unique(samples.scenes)),
        "untested_classes": regions.dataset.find_absent_classes(samples.labels),
    } | fitting.summarize_accuracy(predicted, samples, folds.units[is_tested], 1 / folds.fold_count)
