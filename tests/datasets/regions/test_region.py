"""Run-length encoded regions agree with dense masks, SciPy's labelling and GDAL's rasterizer."""

import numpy as np
import pytest
from rasterio.features import rasterize
from scipy import ndimage

from dsc.datasets.region import Region, encode_runs, resolve_overlaps
from dsc.datasets.regions.masks import MaskRuns, split_mask
from dsc.datasets.regions.shapes import Shape, rasterize_shapes

HEIGHT, WIDTH = 23, 31
WHOLE_IMAGE = slice(0, HEIGHT), slice(0, WIDTH)


def test_region_matches_its_mask():
    mask = np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.6
    mask[:2], mask[:, -3:] = False, False
    region = Region.from_mask(mask)
    assert region.pixel_count == mask.sum()
    assert region.bounds == (slice(2, HEIGHT), slice(0, WIDTH - 3))
    np.testing.assert_array_equal(region.locate_pixels(np.arange(mask.sum())), np.nonzero(mask))
    window = region.rasterize(slice(-4, 10), slice(20, 40))
    np.testing.assert_array_equal(window, np.pad(mask, 10)[6:20, 30:50])


@pytest.mark.parametrize("seed", range(10))
def test_polygon_with_a_hole_matches_gdal(seed):
    rng = np.random.default_rng(seed)
    rings = [rng.uniform(-8, 38, (7, 2)), rng.uniform(5, 20, (4, 2))]
    (region,) = resolve_overlaps(
        [rasterize_shapes([Shape("polygon", rings)], HEIGHT, WIDTH)], WIDTH
    )
    geometry = {"type": "Polygon", "coordinates": [[*map(tuple, r), tuple(r[0])] for r in rings]}
    np.testing.assert_array_equal(region.rasterize(*WHOLE_IMAGE), rasterize([geometry], (23, 31)))


def test_lines_and_points_take_the_pixels_that_contain_them():
    line = Shape("line", [np.array([(-5, 1.5), (3.5, 1.5), (3.5, 3.2)])])
    points = [Shape("point", [np.array([xy])]) for xy in ((7.9, 0), (-0.5, 2), (np.inf, 0))]
    (region,) = resolve_overlaps([rasterize_shapes([line, *points], HEIGHT, WIDTH)], WIDTH)
    assert region.runs.tolist() == [[0, 7, 8], [1, 0, 4], [2, 3, 4], [3, 3, 4]]


def test_smallest_region_takes_an_overlap():
    rng = np.random.default_rng(1)
    masks = [rng.random((HEIGHT, WIDTH)) < fraction for fraction in (0.5, 0.1, 1, 0, 0.8)]
    expected = np.zeros((HEIGHT, WIDTH), int)
    for index in (2, 4, 0, 1):
        expected[masks[index]] = index
    for index, region in enumerate(resolve_overlaps([*map(Region.from_mask, masks)], WIDTH)):
        np.testing.assert_array_equal(region.runs, Region.from_mask(expected == index).runs)


def test_mask_components_match_scipy():
    values = np.random.default_rng(2).integers(4, size=(HEIGHT, WIDTH))
    expected = set()
    for value in (1, 2, 3):
        components, count = ndimage.label(values == value, np.ones((3, 3)))
        expected |= {(str(value), (components == n).tobytes()) for n in range(1, count + 1)}
    annotations = split_mask(MaskRuns(*encode_runs(values)), WIDTH, None)
    assert {(a.label, a.region.rasterize(*WHOLE_IMAGE).tobytes()) for a in annotations} == expected
