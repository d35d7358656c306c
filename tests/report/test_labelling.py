"""The labelling page in a browser."""

import errno
import signal

import pytest

from dsc.labelling.label_file import Change, LabelFile
from tests.helpers import FAST_PCA_OPTIONS, list_paths_and_labels, run_dsc
from tests.labelling.servers import read_labels, start_command, start_server
from tests.report.names import UNSAFE_CLASS_NAMES
from tests.report.test_review_input import DOUBLE_TAP

MARKUP_NAME = UNSAFE_CLASS_NAMES[2]
once_per_browser = pytest.mark.parametrize(
    "visit", ["chromium-desktop", "firefox-phone"], indirect=True
)


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "labels.csv"


def wait_for_screen(page, card_count):
    """Wait for `card_count` cards with loaded images, and return their paths."""
    images = "[...document.querySelectorAll('#cards img')]"
    page.wait_until(f"{images}.filter(image => image.complete).length === {card_count}")
    wait_for_saves(page)
    return page.get_properties("#cards figure", "title")


def wait_for_saves(page):
    page.evaluate("enqueueTask(() => {})")


def get_captions(page):
    """Return the caption of each card that shows a decision, by path."""
    wait_for_saves(page)
    paths, captions = (
        page.get_properties("#cards figure", "title"),
        page.get_properties("#cards .card", "querySelector('output').textContent"),
    )
    return {path: caption for path, caption in zip(paths, captions, strict=True) if caption}


def label_some_images(textures, csv_path, count_per_class):
    """Save the true label of the first `count_per_class` images of each class."""
    paths = [p for p in list_paths_and_labels(textures)[0] if int(p.stem[-2:]) < count_per_class]
    LabelFile(str(csv_path)).apply_changes(
        [Change(str(path), None, path.parent.name) for path in paths]
    )


def test_decisions_survive_a_killed_server_and_train(visit, textures, csv_path, tmp_path):
    with start_command(textures, csv_path) as (process, url):
        page = visit(url)
        paths = wait_for_screen(page, 24)
        page.click("#cards figure", 0)
        page.click("#cards figure", 2)
        page.click("#create")
        page.press_keys(*MARKUP_NAME, "ENTER", "j", "c", *"two", "ENTER", "2", "x", "1", "u")
        expected = {
            paths[0]: MARKUP_NAME,
            paths[2]: MARKUP_NAME,
            paths[3]: "two",
            paths[4]: "two",
            paths[5]: "",
        }
        assert get_captions(page) == {
            path: f"✓ {label}" if label else "Skipped" for path, label in expected.items()
        }
        assert page.get_texts("#counts bdi") == [MARKUP_NAME, "two"] and page.fits_viewport_width()
        process.kill()
        process.wait()
        page.press_keys("1")
        assert len(get_captions(page)) == 5 and "server has stopped" in page.get_text("#error")
    assert read_labels(csv_path) == expected

    with start_server(textures, csv_path) as url:
        page.open(url)
        paths = wait_for_screen(page, 24)
        assert not expected.keys() & set(paths) and page.get_texts("#counts b") == ["2", "2"]
        suggestion = page.get_text(".group bdi").removesuffix("?")
        group_paths = page.get_properties(".group:first-child figure", "title")
        page.click(".confirm")
        expected |= dict.fromkeys(group_paths, suggestion)
        assert list(get_captions(page)) == group_paths and page.fits_viewport_width()
    assert read_labels(csv_path) == expected
    result = run_dsc("train", csv_path, "--out", tmp_path / "model", "--json", *FAST_PCA_OPTIONS)
    assert result.json["classes"] == [MARKUP_NAME, "two"]
    assert result.json["images"] == len(expected) - 1


def test_other_tab_double_tap_and_full_disk_change_nothing(visit, textures, csv_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    label_some_images(textures, csv_path, 2)
    expected = read_labels(csv_path)
    with start_server(textures, csv_path) as url:
        stale_tab = visit(url)
        paths = wait_for_screen(stale_tab, 24)
        # Keep this tab from learning of the other's decision before it acts.
        stale_tab.evaluate(
            "void (window.originalRefresh = refreshStatus, window.refreshStatus = async () => {})"
        )
        page = visit(url)
        assert wait_for_screen(page, 24) == paths
        page.evaluate(DOUBLE_TAP, "#choices [value=down]", "#choices [value=down]")
        expected[paths[0]] = "down"
        assert get_captions(page) == {paths[0]: "✓ down"}
        stale_tab.evaluate(
            "void (document.getElementById('skip').click(), window.refreshStatus = originalRefresh)"
        )
        assert get_captions(stale_tab) == {paths[0]: "✓ down"}
        assert "another tab" in stale_tab.get_text("#error")

        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", raise_disk_full)
            page.press_keys("1", "2")
            assert get_captions(page) == {paths[0]: "✓ down"}
            assert "no space left" in page.get_text("#error")
        assert read_labels(csv_path) == expected

        # A screen cannot be confirmed within the time of a double tap.
        page.evaluate("new Promise(resolve => setTimeout(resolve, 500))")
        page.double_click("#next")
        wait_for_screen(page, 6)
        assert not get_captions(page) and read_labels(csv_path).keys() == {*expected, *paths}
        page.press_keys("u")
        assert wait_for_screen(page, 24) == paths and get_captions(page) == {paths[0]: "✓ down"}
    assert read_labels(csv_path) == expected


@once_per_browser
def test_rename_search_and_zoom(visit, textures, csv_path):
    label_some_images(textures, csv_path, 8)
    labels = read_labels(csv_path)
    with start_server(textures, csv_path) as url:
        page = visit(url)
        wait_for_screen(page, 12)
        page.wait_until(lambda: page.get_text("#accuracy").startswith("about"))
        page.click("[data-name=down] [data-action=rename]")
        page.press_keys(*"vertical", "ENTER")
        wait_for_saves(page)
        assert page.get_texts("#choices button") == ["across1", "vertical2", "slant3"]
        assert read_labels(csv_path) == {
            path: label.replace("down", "vertical") for path, label in labels.items()
        }
        page.press_keys("u")
        wait_for_saves(page)
        assert read_labels(csv_path) == labels and "down2" in page.get_texts("#choices button")

        page.click("[data-name=slant] [data-action=show]")
        assert {labels[path] for path in wait_for_screen(page, 8)} == {"slant"}
        page.press_keys("m")
        page.wait_until(lambda: page.get_text("#title") == "Most similar images")
        assert not labels.keys() & set(wait_for_screen(page, 12))
        page.click("[data-name=across] [data-action=more]")
        page.wait_until(lambda: page.get_text("#title") == "Most likely to be across")
        paths = wait_for_screen(page, 12)

        page.press_keys("z")
        page.wait_until(lambda: page.count_visible("#viewer .zoomed"))
        width = page.get_bounding_box("#viewer img")["width"]
        assert width % 64 == 0 and width > page.get_bounding_box("#viewer figure")["height"]
        page.click("#viewer [value=slant]")
        assert get_captions(page) == {paths[0]: "✓ slant"} and page.get_text("#path") == paths[1]


def test_interrupt_prints_the_next_command(textures, csv_path):
    label_some_images(textures, csv_path, 2)
    with start_command(textures, csv_path) as (process, _):
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
        assert process.wait() == 0
    assert "6 labels in 3 classes" in output and f"dsc train {csv_path}" in output
