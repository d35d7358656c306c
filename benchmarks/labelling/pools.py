"""Pools of real images with known labels, and their features."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from dsc.api.inputs import list_images
from dsc.cache.feature_table import FeatureTable
from dsc.classifiers.dual import compute_balanced_quotas, rank_in_class
from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.extraction import extract_features
from dsc.pipeline.stages import scan
from dsc.pipeline.stages.dataset import assemble_dataset

POOL_SIZE = 3000
TEST_SIZE = 600
IMBALANCE_RATIO = 30
RARE_FRACTION = 0.005
DICTIONARY_IMAGE_COUNT = 256


class ImageSet(NamedTuple):
    table: FeatureTable
    labels: np.ndarray
    is_test: np.ndarray
    class_sizes: dict[str, np.ndarray]  # of the "even" and the "uneven" pool

    def draw_pool(self, class_sizes, rng):
        """Return shuffled rows with `class_sizes`, none of which is a test image."""
        rows = rng.permutation(np.flatnonzero(~self.is_test))
        return rng.permutation(
            rows[rank_in_class(self.labels[rows]) < class_sizes[self.labels[rows]]]
        )

    def get_rare_class_sizes(self, rare_class):
        """Return the class sizes of an even pool in which `rare_class` is `RARE_FRACTION`."""
        available = np.bincount(self.labels[~self.is_test])
        available[rare_class] = 0
        sizes = compute_balanced_quotas(available, POOL_SIZE)
        sizes[rare_class] = round(RARE_FRACTION * sizes.sum())
        return sizes


def compute_uneven_sizes(available):
    """Return geometric class sizes from `IMBALANCE_RATIO` to 1, which fill a pool.

    If the classes are too small for that, the sizes rise faster, and stop at `available`.
    """
    exponents = np.argsort(np.argsort(available, kind="stable")) / (len(available) - 1)
    smallest = min(
        POOL_SIZE / np.sum(IMBALANCE_RATIO**exponents), available.max() / IMBALANCE_RATIO
    )
    for steepness in np.arange(1, 20, 0.05):
        sizes = np.minimum(
            np.ceil(smallest * IMBALANCE_RATIO ** (steepness * exponents)), available
        ).astype(int)
        if sizes.sum() >= POOL_SIZE:
            break
    return sizes


def load_image_set(job, directory):
    """Code enough images of `directory` for every pool. An image's class is its parent's name."""
    rng = np.random.default_rng(0)
    paths = rng.permutation(sorted(map(str, Path(directory).rglob("*.*[gG]"))))
    labels = np.unique([Path(path).parent.name for path in paths], return_inverse=True)[1]
    class_count = labels.max() + 1
    test_size = TEST_SIZE // class_count
    available = np.bincount(labels) - test_size
    class_sizes = {
        "even": compute_balanced_quotas(available, POOL_SIZE + class_count),
        "uneven": compute_uneven_sizes(available),
    }
    needed = np.maximum(
        class_sizes["uneven"],
        compute_balanced_quotas(
            available, POOL_SIZE * class_count // (class_count - 1) + 4 * class_count
        ),
    )
    ranks = rank_in_class(labels)
    used = np.flatnonzero(ranks < test_size + needed[labels])
    manifest = list_images(paths[used].tolist(), [0] * len(used))
    dataset = assemble_dataset(manifest, scan.scan_images(job, manifest.paths))
    used = used[dataset.positions]
    is_test = ranks[used] < test_size
    dictionary_rows = np.flatnonzero(~is_test)[:DICTIONARY_IMAGE_COUNT]  # rows are in hash order
    _, grams = extract_features(job, PipelineConfig.from_settings(), dataset, dictionary_rows)
    return ImageSet(grams.table, labels[used], is_test, class_sizes)
