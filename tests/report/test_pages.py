"""Each command's report has the sections that apply to it."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from dsc.model.model import Model
from dsc.report.charts import ChartLine, render_line_chart
from dsc.report.rendering import _format_inline_code, format_setting_label
from tests.helpers import FAST_PCA_OPTIONS, SMALL_OPTIONS, run_dsc, write_textures

COMMON_SECTIONS = {"time", "reproduce"}
ERROR_SECTIONS = {"mistakes"}
MATRIX_SECTIONS = {"classes", "confusion"}
PATCH_METHOD_SECTIONS = MATRIX_SECTIONS | {"heat", "dictionary", "rebuilt"}
SPLIT_OPTIONS = ["--train-per-class", 4, "--repeats", 2]


@pytest.fixture
def report_runner(tmp_path):
    def run_with_report(*arguments):
        report_path = tmp_path / f"{arguments[0]}.html"
        run_dsc(*arguments, "--report", report_path)
        return report_path.read_text(encoding="utf-8")

    return run_with_report


def parse_review_cards(page):
    return json.loads(re.search(r'application/json"[^>]*>(.*?)</script>', page, re.S)[1])["cards"]


def parse_section_ids(page):
    return set(re.findall(r'<section id="(\w+)"', page))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--set", "atoms=16"], PATCH_METHOD_SECTIONS),
        (["--method", "bow", *SMALL_OPTIONS], PATCH_METHOD_SECTIONS),
        (["--method", "lscspm", *SMALL_OPTIONS], PATCH_METHOD_SECTIONS),
        (["--method", "hillc", *SMALL_OPTIONS], PATCH_METHOD_SECTIONS),
        (["--method", "aligned"], MATRIX_SECTIONS),
        (["--method", "m-ksr"], MATRIX_SECTIONS | {"basis"}),
        (["--method", "pca", "--set", "input=gradients"], MATRIX_SECTIONS),
    ],
)
def test_sections_match_method_type(report_runner, textures, options, expected):
    page = report_runner("evaluate", textures, *SPLIT_OPTIONS, *options)
    assert parse_section_ids(page) - ERROR_SECTIONS == COMMON_SECTIONS | expected
    assert ("Learned atoms" in page) == ("m-ksr" in options)


def test_grid_report_is_complete_when_results_are_cached(report_runner, textures):
    grid = ["--grid", "lambda=0.1,0.3", "--grid", "beta=0.1,0.2"]
    for _ in range(2):
        page = report_runner(
            "evaluate", textures, *SPLIT_OPTIONS, "--method", "eh-nlsc", *SMALL_OPTIONS, *grid
        )
        assert parse_section_ids(page) >= PATCH_METHOD_SECTIONS | {"scores", "sweeps"}
        assert "over λ × β" in page
    assert "Training on each split" not in page and "Coding images" not in page


def test_sweep_charts_include_noise_and_repair_specific_setting(report_runner, textures):
    options = ["--repair", "none,sipb", "--label-noise", "0,0.2", "--grid", "te=2,3"]
    page = report_runner("evaluate", textures, "--train-per-class", 8, "--repeats", 1, *options,
                  "--method", "pca")  # fmt: skip
    for title in ("class against label noise", "right against label noise", "class against te"):
        assert title in page


def test_error_free_report_omits_error_section(report_runner, tmp_path):
    train, test = (write_textures(tmp_path / str(n), 6, n, ("a", "b")) for n in (1, 2))
    page = report_runner("evaluate", train, "--test", test, "--method", "llc", *SMALL_OPTIONS)
    assert parse_section_ids(page) == COMMON_SECTIONS | PATCH_METHOD_SECTIONS
    assert "0 wrong in 12 tests" in page


def test_saved_model_report_on_unseen_classes(report_runner, textures, tmp_path):
    model = tmp_path / "model"
    page = report_runner("train", textures, "--out", model, "--method", "scspm", *SMALL_OPTIONS)
    assert parse_section_ids(page) - ERROR_SECTIONS == COMMON_SECTIONS | PATCH_METHOD_SECTIONS
    assert f"{Model.load(model).summary['cross_validation']['accuracy']:.1%}" in page
    other_directory = write_textures(tmp_path / "other", 3, 1, ("new",))
    page = report_runner("evaluate", other_directory, "--model", model)
    assert parse_section_ids(page) == COMMON_SECTIONS | PATCH_METHOD_SECTIONS - {"heat", "rebuilt"}


def test_training_report_with_one_image_per_class(report_runner, tmp_path):
    directory = write_textures(tmp_path / "few", 1)
    page = report_runner("train", directory, "--out", tmp_path / "model", "--set", "atoms=8")
    assert parse_section_ids(page) == COMMON_SECTIONS | {"dictionary"}


@pytest.mark.parametrize("method", ["residual", "nllsc"])
def test_training_report_with_tiny_uniform_images(report_runner, tmp_path, method):
    for index in range(8):
        (directory := tmp_path / "plain" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 3), (200 * (index % 2), index, 90)).save(directory / f"{index}.png")
    options = ["--method", method, "--set", "atoms=8", "--out", tmp_path / "model"]
    assert (
        parse_section_ids(report_runner("train", tmp_path / "plain", *options))
        >= PATCH_METHOD_SECTIONS
    )


def test_reports_render_for_embeddings_without_readable_images(report_runner, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    np.save(tmp_path / "x.npy", np.eye(8)[labels] + rng.normal(0, 0.1, (90, 8)))
    labels[:6] = (labels[:6] + 1) % 3
    (tmp_path / "0.png").write_text("not an image")
    table = tmp_path / "labels.csv"
    table.write_text(
        "path,label\n" + "".join(f"{n}.png,c{label}\n" for n, label in enumerate(labels))
    )
    page = report_runner("evaluate", table, "--features", tmp_path / "x.npy")
    assert parse_section_ids(page) == COMMON_SECTIONS | ERROR_SECTIONS | MATRIX_SECTIONS
    page = report_runner(
        "clean", table, "--features", tmp_path / "x.npy", "--out", tmp_path / "out.csv"
    )
    assert parse_review_cards(page) and ";base64," not in page


def test_review_lists_skipped_files_and_conflicting_duplicates(report_runner, textures, tmp_path):
    directory = shutil.copytree(textures, tmp_path / "messy")
    (directory / "down" / "broken.png").write_text("not an image")
    shutil.copy(directory / "down" / "0-00.png", directory / "across" / "copy.png")
    page = report_runner("clean", directory, "--out", tmp_path / "out.csv", "--method", "pca")
    assert "skipped" in parse_section_ids(page)
    assert sum(len(card["duplicates"]) for card in parse_review_cards(page)) == 2
    assert "broken.png" in page and "copy.png" in page


def test_report_notes_duplicates(report_runner, textures, tmp_path):
    directory = shutil.copytree(textures, tmp_path / "copies")
    shutil.copy(directory / "down" / "0-00.png", directory / "down" / "<b>.png")
    page = report_runner("evaluate", directory, *SPLIT_OPTIONS, *FAST_PCA_OPTIONS)
    section = re.search('<section id="duplicates">.*?</section>', page, re.S)[0]
    assert "1 of 37 images repeat" in section and "&lt;b&gt;.png" in section


def test_backticks_in_warning_become_escaped_code():
    assert _format_inline_code("<i> `dsc <b>` `") == "&lt;i&gt; <code>dsc &lt;b&gt;</code> `"


def test_label_noise_without_repair_shows_no_repair_score(report_runner, textures):
    options = *SPLIT_OPTIONS, *FAST_PCA_OPTIONS, "--label-noise", "0,0.3"
    page = report_runner("evaluate", textures, *options)
    assert "Labels right" in page and "s recall" not in page
    assert "recall" not in run_dsc("evaluate", textures, *options).stdout


@pytest.mark.parametrize(("repeat_count", "expected"), [(2, True), (10, False)])
def test_inconclusive_comparison_on_few_splits_suggests_more(
    textures, tmp_path, repeat_count, expected
):
    options = "--train-per-class", 2, "--repeats", repeat_count, "--grid", "hidden=40,41"
    report_path = tmp_path / "report.html"
    result = run_dsc("evaluate", textures, "--method", "pca", *options, "--report", report_path)
    page = report_path.read_text(encoding="utf-8")
    assert "may be chance" in page
    assert ("More splits" in result.stderr) == ("More splits" in page) == expected


def test_fold_description_gives_the_training_size(textures):
    result = run_dsc("evaluate", textures, *FAST_PCA_OPTIONS, "--folds", 3, "--json")
    assert result.json["results"][0]["split"] == (
        "3 stratified folds with 25 training images each, "
        "3 of them common to all folds and never tested"
    )


def test_setting_value_omits_credentials():
    assert format_setting_label("s3://name:secret@bucket/net?token=secret") == "s3://bucket/net"


@pytest.mark.filterwarnings("error")
def test_chart_accepts_tex_and_cjk_tick_labels():
    chart = render_line_chart([ChartLine([0, 1], [1, 2])], "x", "y", [r"$\nothing$", "猫"])
    assert chart.startswith("data:image/svg+xml")
