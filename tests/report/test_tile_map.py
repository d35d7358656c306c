"""The report draws each class at its position, in its colour, and can show it alone."""

from copy import copy

import numpy as np
import pytest
from PIL import Image

import dsc
from dsc.api.options import RunOptions
from dsc.api.session import open_job
from dsc.imaging.maps import MapBlock, get_class_colours, write_map
from dsc.report.pages import render_maps_page
from tests.helpers import list_paths_and_labels
from tests.mosaics import write_mosaic
from tests.report.names import UNSAFE_CLASS_NAMES

DIMMED = [0, 0, 0, 170]


@pytest.fixture(scope="module")
def tile_report(textures, tmp_path_factory):
    directory, (paths, _) = tmp_path_factory.mktemp("map"), list_paths_and_labels(textures)
    model = dsc.ImageClassifier(settings={"atoms": 32}).fit(
        paths, [UNSAFE_CLASS_NAMES[index // 12] for index in range(36)]
    )
    Image.new("L", (64, 64)).save(blank := directory / "blank.png")
    mosaic = write_mosaic(directory / "mosaic.png", [*paths[2::7], blank], 3)
    table = model.predict_tiles(mosaic, 64, report=directory / "map.html")
    return model, table, directory / "map.html"


@pytest.fixture(scope="module")
def map_report(tile_report, tmp_path_factory):
    """The report of a map of 300 classes, of which the last has one pixel, off the subsample."""
    directory, model = tmp_path_factory.mktemp("maps"), copy(tile_report[0].model_)
    object.__setattr__(model, "classes", [f"class {index}" for index in range(300)])
    bands = np.ones((400, 1200, 2), np.uint16)
    bands[..., 0] = np.minimum(np.arange(1200) // 4, 299)
    bands[301, 901, 0] = 300
    Image.new("L", (1200, 400)).save(image := str(directory / "scene.png"))
    write_map(url := str(directory / "scene.tif"), image, [MapBlock(0, 0, bands)], model.classes)
    with open_job(RunOptions()) as job:
        page = render_maps_page(job, model, [(image, url)], [], "")
    (directory / "map.html").write_text(page)
    return directory / "map.html"


def open_map(visit, path):
    """Open a report, wait until its map is drawn, and make the map opaque."""
    page = visit(path)
    page.wait_until(lambda: read_pixel(page, 20, 20)[3])
    page.click("#opacity")
    page.press_keys("END")
    return page


def read_pixel(page, x, y):
    canvas = "document.querySelector('canvas').getContext('2d')"
    return page.evaluate(f"[...{canvas}.getImageData({x}, {y}, 1, 1).data]")


def test_tile_has_the_colour_of_its_class(tile_report, visit):
    model, table, path = tile_report
    page = open_map(visit, path)
    colours = dict(zip(model.model_.classes, get_class_colours(3).tolist(), strict=True))
    expected = [colours[UNSAFE_CLASS_NAMES[index]] for index in (0, 0, 1, 1, 2)] + [[213, 218, 225]]
    positions = zip(table.x + 32, table.y + 32, strict=True)
    assert [read_pixel(page, x, y)[:3] for x, y in positions] == expected
    assert page.get_texts("#shares td:nth-child(2)") == ["2", "2", "1", "1"]
    assert page.get_bounding_box(".overlay img") == page.get_bounding_box("canvas")
    page.move_pointer("canvas", 0.5, 0.75, click=True)
    assert page.get_texts("output") == [UNSAFE_CLASS_NAMES[2].strip()]
    assert [read_pixel(page, x, 96) for x in (32, 96)] == [DIMMED, [*expected[4], 255]]
    assert page.fits_viewport_width()


def test_any_of_many_classes_can_be_shown_alone(map_report, visit):
    page, colours = open_map(visit, map_report), get_class_colours(300).tolist()
    page.fill("#class-search", "CLASS 299")
    assert page.get_texts("#shares td:nth-child(2)") == ["1"]
    page.click("#shares tr:not([hidden]) button")
    assert read_pixel(page, 450, 150) == [*colours[299], 255]
    assert (read_pixel(page, 20, 20), read_pixel(page, 0, 0)) == (DIMMED, [0, 0, 0, 0])
    page.click("[aria-pressed=true]")
    assert read_pixel(page, 20, 20) == [*colours[9], 255]
    assert page.fits_viewport_width()
