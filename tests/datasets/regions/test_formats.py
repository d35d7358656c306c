"""Each format of `--regions` labels the expected pixels, and bad input names its cause."""

import json
import shutil
import sys

import cv2
import numpy as np
import pyogrio
import pytest
from PIL import Image
from rasterio.transform import Affine
from rasterio.warp import transform_geom

from dsc.datasets.regions.listing import list_regions
from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError
from tests.scenes import (
    CRS,
    TRANSFORM,
    create_feature,
    create_rectangle,
    write_geojson,
    write_raster,
)

SHAPE = 30, 40
BOXES = {"forest": (2, 3, 12, 9), "water": (20, 10, 38, 28)}  # left, top, right, bottom
PIXELS = np.random.default_rng(0).integers(256, size=(*SHAPE, 3), dtype=np.uint8)


def draw_boxes(first="forest", second="water", fill=""):
    values = np.full((*SHAPE, *np.shape(fill)), fill, object if isinstance(fill, str) else np.uint8)
    for (left, top, right, bottom), value in zip(BOXES.values(), (first, second), strict=True):
        values[top:bottom, left:right] = value
    return values


def create_features(transform=TRANSFORM):
    return [
        create_feature(create_rectangle(*box, transform), id=index, cover=name)
        for index, (name, box) in enumerate(BOXES.items())
    ]


def read_labels(images, regions, unmarked="unlabelled", **options):
    """Return the label of each pixel, for each image that has regions."""
    manifest = list_regions(images, regions, unmarked, InputOptions(**options))
    labels = {}
    for path, label, region in zip(manifest.paths, manifest.labels, manifest.regions, strict=True):
        image = labels.setdefault(str(path), np.full(SHAPE, "", object))
        mask = region.rasterize(slice(0, SHAPE[0]), slice(0, SHAPE[1]))
        assert mask.any() and not any(image[mask])
        image[mask] = label
    return [image.tolist() for image in labels.values()]


