"""`dsc train --regions`: from labelled regions to a model that classifies every pixel."""

from functools import partial
from typing import Any

import numpy as np

from dsc.datasets.manifest import Manifest
from dsc.datasets.sources import iter_probe_paths
from dsc.errors import InputError
from dsc.features.dense.windows import WindowPooling
from dsc.model.model import Model
from dsc.model.pixel_scorer import PixelScorer
from dsc.pipeline.maps.blocks import TaskCache
from dsc.pipeline.regions import extraction, fitting
from dsc.pipeline.regions.dataset import RegionDataset
from dsc.pipeline.regions.negatives import MineNegatives, find_normal_peaks
from dsc.pipeline.regions.samples import SAMPLE_COUNT, assign_folds
from dsc.pipeline.regions.state import HeldOutFit, RegionSettings, RegionStage, RegionState
from dsc.pipeline.regions.validation import (
    create_window_set,
    cross_validate,
    list_blocks,
    summarize_held_out,
)
from dsc.pipeline.stage import Pipeline, State
from dsc.pipeline.stages.dataset import create_placeholder_dataset
from dsc.pipeline.stages.estimate import ResourceEstimate, WorkloadSize
from dsc.runtime.job import Job
from dsc.storage.urls import format_truncated_list

METHOD_NAME = "regions"
WINDOW_SIZES = (16, 32, 64, 128)
DEFAULT_WINDOW_SIZE = 32  # if nothing can be held out
SELECTION_STEP_COUNT = 150  # of the networks that compare the window sizes
CROP_COUNT, _MAX_SURVEYED_AREAS = 512, 64
READING_CAPTION, _FITTING_CAPTION = "Describing the regions", "Training"
_WORKER_BYTES = 450_000_000  # a decoded area, and the tables and pixel features of one block


def build_region_pipeline(settings: RegionSettings) -> Pipeline:
    """Return the stages that produce `state.model` from a manifest of regions."""
    stages = SampleRegions, LearnTextures, DescribeSamples, SelectWindow, MineNegatives, FitNetworks
    return Pipeline(METHOD_NAME, [stage(settings) for stage in stages])


class SampleRegions(RegionStage):
    """Draw labelled pixels from the regions, and read the sizes of their images."""

    def run(self, job: Job, state: State) -> None:
        manifest = state.inputs.manifest
        for warning in manifest.notes:
            job.show_warning(warning)
        if job.cluster_config.is_remote:
            job.register_inputs(iter_probe_paths(manifest.paths))
        state.regions = regions = RegionState()
        regions.dataset = RegionDataset.from_manifest(
            manifest, self.settings.normal_label, job.seed
        )
        sources = [scene.source for scene in regions.dataset.scenes]
        state.images = create_placeholder_dataset(
            Manifest.from_labels(sources, regions.dataset.classes[:1] * len(sources))
        )
        regions.cache = TaskCache(job, regions.dataset.pixel_count)


class LearnTextures(RegionStage):
    """Fit the intensity ranges and the dictionaries, on crops around some of the samples."""

    def run(self, job: Job, state: State) -> None:
        dataset, rng = state.regions.dataset, np.random.default_rng(job.seed)
        indices = rng.permutation(len(dataset.samples))
        groups = dataset.group_by_area(indices)
        # Areas are in random order, with a preference for those that have many samples.
        groups = sorted(groups, key=lambda group: -len(group) * rng.random())[:_MAX_SURVEYED_AREAS]
        fraction = CROP_COUNT / sum(map(len, groups))
        tasks = [dataset.create_task(group[: int(fraction * len(group)) + 1]) for group in groups]
        with job.open_task_stage("Learning dictionaries") as executor:
            surveys = list(executor(extraction.survey_area, tasks))
            state.extractor = executor.submit(extraction.fit_extractor, surveys, job.seed).result()


class DescribeSamples(RegionStage):
    """Extract the features of the samples at every window size, and assign the folds."""

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        feature_bytes = 2 * SAMPLE_COUNT * 800 * len(WINDOW_SIZES)
        return [
            ResourceEstimate(READING_CAPTION, 2 * feature_bytes, _WORKER_BYTES, feature_bytes, 5)
        ]

    def run(self, job: Job, state: State) -> None:
        regions, size = state.regions, self.settings.window_size
        drawn, has_layout = regions.dataset, regions.dataset.normal_class is not None
        poolings = [WindowPooling(size, has_layout) for size in ([size] if size else WINDOW_SIZES)]
        with job.open_stage(READING_CAPTION, len(regions.dataset.samples), "pixels") as progress:
            regions.dataset, regions.features = regions.dataset.extract_features(
                regions.cache, state.extractor, poolings, partial(job.advance_stage, progress)
            )
        if nodata_fraction := 1 - len(regions.dataset.samples) / len(drawn.samples):
            job.show_info(f"{nodata_fraction:.1%} of the pixels drawn from regions have no data.")
        if empty_classes := drawn.find_absent_classes(regions.dataset.samples.labels):
            names = format_truncated_list(empty_classes, 10)
            message = f"The regions of {names} cover only pixels with no data"
            if len(drawn.classes) - len(empty_classes) < 2:
                raise InputError(f"{message}, and two classes or more are needed.")
            job.show_warning(f"{message}, so the model lacks those classes.")
            regions.dataset = regions.dataset.drop_absent_classes()
        dataset = regions.dataset
        regions.poolings = {pooling.size: pooling for pooling in poolings}
        regions.folds = assign_folds(dataset.samples, self.settings.fold_count, job.seed)


