"""GDAL reads from a map what was written, and a failed write changes nothing."""

from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio

from dsc.imaging.maps import MapBlock, encode_class_bands, get_class_colours, write_map
from tests.scenes import TRANSFORM, write_raster

SHAPE = 301, 603
CUSTOM_CRS = "+proj=lcc +lat_0=33.75 +lon_0=-79 +lat_1=36.1 +lat_2=34.3 +x_0=609601 +ellps=GRS80"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    path = tmp_path_factory.mktemp("scene") / "scene.tif"
    return write_raster(path, np.zeros(SHAPE, np.uint8), crs=CUSTOM_CRS)


@pytest.mark.parametrize("class_count", [3, 300])
def test_class_map_in_gdal(scene, tmp_path, class_count):
    classes = ['<a & "b">', "forêt &amp; 森", *map(str, range(2, class_count))]
    rng = np.random.default_rng(0)
    bands = rng.integers(1, (class_count + 1, 101), (*SHAPE, 2))
    bands[256:, :256] = 0  # in no block
    blocks = MapBlock(256, 0, bands[:, 256:]), MapBlock(0, 0, bands[:256, :256])
    write_map(path := str(tmp_path / "map.tif"), scene, iter(blocks), classes)
    with rasterio.open(path) as dataset, rasterio.open(scene) as source:
        np.testing.assert_array_equal(np.moveaxis(dataset.read(), 0, 2), bands)
        assert (dataset.crs, dataset.transform, dataset.nodata) == (source.crs, TRANSFORM, 0)
        assert (dataset.descriptions, dataset.overviews(1)) == (("class", "score"), [2, 4])
        assert (dataset.block_shapes[0], dataset.compression.name) == ((256, 256), "deflate")
        assert [dataset.tags(1)[f"CLASS_{n + 1}"] for n in range(class_count)] == classes
        colours = [dataset.colormap(1)[n + 1][:3] for n in range(class_count)]
    np.testing.assert_array_equal(colours, get_class_colours(class_count))
    with rasterio.open(path, overview_level=1) as overview:
        np.testing.assert_array_equal(overview.read(1), bands[::4, ::4, 0])
    entries = ElementTree.parse(tmp_path / "map.qml").iter("paletteEntry")
    assert [(entry.get("label"), entry.get("color")) for entry in entries] == [
        (name, f"#{bytes(colour).hex()}") for name, colour in zip(classes, colours, strict=True)
    ]


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_score_map_of_an_array(tmp_path):
    scores = np.random.default_rng(0).random(SHAPE, np.float32)
    scores[5] = np.nan
    write_map(path := str(tmp_path / "map.tif"), np.zeros(SHAPE), [MapBlock(0, 0, scores)])
    with rasterio.open(path) as dataset:
        np.testing.assert_array_equal(dataset.read(), scores[None])
        assert dataset.crs is None and np.isnan(dataset.nodata)


def test_failed_write_keeps_the_old_map_and_an_edited_style_is_kept(scene, tmp_path):
    (style := tmp_path / "map.qml").write_text("edited")
    write_map(str(path := tmp_path / "map.tif"), scene, [], ["a", "b"])
    content = path.read_bytes()
    with pytest.raises(ValueError, match="not whole tiles"):
        write_map(str(path), scene, [MapBlock(0, 0, np.ones((256, 100, 2)))], ["a", "b"])
    assert (path.read_bytes(), style.read_text()) == (content, "edited")
    assert sorted(tmp_path.iterdir()) == [style, path]


def test_only_nodata_is_zero_in_the_class_bands():
    probabilities = np.full((1, 3, 400), 1 / 400)
    probabilities[0, 1, 299] = 0.876
    bands = encode_class_bands(probabilities, np.array([[False, False, True]]))
    assert bands.tolist() == [[[1, 1], [300, 88], [0, 0]]]


def test_colours_are_distinct_and_independent_of_the_class_count():
    colours = get_class_colours(5000)
    assert len(np.unique(colours, axis=0)) == 5000
    np.testing.assert_array_equal(get_class_colours(20), colours[:20])
