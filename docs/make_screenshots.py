"""Regenerate the manual's report screenshots. It needs the `dev` extra and Chromium.

dsc download eurosat --out data
python -m docs.make_screenshots data/EuroSAT_RGB
"""

import itertools
import shutil
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from dsc.api.label import open_labelling_server
from dsc.api.options import LabelOptions
from tests.helpers import run_dsc
from tests.labelling.servers import label_screen
from tests.report.browser import BrowserPage, launch_browser

DOCS_DIRECTORY = Path(__file__).parent
TRAIN_PER_CLASS = 50  # the first tiles of each class
TEST_TILE = "Highway/Highway_1000.jpg"  # a tile that was not trained on
VIEWPORT_WIDTH = 1200
REMOVE_DIRECTORIES_SCRIPT = r"""
const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
while (walker.nextNode())
  walker.currentNode.data = walker.currentNode.data.replace(/\/([^\s/]+\/)+/g, "");
"""
# The first letters of the classes in a mosaic of tiles that were not trained on.
MOSAIC_ROWS = "SSSFFFFAAA", "SSFFFAAAAR", "SSFFAAARRR", "SSSFAARRRI", "SSSSARRRII"
MOSAIC_CLASSES = "SeaLake", "Forest", "AnnualCrop", "Residential", "Industrial"


def generate_reports(eurosat, work_directory):
    for directory in eurosat.iterdir():
        (work_directory / "tiles" / directory.name).mkdir(parents=True)
        for number in range(1, TRAIN_PER_CLASS + 1):
            shutil.copy(
                directory / f"{directory.name}_{number}.jpg",
                work_directory / "tiles" / directory.name,
            )
    run_dsc(
        "train",
        work_directory / "tiles",
        "--out",
        work_directory / "model",
        "--report",
        work_directory / "train.html",
    )
    run_dsc(
        "predict",
        work_directory / "model",
        eurosat / TEST_TILE,
        "--report",
        work_directory / "predict.html",
    )


def capture_region(page, first_selector, last_selector=None):
    """Capture the page region from `first_selector` to `last_selector`."""
    page.wait_until("[...document.images].every(image => image.complete)")
    page.driver.execute_script(REMOVE_DIRECTORIES_SCRIPT)
    start, end = (
        page.get_bounding_box(first_selector),
        page.get_bounding_box(last_selector or first_selector),
    )
    screenshot = Image.open(BytesIO(page.driver.get_screenshot_as_png())).convert("RGB")
    return screenshot.crop(
        (start["left"], start["top"], start["right"], min(end["bottom"], screenshot.height))
    )


def stack_vertically(top, bottom, margin=24):
    """Stack two screenshots on the pages' background colour."""
    size = top.width + 2 * margin, top.height + bottom.height + 3 * margin
    canvas = Image.new("RGB", size, top.getpixel((0, 0)))
    canvas.paste(top, (margin, margin))
    canvas.paste(bottom, (margin, top.height + 2 * margin))
    return canvas


def capture_review(page, work_directory):
    """Capture a review of the training tiles, with 1 in 25 mislabelled and one duplicated."""
    tiles = shutil.copytree(work_directory / "tiles", work_directory / "eurosat")
    shutil.copy(tiles / "River/River_7.jpg", tiles / "Highway")
    class_directories = sorted(tiles.iterdir())
    for directory, wrong_directory in zip(
        class_directories, class_directories[3:] + class_directories[:3], strict=True
    ):
        for number in range(25, TRAIN_PER_CLASS + 1, 25):
            shutil.move(directory / f"{directory.name}_{number}.jpg", wrong_directory)
    run_dsc(
        "clean",
        tiles,
        "--out",
        work_directory / "labels.csv",
        "--report",
        work_directory / "review.html",
    )
    page.open(work_directory / "review.html")
    page.select("[name=label]", "Highway")
    page.click(".card [data-action=change]")
    page.evaluate("document.getElementById('review').scrollIntoView()")
    return capture_region(page, "#review", ".card:nth-child(3)")


def capture_labelling(page, work_directory):
    """Capture the labelling page after three screens, which get the tiles' published labels."""
    options = LabelOptions(images=work_directory / "tiles", out=work_directory / "labelled.csv")
    with open_labelling_server(options) as server:
        server.code_images()
        for _ in range(3):
            label_screen(server.url, lambda path: Path(path).parent.name)
        page.open(server.url)
        page.wait_until("document.querySelector('#cards img')")
        return capture_region(page, "main")


def capture_anomalies(page, eurosat, work_directory):
    """Capture a detector of forest on tiles of rivers and highways."""
    forest, model = work_directory / "tiles" / "Forest", work_directory / "detector"
    tiles = [
        eurosat / name / f"{name}_{n}.jpg" for name in ("River", "Highway") for n in range(4, 8)
    ]
    run_dsc("train", forest, "--method", "anomaly", "--out", model)
    run_dsc("predict", model, *tiles, "--report", work_directory / "anomalies.html")
    page.open(work_directory / "anomalies.html")
    return capture_region(page, "section:has(.gallery)")


def capture_map(page, eurosat, work_directory):
    """Capture the map of a mosaic."""
    names, numbers = {name[0]: name for name in MOSAIC_CLASSES}, itertools.count(1000)

    def read_tile(letter):
        name = names[letter]
        return np.asarray(Image.open(eurosat / name / f"{name}_{next(numbers)}.jpg"))

    mosaic = np.vstack([np.hstack([*map(read_tile, row)]) for row in MOSAIC_ROWS])
    Image.fromarray(mosaic).save(scene := work_directory / "mosaic.tif")
    outputs = "--maps", work_directory / "maps", "--report", work_directory / "map.html"
    run_dsc("predict", work_directory / "model", scene, *outputs)
    page.open(work_directory / "map.html")
    return capture_region(page, ".map-layout")


def main(eurosat):
    with TemporaryDirectory() as directory, launch_browser("chromium", directory) as driver:
        work_directory = Path(directory)
        generate_reports(eurosat, work_directory)
        page = BrowserPage(driver, work_directory, VIEWPORT_WIDTH, 1200)
        page.open(work_directory / "train.html")
        overview = capture_region(page, "header", "#classes")
        page.click(".taken button")
        confusion = capture_region(page, "#opened")
        page.open(work_directory / "predict.html")
        predictions = capture_region(page, "#predictions")
        capture_review(page, work_directory).save(DOCS_DIRECTORY / "review.png", optimize=True)
        capture_labelling(page, work_directory).save(
            DOCS_DIRECTORY / "labelling.png", optimize=True
        )
        capture_anomalies(page, eurosat, work_directory).save(DOCS_DIRECTORY / "anomaly.jpg")
        capture_map(page, eurosat, work_directory).save(DOCS_DIRECTORY / "map.jpg")
    confusion.save(DOCS_DIRECTORY / "confusion.png", optimize=True)
    stack_vertically(overview, predictions).save(DOCS_DIRECTORY / "report.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