class SelectWindow(RegionStage):
    """Select the smallest window whose held-out loss is within a standard error of the best."""

    def run(self, job: Job, state: State) -> None:
        regions, size = state.regions, self.settings.window_size
        regions.window_folds = regions.folds.indices
        size = size or self._compare_sizes(job, regions)
        regions.windows = create_window_set(regions, size)
        regions.features = {"pixels": regions.features["pixels"]}

    def _compare_sizes(self, job: Job, regions: RegionState) -> int:
        fits: dict[int, HeldOutFit] = {}
        with job.open_stage("Selecting the window", len(WINDOW_SIZES), "sizes") as progress:
            for size in WINDOW_SIZES:
                windows = create_window_set(regions, size)
                fit = cross_validate(job, regions, windows, SELECTION_STEP_COUNT)
                # A larger window overlaps more held-out ones, and may leave a class untested.
                if fit is None or not all(
                    (fit.is_tested == f.is_tested).mean() > 0.8 for f in fits.values()
                ):
                    break
                fits[size] = fit
                job.advance_stage(progress)
        if not fits:
            return DEFAULT_WINDOW_SIZE
        is_tested = np.all([fit.is_tested for fit in fits.values()], axis=0)
        losses = np.array([fit.losses[is_tested] for fit in fits.values()])
        weights = regions.dataset.samples.select(is_tested).compute_balanced_weights()
        return list(fits)[
            fitting.select_smallest_adequate(losses, weights, regions.folds.units[is_tested])
        ]


class FitNetworks(RegionStage):
    """Cross-validate, fit on all samples, calibrate, and assemble the model."""

    def estimate(self, shape: WorkloadSize) -> list[ResourceEstimate]:
        feature_bytes = 2 * SAMPLE_COUNT * 800
        return [ResourceEstimate(_FITTING_CAPTION, 2 * feature_bytes, 2 * feature_bytes, 0, 6)]

    def run(self, job: Job, state: State) -> None:
        regions, dataset, windows = state.regions, state.regions.dataset, state.regions.windows
        assert windows.pooling
        with job.open_stage(_FITTING_CAPTION):
            regions.held_out = held_out = cross_validate(job, regions, windows)
            pixel_network, window_network = (
                part.fit_networks(job.map, settings, job.seed, [np.ones(len(part.labels), bool)])[0]
                for part, settings in list_blocks(regions, windows)
            )
        pixel_weight, window_weight = held_out.block_weights.tolist() if held_out else (0.5, 0.5)
        offsets, normal_peaks = np.zeros((len(dataset.classes), 1)), None
        summary: dict[str, Any] = {
            "images": len(dataset.scenes),
            "regions": len(state.inputs.manifest.paths),
            "features": regions.features["pixels"].shape[1] + windows.features.shape[1],
            "seed": job.seed,
            "window": windows.pooling.size,
            "stride": windows.pooling.default_stride,
            "weights": {"pixel": pixel_weight, "window": window_weight},
        }
        if held_out and dataset.normal_class is not None:
            offsets[dataset.normal_class] = fitting.fit_normal_offset(
                held_out.scores, dataset.samples, dataset.normal_class
            )
            regions.held_out = held_out = held_out._replace(scores=held_out.scores + offsets.T)
            normal_peaks = find_normal_peaks(
                job, state, held_out, self.settings.false_positive_rate
            )
        if held_out:
            summary["cross_validation"] = summarize_held_out(regions, held_out)
        else:
            job.show_warning(
                "No accuracy can be measured: label separate regions, two or more of each class."
            )
        scorer = PixelScorer(
            windows.pooling,
            window_network,
            window_weight,
            pixel_network.scale_scores(pixel_weight, offsets),
            dataset.normal_class,
            normal_peaks,
            self.settings.false_positive_rate,
        )
        state.model = Model(
            METHOD_NAME,
            {},
            dataset.classes,
            state.extractor,
            scorer,
            1.0,
            summary,
            dataset.hash_regions(),
        )
        regions.cache.discard_results()