def save_image(path, pixels=PIXELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


@pytest.fixture
def photo(tmp_path):
    return save_image(tmp_path / "images" / "a.png")


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", PIXELS)


@pytest.mark.parametrize("kind", ["grey", "palette", "colour", "transparent", "geotiff"])
def test_mask_values_are_labels(photo, tmp_path, kind):
    path, expected = tmp_path / "mask.png", draw_boxes("1", "7")
    if kind == "geotiff":
        values = np.where(draw_boxes(1, 7, 0), draw_boxes(1, 7, 0), np.float32(-9999))
        path = write_raster(tmp_path / "mask.tif", values, nodata=-9999)
    elif kind in ("grey", "palette"):
        mask = Image.fromarray(draw_boxes(1, 7, 0))
        if kind == "palette":
            mask.putpalette(PIXELS.ravel()[:768].tolist())
        mask.save(path)
    else:
        fill = (0, 0, 0, 255) if kind == "colour" else (255, 255, 255, 0)
        save_image(path, draw_boxes((0, 128, 0, 255), (0, 0, 255, 255), fill))
        expected = draw_boxes("#008000", "#0000ff")
    assert read_labels(photo, path) == [expected.tolist()]


def test_mask_arrays_and_missing_label():
    labels = read_labels([PIXELS], [draw_boxes(1, 255, 0)], "background", missing_label="255")
    assert labels == [draw_boxes("1", "", "background").tolist()]


def test_antialiased_mask_is_thresholded_only_if_binary():
    soft = cv2.GaussianBlur(draw_boxes(255, 255, 0), (0, 0), 0.8)
    assert read_labels([PIXELS], [soft], None) == [
        np.where(soft > 127, "255", "background").tolist()
    ]
    with pytest.raises(InputError, match="without anti-aliasing"):
        read_labels([PIXELS], [cv2.GaussianBlur(draw_boxes(255, 100, 0), (0, 0), 0.8)])


@pytest.mark.parametrize("mask_name", ["masks/x/a.png", "masks/x/a_mask.png", "images/x/a.png"])
def test_masks_pair_with_images_by_relative_path(tmp_path, mask_name):
    for name in ("x/a.jpg", "y/a.jpg"):
        save_image(tmp_path / "images" / name)
    directory = save_image(tmp_path / mask_name, draw_boxes(1, 2, 0)).parents[1]
    assert read_labels(tmp_path / "images", directory) == [draw_boxes("1", "2").tolist()]
    assert read_labels(tmp_path / "images", directory, "background") == [
        draw_boxes("1", "2", "background").tolist(),
        np.full(SHAPE, "background").tolist(),
    ]
    manifest = list_regions(
        tmp_path / "images", directory, "background", InputOptions(pattern="{group}/*")
    )
    assert [record.group for record in manifest.records] == ["x", "x", "x", "y"]
    assert "as background 1 image" in manifest.notes[0]


def test_held_out_splits_are_not_trained_on(tmp_path):
    for split in ("train", "val"):
        save_image(tmp_path / "images" / split / "a.png")
        save_image(tmp_path / "masks" / split / "a.png", draw_boxes(1, 1, 0))
    for is_test, split in (False, "train"), (True, "val"):
        manifest = list_regions(tmp_path / "images", tmp_path / "masks", is_test=is_test)
        assert set(manifest.paths) == {str(tmp_path / "images" / split / "a.png")}


def test_unmarked_is_required_only_where_unclear(photo, tmp_path):
    def read(*names):
        features = [
            create_feature(create_rectangle(*box), label=name)
            for box, name in zip(BOXES.values(), names, strict=True)
        ]
        return read_labels(photo, write_geojson(tmp_path / "a.geojson", features), None)[0]

    assert read("crack", "crack") == draw_boxes("crack", "crack", "background").tolist()
    assert read("crack", None) == draw_boxes("crack", "", "background").tolist()
    assert read("crack", "Background") == draw_boxes("crack", "Background").tolist()
    with pytest.raises(InputError, match=r"68\.0% .* --unmarked background"):
        read("crack", "dent")


@pytest.mark.parametrize(
    "geometry",
    [
        {"bbox": [2, 3, 10, 6], "segmentation": []},
        {
            "bbox": [0, 0, 1, 1],
            "segmentation": [[2, 3, 8, 3, 8, 9, 2, 9], [7, 3, 12, 3, 12, 9, 7, 9]],
        },
        {"segmentation": {"size": SHAPE, "counts": [63, *[6, 24] * 9, 6, 861]}},
        {"segmentation": {"size": SHAPE, "counts": "o16h000000000000000000Uj0"}},  # by pycocotools
    ],
)
def test_coco_geometries(photo, tmp_path, geometry):
    save_image(photo.with_name("empty.png")), save_image(photo.with_name("unlisted.png"))
    document = {
        "images": [
            {"id": 4, "file_name": "C:\\export\\a.png", "width": 40, "height": 30},
            {"id": 5, "file_name": "empty.png"},
        ],
        "categories": [{"id": 0, "name": "water"}, {"id": 9, "name": "forest"}],
        "annotations": [
            {"image_id": 4, "category_id": 9} | geometry,
            {"image_id": 4, "category_id": 0, "bbox": [20, 10, 18, 18]},
        ],
    }
    (path := tmp_path / "coco.json").write_text(json.dumps(document))
    expected = [draw_boxes(fill="background").tolist(), np.full(SHAPE, "background").tolist()]
    assert read_labels(photo.parent, path, "background") == expected
    regions = list_regions(photo.parent, path, "unlabelled").regions
    assert [region.is_box for region in regions] == [not geometry["segmentation"], True]
    save_image(photo, PIXELS[:20])
    with pytest.raises(InputError, match=r"annotates 40×30 pixels, but .* has 40×20"):
        read_labels(photo.parent, path)


def test_qupath_export_is_in_pixels_even_on_a_geotiff(scene, tmp_path):
    classes = {"name": "Tumor", "color": [200, 0, 0]}, {"names": ["Stroma", "Positive"]}
    features = [
        create_feature(create_rectangle(*box), objectType="annotation", name="x", classification=c)
        for box, c in zip(BOXES.values(), classes, strict=True)
    ]
    features.append(create_feature(create_rectangle(0, 0, 40, 30), objectType="annotation"))
    (path := tmp_path / "a.geojson").write_text(json.dumps(features), "utf-8-sig")
    assert read_labels(scene, path) == [draw_boxes("Tumor", "Stroma: Positive").tolist()]


def test_qgis_layer_on_an_image_without_georeferencing(photo, tmp_path):
    (tmp_path / "layers").mkdir()
    write_geojson(tmp_path / "layers" / "a.geojson", create_features(Affine.scale(1, -1)), "CRS84")
    assert read_labels(photo.parent, tmp_path / "layers") == [draw_boxes().tolist()]


def test_geojson_in_the_system_of_its_image_needs_no_extra(scene, tmp_path, monkeypatch):
    path = write_geojson(tmp_path / "a.geojson", create_features(), "urn:ogc:def:crs:EPSG::32617")
    for name in ("rasterio", "rasterio.warp", "pyogrio"):
        monkeypatch.setitem(sys.modules, name, None)
    assert read_labels(scene, path) == [draw_boxes().tolist()]
    write_geojson(path, create_features(), "urn:ogc:def:crs:EPSG::32618")
    with pytest.raises(InputError, match="needs the geo extra"):
        read_labels(scene, path)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".shp", ".zip"])
