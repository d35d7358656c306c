from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import dsc
from dsc.features.descriptors.brightness import BrightnessHistogram
from dsc.model.extractor import FeatureExtractor, FeatureSpec
from dsc.model.pruning import PrunedExtractor
from tests.helpers import list_paths_and_labels

SMALL_DICTIONARY = {"atoms": 16}


@dataclass(frozen=True)
class FailingDescriptor(BrightnessHistogram):
    def __call__(self, image):
        raise AssertionError("An unused descriptor was called.")


def test_model_omits_zero_weight_blocks_and_preserves_scores(textures):
    paths, labels = list_paths_and_labels(textures)
    images = [np.dstack([np.asarray(Image.open(path).convert("L"))] * 3) for path in paths[::3]]
    images = [image // np.uint8([1, 2, 3]) for image in images]  # adds colour
    classifier = dsc.ImageClassifier("residual", SMALL_DICTIONARY | {"turns": "always"})
    model = classifier.fit(images, labels[::3]).model_
    full, pruned = model.extractor.extract_batch(images[::4]), model.extract_features(images[::4])
    weights = model.summary["weights"]
    assert weights["upright colour means 2x2"] == weights["upright shape means 3x3"] == 0
    is_weighted = np.repeat([*weights.values()], model.extractor.spec.layout.lengths) > 0
    np.testing.assert_array_equal(pruned, full * is_weighted)
    np.testing.assert_array_equal(*map(model.scorer.compute_scores, (pruned, full)))
    np.testing.assert_array_equal(*map(model.ood_detector.sketcher, (pruned, full)))


@pytest.mark.parametrize("is_used", [False, True])
def test_unused_global_descriptor_is_not_called(is_used):
    spec = FeatureSpec(global_descriptors=(FailingDescriptor(), BrightnessHistogram()))
    image = np.arange(256, dtype=np.uint8).reshape(16, 16)
    extractor = PrunedExtractor(FeatureExtractor(spec), np.array([False, is_used]))
    expected = np.concatenate([np.zeros(16), is_used * BrightnessHistogram()(image)])
    np.testing.assert_allclose(extractor.extract_batch([image])[0], expected, atol=1e-3)
