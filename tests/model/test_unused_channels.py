import numpy as np
import pytest
from PIL import Image

import dsc
from tests.helpers import list_paths_and_labels

SMALL_DICTIONARY = {"atoms": 16}


@pytest.mark.parametrize(("turns", "skipped_count"), [("always", 2), ("never", 0)])
def test_skipping_zero_weight_channels_preserves_scores(turns, skipped_count, textures):
    model = (
        dsc.ImageClassifier("residual", SMALL_DICTIONARY | {"turns": turns}).fit(textures).model_
    )
    images = [np.asarray(Image.open(path)) for path in list_paths_and_labels(textures)[0][::9]]
    full_features, pruned_features = (
        model.extractor.extract_batch(images),
        model.extract_features(images),
    )
    lengths = [
        sum(length for _, length in channel.parts) for channel in model.extractor.spec.channels
    ]
    assert (
        sum(not block.any() for block in np.split(pruned_features, np.cumsum(lengths), 1))
        == skipped_count
    )
    np.testing.assert_array_equal(
        model.scorer.compute_scores(pruned_features), model.scorer.compute_scores(full_features)
    )
    np.testing.assert_array_equal(
        *map(model.ood_detector.sketcher, (pruned_features, full_features))
    )