def test_layers_are_reprojected(scene, tmp_path, crs, suffix):
    features = [
        f | {"geometry": transform_geom(CRS, crs, f["geometry"])} for f in create_features()
    ]
    path = write_geojson(tmp_path / "a.geojson", features, crs != "EPSG:4326" and crs)
    if suffix != ".geojson":
        metadata, _, geometries, columns = pyogrio.raw.read(path)
        (directory := tmp_path / "layer").mkdir()
        path = directory / f"a{suffix.replace('zip', 'shp')}"
        pyogrio.raw.write(
            path, geometries, columns, metadata["fields"], crs=crs, geometry_type="Polygon"
        )
        path = shutil.make_archive(directory, "zip", directory) if suffix == ".zip" else path
    assert read_labels(scene, path) == [draw_boxes().tolist()]


def test_band_files_join_and_a_shape_on_two_scenes_is_one_group(tmp_path):
    for band in (1, 2):
        write_raster(tmp_path / f"west_{band}.tif", PIXELS[..., band])
        shifted = TRANSFORM @ Affine.translation(30, 0)
        write_raster(tmp_path / f"east_{band}.tif", PIXELS[..., band], transform=shifted)
    path = write_geojson(tmp_path / "a.geojson", create_features(), CRS)
    manifest = list_regions(tmp_path, path, "unlabelled", InputOptions(pattern="*_{channel}.tif"))
    rows = zip(manifest.paths, manifest.records, manifest.regions, strict=True)
    assert [(path[-14:], r.suggested, r.group, region.pixel_count) for path, r, region in rows] == [
        ("east_{1|2}.tif", "water", "shape 2", 8 * 18),
        ("west_{1|2}.tif", "forest", "", 10 * 6),
        ("west_{1|2}.tif", "water", "shape 2", 18 * 18),
    ]
    with pytest.raises(InputError, match=r"--pattern '\{?.*\{channel\}"):
        list_regions(tmp_path, path, "unlabelled")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("{", {}, "is malformed"),
        ('{"a": 1}', {}, "neither GeoJSON nor COCO"),
        ([create_feature({"type": "Polygon", "coordinates": [[1]]})], {}, "is malformed"),
        ([create_feature(None, a=1, b=2)], {}, "--label-column one of 'a', 'b'"),
        (create_features(), {"label_column": "kind"}, "'kind' is not an attribute"),
        (create_features(Affine.translation(4e5, 4e6)), {}, "span the columns -10,000 to -9,996"),
        (create_features()[:1], {}, "1 region of 1 class"),
    ],
)
def test_bad_layer_is_refused(scene, tmp_path, content, options, message):
    path = tmp_path / "a.geojson"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_labels(scene, path, **options)


@pytest.mark.parametrize(
    ("values", "shift", "message"),
    [
        (np.ones((30, 39), np.uint8), 0, "has 39×30 pixels"),
        (np.full(SHAPE, 0.5), 0, "values are integers"),
        (np.ones(SHAPE, np.uint8), 3, "3.0 pixels from"),
    ],
)
def test_bad_mask_is_refused(scene, tmp_path, values, shift, message):
    transform = TRANSFORM @ Affine.translation(shift, 0)
    with pytest.raises(InputError, match=message):
        read_labels(scene, write_raster(tmp_path / "mask.tif", values, transform=transform))
