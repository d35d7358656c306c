"""Windows and georeferencing of scenes agree with GDAL."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.transform import Affine

from dsc.datasets.listing import find_images
from dsc.datasets.sources import read_source
from dsc.imaging.georeferencing import read_georeference
from dsc.imaging.tiles import windows
from dsc.imaging.tiles.windows import open_window_reader
from tests.scenes import CRS, TRANSFORM, write_raster

VALUES = np.random.default_rng(0).integers(1, 5000, (40, 50, 5), dtype=np.uint16)
VALUES[3:9, 10:20], VALUES[20, :, 4] = 0, 0


def fill_nodata(raster):
    return np.where(raster.get_nodata_mask(), -1, raster.values.astype(int, casting="unsafe"))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("kind", ["GTiff", "HFA", "ENVI", "VRT", "channels"])
def test_windows_have_the_values_and_nodata_of_the_file(tmp_path, kind, monkeypatch):
    if kind == "channels":
        for band in range(5):
            write_raster(tmp_path / f"b{band}.tif", VALUES[..., band], nodata=0)
        path = f"{tmp_path}/b{{0|1|2|3|4}}.tif"
    else:
        path = str(tmp_path / {"GTiff": "a.tif", "HFA": "a.img"}.get(kind, "a.dat"))
        rasterio.shutil.copy(write_raster(tmp_path / "x.tif", VALUES, nodata=0), path, kind)
    expected = np.where(VALUES, VALUES.astype(int), -1)
    assert list(find_images([path])) == [path]
    np.testing.assert_array_equal(fill_nodata(read_source(path).open_image()), expected)
    monkeypatch.setattr(windows, "_MAX_STRIP_VALUES", 4000)
    with open_window_reader(path) as image:
        window = image.read_padded(slice(-45, 25), slice(8, 53))
        strips = [fill_nodata(raster) for _, raster in image.iterate_strips()]
    padded = np.pad(expected, ((45, 0), (0, 3), (0, 0)), "symmetric")
    np.testing.assert_array_equal(fill_nodata(window), padded[:70, 8:])
    assert len(strips) == 3
    np.testing.assert_array_equal(np.concatenate(strips), expected)
    georeference = read_georeference(path)
    np.testing.assert_allclose(georeference.transform.ravel(), TRANSFORM)
    assert rasterio.CRS.from_user_input(georeference.read_crs()) == CRS


def test_large_jpeg_2000_is_read_by_window(tmp_path, monkeypatch):
    profile = {"reversible": "yes", "quality": 100, "blockxsize": 32, "blockysize": 32}
    path = write_raster(tmp_path / "a.jp2", VALUES[..., 0], "JP2OpenJPEG", **profile)
    monkeypatch.setattr(windows, "_MAX_WHOLE_JPEG2000_PIXELS", 100)
    with open_window_reader(path) as image:
        assert image.extent.segment == (32, 32)
        window = image.read(slice(30, 40), slice(5, 45))
    np.testing.assert_array_equal(window.values, VALUES[30:, 5:45, :1])
    assert read_georeference(path).epsg_code == 32617


@pytest.mark.parametrize("transform", [TRANSFORM, TRANSFORM @ Affine.rotation(30)])
@pytest.mark.parametrize("raster_type", ["Area", "Point"])
def test_transform_matches_gdal(tmp_path, transform, raster_type):
    path = write_raster(tmp_path / "a.tif", VALUES, transform=transform)
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(AREA_OR_POINT=raster_type)
    with rasterio.open(path) as dataset:
        expected = dataset.transform
    np.testing.assert_allclose(
        read_georeference(path).transform.ravel(), expected, atol=1e-6, rtol=0
    )


def test_world_file_is_read(tmp_path):
    Image.new("L", (4, 4)).save(path := str(tmp_path / "a.png"))
    assert read_georeference(path).transform is None
    (tmp_path / "a.pgw").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    np.testing.assert_array_equal(read_georeference(path).transform.ravel(), TRANSFORM)
