"""The cases of `tests/test_versions.py` for anomaly detection."""

from types import SimpleNamespace

import numpy as np

from dsc.anomaly.channels import AnomalyChannel, compute_residual_maps
from dsc.anomaly.dictionary import PatchDictionary, learn_dictionaries
from dsc.anomaly.fusion import pool_maps
from dsc.datasets.sources import read_source
from dsc.features.descriptors.root_gradients import RootGradients
from dsc.imaging.normalization import IntensityNormalizer
from dsc.model.anomaly import AnomalySpec
from dsc.pipeline.anomaly.residuals import CrossFitting


def build_anomaly_cases(image):
    """Map each case name to its class and a function that computes its output for `image`."""
    channel = AnomalyChannel(RootGradients(4, 4))

    def learn_dictionary():
        values = channel.sample_patches(image, 60, np.random.default_rng(0))
        # Every patch becomes an atom, so that rounding cannot change the selection.
        return learn_dictionaries(values, [np.arange(60) < 50], None, 8, 64)[0]

    def compute_pooled_residuals():
        return pool_maps(compute_residual_maps(image[::-1], [channel], [learn_dictionary()]))

    def compute_folds():
        dataset = SimpleNamespace(groups=np.arange(400) // 3)
        return CrossFitting.from_rows(dataset, np.arange(390), 0).folds

    spec = AnomalySpec((channel,), IntensityNormalizer(), 1, True)
    return {
        "RootGradients": (RootGradients, lambda: RootGradients()(image).values),
        "PatchDictionary": (PatchDictionary, lambda: learn_dictionary().typical_residuals),
        "AnomalyChannel": (AnomalyChannel, compute_pooled_residuals),
        "AnomalySpec": (AnomalySpec, lambda: spec.decode_image(read_source(image))[0]),
        "CrossFitting": (CrossFitting, compute_folds),
    }
