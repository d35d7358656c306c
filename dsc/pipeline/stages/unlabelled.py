"""The stages of semi-supervised learning: selecting unlabelled images, and self-training."""

from dataclasses import replace

import numpy as np

from dsc.classifiers import linear
from dsc.classifiers.adaptive import MAX_TUNING_SAMPLES, AutoTunedRidge, BalancedRidge
from dsc.classifiers.class_imbalance import fit_correction
from dsc.classifiers.distribution_shift import select_in_distribution
from dsc.classifiers.dual import extract_submatrix
from dsc.datasets.manifest import Manifest
from dsc.errors import InputError
from dsc.indexing import find_first_indices
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.extractor import FeatureSpec
from dsc.pipeline.stages import duplicates, scan
from dsc.pipeline.stages.dataset import Dataset, UnlabelledImages, assemble_dataset
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.pipeline.stages.gram import Grams
from dsc.runtime.job import Job
from dsc.types import Array
lazy from dsc.classifiers.self_training import self_train

CAPTION = "Learning from unlabelled images"
MAX_UNLABELLED = 4000  # larger sets are sampled: the time is cubic in the total image count
MAX_LABELLED = MAX_TUNING_SAMPLES


def validate_self_training(config: PipelineConfig, train_count: int) -> None:
    """Raise InputError if the method or `train_count` does not support self-training."""
    if not isinstance(config.classifier, AutoTunedRidge):
        raise InputError("--unlabelled needs a self-tuned method, such as 'residual' or 'dinov2'.")
    if config.classifier.joint == "always":
        raise InputError("--unlabelled trains a ridge, and cannot go with joint=always.")
    if train_count > MAX_LABELLED:
        raise InputError(
            f"--unlabelled takes at most {MAX_LABELLED:,} labelled training images, and there "
            f"are {train_count:,}. Leave it out."
        )


def add_unlabelled_images(job: Job, dataset: Dataset, manifest: Manifest | None) -> Dataset:
    """Add the readable images of `manifest`, except those whose pixels repeat another image's."""
    if manifest is None:
        return dataset
    labelled_count = len(dataset)
    scans = scan.scan_images(job, dataset.sources + manifest.paths)
    unlabelled_dataset = assemble_dataset(
        manifest, scans.drop_first(labelled_count), dataset.band_count
    )
    for warning in (
        *manifest.notes,
        *(f"Skipped {path}: {reason}." for path, reason in unlabelled_dataset.skipped),
    ):
        job.show_warning(warning)
    combined = assemble_dataset(
        Manifest(dataset.sources + manifest.paths, dataset.records + manifest.records),
        scans,
        dataset.band_count,
    )
    # Without labels, mirrored and rotated images are near-duplicates too.
    clusters = duplicates.find_duplicate_clusters(
        job, scans, combined.positions, np.zeros(len(combined), int)
    )
    combined = replace(combined, cluster_ids=clusters)
    labelled_rows = np.argsort(combined.positions)[:labelled_count]
    unlabelled_rows = np.flatnonzero(combined.positions >= labelled_count)
    unlabelled_rows = unlabelled_rows[find_first_indices(combined.pixel_ids[unlabelled_rows])]
    if duplicate_count := np.isin(clusters[unlabelled_rows], clusters[labelled_rows]).sum():
        report = job.show_warning if duplicate_count == len(unlabelled_rows) else job.show_info
        report(
            f"{duplicate_count:,} of {len(unlabelled_rows):,} unlabelled images are among the "
            "labelled ones, or near-duplicates of them. Identical images are not used, and a "
            "near-duplicate is not used in a split that tests its original."
        )
    unlabelled_rows = unlabelled_rows[
        ~np.isin(combined.pixel_ids[unlabelled_rows], combined.pixel_ids[labelled_rows])
    ]
    if not len(unlabelled_rows):
        return dataset
    rows = np.concatenate([labelled_rows, unlabelled_rows])
    sources, keys = (
        [values[row] for row in unlabelled_rows] for values in (combined.sources, combined.keys)
    )
    return replace(
        dataset, unlabelled=UnlabelledImages(sources, keys, clusters[rows], combined.groups[rows])
    )


def train_semi_supervised(
    classifier: AutoTunedRidge,
    grams: Grams,
    rows: Array,
    labels: Array,
    unlabelled: Array,
    seed: int,
    clusters: Array | None = None,
    joint_clusters: Array | None = None,
    groups: Array | None = None,
) -> linear.TrainedHead:
    """Tune on the labelled `rows`, and self-train with the in-distribution `unlabelled` rows.

    The dual is over `rows`, then `unlabelled`, with zero coefficients for the excluded rows.
    `clusters` has the near-duplicate cluster ids of `rows`, and `joint_clusters` those of both.
    `groups` has the group ids of `rows`, for tuning.
    """
    ridge_only = replace(classifier, joint="never")
    tuned, weights = ridge_only.tune_hyperparameters(
        grams, rows, labels, seed, clusters, groups=groups
    )
    assert isinstance(tuned, BalancedRidge)
    all_rows = np.concatenate([rows, unlabelled])
    kernel = grams.compute_weighted_gram(all_rows, all_rows, weights)
    selected = select_in_distribution(kernel, len(rows), joint_clusters)
    indices = np.concatenate([np.arange(len(rows)), selected])
    kernel = extract_submatrix(kernel, indices, indices)
    if len(selected):
        with grams.runner.open_stage(CAPTION):
            dual = self_train(kernel, labels, tuned.ridge, tuned.sharpening, seed)
        if held_out := dual.held_out:
            correction = fit_correction(held_out.scores, labels[held_out.rows], np.bincount(labels))
            dual = correction.apply_to_dual(dual)
        trained = linear.TrainedHead(tuned, weights, dual)
    else:
        grams.runner.warn(
            "The unlabelled images are not used: their distribution differs from that of the "
            "labelled images, so they could lower the accuracy. Label some of them instead."
        )
        trained = linear.train_head(classifier, grams, rows, labels, seed, clusters, groups)
    coefficients = np.zeros((len(all_rows), labels.max() + 1), trained.dual.coefficients.dtype)
    coefficients[indices] = trained.dual.coefficients
    return trained._replace(dual=trained.dual._replace(coefficients=coefficients))


def estimate_resources(spec: FeatureSpec, workload: WorkloadSize) -> list[ResourceEstimate]:
    """Estimate `train_semi_supervised`, including its Gram matrix."""
    if not workload.unlabelled_count:
        return []
    row_count = workload.train_count + workload.unlabelled_count
    seconds = row_count**2 * spec.length / 5e11 + row_count**3 / 2e10
    return [ResourceEstimate(CAPTION, 5 * 4 * row_count**2, 0, 0, workload.problem_count * seconds)]
