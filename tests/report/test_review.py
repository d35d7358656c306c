"""The review page in a browser."""

import csv
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from dsc.api.inputs import list_images
from dsc.datasets.listing import list_labelled_images
from dsc.label_noise.repairs import RepairResult
from dsc.pipeline.stages.cleaning import COLUMNS, CleaningResult
from dsc.pipeline.stages.dataset import create_placeholder_dataset
from tests.helpers import run_dsc
from tests.report import review_pages as fake_review
from tests.report.names import UNSAFE_CLASS_NAMES
from tests.report.review_pages import MISLABELLED_PATHS, create_fake_cleaning, write_review_page

AUTO_REPEAT_KEY_EVENT = {"key": "a", "repeat": True, "bubbles": True}
# For tests that do not depend on the viewport width.
once_per_browser = pytest.mark.parametrize(
    "visit", ["chromium-phone", "firefox-desktop"], indirect=True
)


@pytest.fixture(scope="module")
def tree_directory(tmp_path_factory):
    return fake_review.write_tree_dataset(tmp_path_factory.mktemp("review") / "my trees")


@pytest.fixture(scope="module")
def cleaning(tree_directory):
    return create_fake_cleaning(tree_directory)


@pytest.fixture(scope="module")
def review_path(tree_directory, cleaning):
    return write_review_page(cleaning, tree_directory.with_name("review.html"))


def get_current_path(page):
    return page.get_text(".current .path")


def is_current_card_visible(page):
    box = page.get_bounding_box(".current figure img")
    middle = box["top"] + box["height"] / 2
    return page.get_bounding_box("#toolbar")["bottom"] < middle < page.evaluate("innerHeight")


def get_decisions(page):
    """Return the status text of each decided card, by path."""
    cards = "#cards .card:not([data-state=open])"
    # Use one query, since another tab's decision could arrive between two.
    texts = page.get_texts(f"{cards} figure:first-child .path, {cards} output")
    return dict(zip(texts[::2], texts[1::2], strict=True))


def download_csv(page):
    return page.download(lambda: page.press_keys("s"))


def read_reviewed_labels(csv_path):
    """Return the label of each reviewed row, by the last two components of its path."""
    rows = csv.DictReader(csv_path.read_text(encoding="utf-8").splitlines())
    reviewed_rows = [row for row in rows if row["reviewed"] == "true"]
    return {"/".join(row["path"].split("/")[-2:]): row["suggested"] for row in reviewed_rows}


def test_page_explains_and_filters_findings(visit, tree_directory, review_path):
    page = visit(review_path)
    assert (
        page.get_text("h1") == "Label review: my trees"
        and page.get_text("#folder") == f"{tree_directory}/"
    )
    assert "most trusted examples" in page.get_text("#help") and "chance" in page.get_text("#help")
    assert "100%" not in page.get_text("#cards") and "Suggested · very likely" in page.get_text(
        ".card"
    )
    assert "1 of 51 labels could not be judged" in page.get_text("#warnings")
    assert page.fits_viewport_width()

    page.click("#findings [value=doubtful]")
    assert page.get_texts(".card .side p") == ["Given · 60% likelybirch", "Closest rivalcedar"]
    page.press_keys("v")
    assert get_decisions(page) == {fake_review.DOUBTFUL_PATH: "Changed to cedar"}

    page.select("[name=finding]", "copy")
    assert page.get_texts(".card .path") == [fake_review.DUPLICATE_PATH, fake_review.ORIGINAL_PATH]
    left, right = page.get_properties(".pictures img", "getBoundingClientRect().toJSON()")
    assert (
        left["top"] == right["top"]
        and left["right"] <= right["left"]
        and page.fits_viewport_width()
    )

    page.select("[name=finding]", "fits no class")
    assert page.get_texts(".card .path") == [
        fake_review.OUTLIER_PATH
    ] and "unlike every" in page.get_text(".card")
    page.select("[name=label]", "ash")
    page.press_keys("x")
    assert page.get_text("#range") == "No image passes these filters."
    page.select("[name=finding]", "")
    assert page.get_texts(".card .path") == MISLABELLED_PATHS
    assert page.get_text("#end") == "End of the list"
    page.press_keys("u")  # undoes a card that the filters hide
    assert get_current_path(page) == fake_review.DOUBTFUL_PATH and not get_decisions(page)


