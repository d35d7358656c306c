"""The commands of docs/maps.md run on a stand-in for their Landsat scene."""

import re
import shlex
from pathlib import Path

import numpy as np
import pyogrio
import rasterio

from tests.helpers import run_dsc
from tests.scenes import (
    CRS,
    TRANSFORM,
    create_feature,
    create_rectangle,
    write_geojson,
    write_raster,
)

PAGE = Path(__file__).parents[2] / "docs" / "maps.md"


def test_scene_is_mapped_from_band_files_and_a_shapefile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "nc").mkdir()
    expected = np.repeat([[1, 2]], 40, axis=1).repeat(60, axis=0)
    expected[:3] = 0
    for band, contrast in (10, 40), (20, -30):
        noise = np.random.default_rng(band).normal(0, 3, expected.shape)
        values = np.where(expected, 100 + contrast * expected + noise, -9999).astype(np.float32)
        write_raster(directory / f"lsat7_2000_{band}.tif", values, nodata=-9999)
    write_raster(directory / "strata.tif", expected.astype(np.uint8))
    features = [
        create_feature(create_rectangle(x, y, x + 6, y + 6, TRANSFORM), label=label)
        for x, label in ((10, "forest"), (60, "water"))
        for y in (5, 50)
    ]
    metadata, _, *data = pyogrio.raw.read(write_geojson(tmp_path / "a.geojson", features, CRS))
    layer = directory / "landsat96_polygons.shp"
    pyogrio.raw.write(layer, *data, metadata["fields"], crs=CRS, geometry_type="Polygon")
    for command in re.findall(r"^dsc (.*)", PAGE.read_text(), re.M)[:2]:
        run_dsc(*shlex.split(command))
    with rasterio.open("maps/lsat7_2000.tif") as dataset:
        assert (dataset.crs, dataset.transform) == (CRS, TRANSFORM)
        assert dataset.tags(1) == {"CLASS_1": "forest", "CLASS_2": "water"}
        is_far_from_border = abs(np.arange(80) - 40) > 4
        np.testing.assert_array_equal(
            dataset.read(1)[:, is_far_from_border], expected[:, is_far_from_border]
        )
    assert "<bdi>water</bdi>" in Path("map.html").read_text()
