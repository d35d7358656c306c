from functools import partial

import cv2
import numpy as np
import pytest

from dsc.ood import image_statistics


@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (8, 8), (61, 47, 3)])
def test_statistics_equal_those_with_opencv_block_means(shape, monkeypatch):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    actual = image_statistics.compute_image_statistics(image)
    resize = partial(cv2.resize, interpolation=cv2.INTER_AREA)
    monkeypatch.setattr(
        image_statistics, "_compute_block_means", lambda values, size: resize(values, (size, size))
    )
    np.testing.assert_allclose(actual, image_statistics.compute_image_statistics(image), atol=1e-4)