def test_viewer_shows_enlarged_image(visit, tree_directory, review_path):
    page = visit(review_path)
    page.select("[name=finding]", "least trusted")
    assert page.get_properties(".card figure img", "naturalWidth") == [1024]
    thumbnail_width = page.get_bounding_box(".card figure img")["width"]
    page.click(".card figure img")
    # The original file replaces the thumbnail.
    page.wait_until(lambda: page.get_properties("#viewer figure img", "naturalWidth") == [1600])
    assert page.get_bounding_box("#viewer figure img")["width"] > 1.5 * thumbnail_width
    assert (
        page.count_visible("#viewer .given img")
        == page.count_visible("#viewer .alternative img")
        > 1
    )
    assert page.get_bounding_box("#viewer .alternative img")["bottom"] < page.evaluate(
        "innerHeight"
    )
    page.press_keys("z")
    page.wait_until(lambda: page.count_visible("#viewer .zoomed"))
    assert page.get_bounding_box("#viewer figure img")["width"] % 1600 == 0
    page.click("#zoom")
    page.wait_until(lambda: not page.count_visible("#viewer .zoomed"))
    page.click("#copy")
    page.wait_until(lambda: page.get_text("#copy") == "Copied")
    assert page.evaluate("getSelection().toString()") == str(
        tree_directory / fake_review.LARGE_IMAGE_PATH
    )
    page.click("#viewer .close")

    page.click("#findings [value='wrong label']")
    page.press_keys("ENTER", "a")
    page.click("#viewer [data-action=omit]")
    assert page.get_text("#viewer .path") == MISLABELLED_PATHS[2]
    page.press_keys("k")
    assert page.evaluate("getComputedStyle(viewer.querySelector('img')).opacity") == "1"
    page.press_keys("j", "ESCAPE")
    assert not page.count_visible("#viewer") and get_current_path(page) == MISLABELLED_PATHS[2]
    assert get_decisions(page) == {
        MISLABELLED_PATHS[0]: "Changed to birch",
        MISLABELLED_PATHS[1]: "Left out",
    }


def test_shortcuts_apply_only_to_visible_card(visit, review_path):
    page = visit(review_path)
    page.press_keys("x")  # the cards are below the summary
    assert not get_decisions(page) and get_current_path(page) == MISLABELLED_PATHS[0]
    for _ in range(2):
        before = page.evaluate("scrollY")
        page.press_keys("PAGE_DOWN")
        page.wait_until(f"scrollY > {before}")
    page.wait_until(lambda: is_current_card_visible(page))
    visible_path = get_current_path(page)
    assert visible_path != MISLABELLED_PATHS[0]
    page.press_keys("x")
    assert get_decisions(page) == {visible_path: "Left out"}


def test_shortcuts_undo_cancel_and_ignore_auto_repeat(visit, review_path):
    page = visit(review_path)
    page.press_keys("j", "a", "u")
    assert not get_decisions(page) and get_current_path(page) == MISLABELLED_PATHS[0]
    page.press_keys("c", "DOWN", "ESCAPE")
    assert not get_decisions(page) and not page.count_visible("#picker")

    page.press_keys("c", *"ced", "ENTER")
    assert read_reviewed_labels(download_csv(page)) == {
        MISLABELLED_PATHS[0]: "cedar"
    }  # the keys work again
    page.click(".current [data-action=pick]")
    page.click("#classes [value=dogwood]")
    page.press_keys("a")
    page.evaluate(
        "document.body.dispatchEvent(new KeyboardEvent('keydown', arguments[0]))",
        AUTO_REPEAT_KEY_EVENT,
    )
    assert list(get_decisions(page)) == MISLABELLED_PATHS[:3]

    page.press_keys("k", "DELETE")
    assert get_decisions(page) == {
        MISLABELLED_PATHS[0]: "Changed to cedar",
        MISLABELLED_PATHS[1]: "Changed to dogwood",
    }


def test_tabs_share_decisions_and_reload_restores_position(visit, review_path):
    older, newer = visit(review_path), visit(review_path)
    assert newer.get_text("#saved") == "Nothing to save yet"
    newer.press_keys("j", *"aaaa")
    older.click(".card [data-action=omit]", 7)
    expected = dict.fromkeys(MISLABELLED_PATHS[:4], "birch") | {MISLABELLED_PATHS[7]: ""}
    older.wait_until(lambda: len(get_decisions(older)) == 5)
    assert "not saved" in older.get_text("#saved")
    csv_path = download_csv(older)
    assert (
        read_reviewed_labels(csv_path) == expected
        and older.get_text("#saved") == f"Download started: {csv_path.name}"
    )
    assert re.fullmatch(r"reviewed-my-trees-\d{4}-\d\d-\d\d-\d{6}\.csv", csv_path.name)
    newer.wait_until(lambda: len(get_decisions(newer)) == 5)

    newer.press_keys("j", "r")
    newer.reload()
    assert get_current_path(newer) == MISLABELLED_PATHS[6] and is_current_card_visible(newer)
    assert newer.get_text("#tally").startswith("6 of") and "not saved" in newer.get_text("#saved")


@pytest.fixture(scope="module")
def rerun_report_path(tree_directory):
    """The report after moving the directory, deleting one suspect and clearing another."""
    moved_directory = shutil.copytree(tree_directory, tree_directory.with_name("moved"))
    (moved_directory / MISLABELLED_PATHS[0]).unlink()
    return write_review_page(
        create_fake_cleaning(moved_directory, MISLABELLED_PATHS[2:]),
        tree_directory.with_name("rerun.html"),
    )


def test_decisions_from_a_changed_dataset_apply_only_after_import(
    visit, review_path, rerun_report_path, tmp_path
):
    page = visit(shutil.copy(review_path, tmp_path / "review.html"))
    page.press_keys("j", "a", "x", "r")
    shutil.copy(rerun_report_path, tmp_path / "review.html")
    page.reload()
    assert not get_decisions(page) and not read_reviewed_labels(download_csv(page))
    assert page.get_text("#import") == "Import 1 decision"  # WRONG[1] has no card
    page.click("#import")
    assert get_decisions(page) == {MISLABELLED_PATHS[2]: "Label kept"} and not page.count_visible(
        "#import"
    )
    assert read_reviewed_labels(download_csv(page)) == {MISLABELLED_PATHS[2]: "ash"}


@once_per_browser
def test_decisions_persist_when_the_same_dataset_is_moved(
    visit, tree_directory, review_path, tmp_path
):
    page = visit(shutil.copy(review_path, tmp_path / "review.html"))
    page.press_keys("j", "a", "x", "r")
    moved_directory = shutil.copytree(tree_directory, tmp_path / "moved")
    write_review_page(
        create_fake_cleaning(moved_directory, MISLABELLED_PATHS[2:]), tmp_path / "review.html"
    )
    page.reload()
    assert (
        get_decisions(page) == {MISLABELLED_PATHS[2]: "Label kept"}
        and get_current_path(page) == MISLABELLED_PATHS[3]
    )
    assert page.get_text("#tally").endswith("and 2 no longer suspect")
    assert read_reviewed_labels(download_csv(page)) == {
        MISLABELLED_PATHS[0]: "birch",
        MISLABELLED_PATHS[1]: "",
        MISLABELLED_PATHS[2]: "ash",
    }


@once_per_browser
def test_new_round_has_no_filter_and_loads_a_csv_from_another_root(
    visit, tree_directory, review_path, tmp_path
):
    page = visit(shutil.copy(review_path, tmp_path / "review.html"))
    page.select("[name=finding]", "doubtful")
    page.click(".card [data-action=omit]")
    text = download_csv(page).read_text(encoding="utf-8")
    page.reload()
    assert page.get_properties("[name=finding]", "value") == ["doubtful"]
    assert page.get_text("#saved").startswith("Download started")

    write_review_page(
        create_fake_cleaning(tree_directory, MISLABELLED_PATHS[2:]), tmp_path / "review.html"
    )
    page.reload()
    assert page.get_properties("[name=finding]", "value") == [""]
    assert "not saved" in page.get_text("#saved")
    page.click(".card[data-state=omit] [data-action=omit]")
    assert not get_decisions(page)
    (tmp_path / "other.csv").write_text(text.replace(f"{tree_directory}/", "D:\\photos\\"))
    page.fill("#file", tmp_path / "other.csv")
    page.wait_until(lambda: "Loaded 1 decision" in page.get_text("#review"))
    assert get_decisions(page) == {fake_review.DOUBTFUL_PATH: "Left out"}
    assert "not saved" in page.get_text("#saved")  # that file has other paths and suggestions


def test_spreadsheet_csv_loads_and_can_be_undone(visit, tree_directory, review_path, tmp_path):
    rows = [
        "Path;given;suggested;changed;reviewed",
        f"{tree_directory / MISLABELLED_PATHS[0]};ash;cedar;TRUE;TRUE",
        f"{tree_directory / MISLABELLED_PATHS[1]};ash;ash;TRUE;FALSE",  # edited by hand
        f"{tree_directory / MISLABELLED_PATHS[2]};ash;birch;TRUE;FALSE",  # only a suggestion
        f"{tree_directory / MISLABELLED_PATHS[3]};ash;elm;TRUE;TRUE",
        f"/elsewhere/{MISLABELLED_PATHS[4]};ash;;TRUE;TRUE",
    ]
    (tmp_path / "edited.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    (tmp_path / "other.csv").write_text("path,label\na,b\n")
    page = visit(review_path)
    page.press_keys("j", "x")
    page.fill("#file", tmp_path / "other.csv")
    page.wait_until(lambda: "other.csv was not loaded" in page.get_text("#review"))
    page.fill("#file", tmp_path / "edited.csv")
    page.wait_until(lambda: "Loaded" in page.get_text("#review"))
    # The counts of loaded, replaced and skipped rows.
    assert re.findall(r"\d", page.get_text("#loaded")) == ["2", "1", "2"]
    assert get_decisions(page) == {
        MISLABELLED_PATHS[0]: "Changed to cedar",
        MISLABELLED_PATHS[1]: "Label kept",
    }
    page.click("#undo")
    assert get_decisions(page) == {MISLABELLED_PATHS[0]: "Left out"}
    page.click(".card [data-action=omit]")  # a second click clears the decision
    assert not get_decisions(page)


@once_per_browser
def test_storage_failure_is_reported_and_csv_still_saves(visit, review_path):
    page = visit(review_path)
    page.evaluate("void (Storage.prototype.setItem = () => { throw new Error('full') })")
    page.press_keys("j", "a")
    assert "cannot keep" in page.get_text("#saved")
    assert read_reviewed_labels(download_csv(page)) == {MISLABELLED_PATHS[0]: "birch"}


@pytest.fixture(scope="module")
def clean_outputs(unsafe_label_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cleaned")
    files = directory / "clean.csv", directory / "review.html"
    run_dsc(
        "clean", unsafe_label_table, "--set", "atoms=16", "--out", files[0], "--report", files[1]
    )
    return files


@once_per_browser
def test_unsafe_names_survive_csv_round_trip(visit, clean_outputs, tmp_path):
    suggestions_path, report = clean_outputs
    page = visit(report)
    assert (
        set(page.get_texts(".given bdi")) == set(UNSAFE_CLASS_NAMES) and page.fits_viewport_width()
    )
    assert download_csv(page).read_bytes() == suggestions_path.read_bytes()

    before = list_labelled_images(str(suggestions_path))
    page.press_keys("j", *"arx", "c", "=", "ENTER")
    csv_path = shutil.copy(download_csv(page), tmp_path / "reviewed.csv")
    expected = [
        before.labels[0],
        before.records[1].given,
        UNSAFE_CLASS_NAMES[1],
        *before.labels[4:],
    ]
    after = list_labelled_images(str(csv_path))
    assert after.labels == expected and list(after.left_out) == [before.paths[2]]
    header, *rows = csv.reader(csv_path.read_text(encoding="utf-8").splitlines())
    assert tuple(header) == COLUMNS and not any(cell[:1] == "=" for row in rows for cell in row)
    assert [row[4:6] for row in rows[:3]] == [["true", "wrong label"], ["false", ""], ["true", ""]]
    assert [row[6] for row in rows] == ["true"] * 4 + ["false"] * 56
    assert {row[7] for row in rows} == {f'part, "{index}"' for index in range(30)}

    page.press_keys(*"uuuu")
    page.fill("#file", csv_path)
    page.wait_until(lambda: page.get_text("#saved") == "Saved as reviewed.csv")
    assert download_csv(page).read_bytes() == csv_path.read_bytes()


@pytest.fixture(scope="module")
def unchanged_report_paths(tree_directory, cleaning):
    """A page with no suspects, and a page on which no label could be scored."""
    hashes = [f"{row:016x}" for row in range(51)]
    dataset, ones = (
        replace(cleaning.dataset, cluster_ids=np.arange(51), pixel_hashes=hashes),
        np.ones(51),
    )
    all_trusted = RepairResult(dataset.labels, ones, ones, ones < 0, 0.0, [])
    all_unscored = all_trusted._replace(confidence=ones * np.nan, informative=False)
    return [
        write_review_page(
            CleaningResult(dataset, "trust", repair_result),
            tree_directory.with_name(f"{index}.html"),
        )
        for index, repair_result in enumerate([all_trusted, all_unscored])
    ]


def test_unscored_labels_are_not_reported_as_correct(visit, unchanged_report_paths):
    page = visit(unchanged_report_paths[0])
    page.press_keys("a")
    assert "nothing to review" in page.get_text("main") and not page.pop_errors()
    page.open(unchanged_report_paths[1])
    assert "51 of 51 labels could not be judged" in page.get_text("#warnings")
    assert "nothing to review" not in page.get_text("main") and "unknown" in page.get_text("header")


@pytest.fixture(scope="module")
def large_review_path(tmp_path_factory):
    """5,000 suspects among 6,000 images in 257 classes. None has a file, as with embeddings."""
    rows = np.arange(6000)
    manifest = list_images(
        [f"/absent/{row}.png" for row in rows], [f"{index % 257:03}" for index in rows]
    )
    dataset = replace(
        create_placeholder_dataset(manifest), pixel_hashes=[f"{row:016x}" for row in rows]
    )
    ones = np.ones(len(rows))
    suggested_labels = np.where(rows < 5000, (dataset.labels + 1) % 257, dataset.labels)
    repair_result = RepairResult(
        suggested_labels, ones, np.where(rows < 5000, rows / 1e5, 1), rows < 0, 0.2, []
    )
    cleaning = CleaningResult(dataset, "trust", repair_result)
    return write_review_page(cleaning, tmp_path_factory.mktemp("large") / "review.html")


def test_large_review_is_paginated_and_saves_all_rows(visit, large_review_path):
    page = visit(large_review_path)
    assert page.get_text("#range") == "1 to 40 of 5,000" and page.count_visible(".card") == 40
    assert not page.count_visible("#end")
    page.click("#later")
    page.press_keys("k", "x", "x")
    assert page.get_text("#range") == "41 to 80 of 5,000" and get_current_path(page) == "41.png"
    page.select("[name=label]", "116")
    assert page.get_texts(".card .path")[-1] == "4999.png"
    csv_path = download_csv(page)
    assert read_reviewed_labels(csv_path) == {"absent/39.png": "", "absent/40.png": ""}
    assert csv_path.read_text(encoding="utf-8").count("\n") == 6001
