"""Result pages in a browser: first of real runs, then of synthetic predictions."""

import json
import re
import shlex
import shutil
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest

from dsc.datasets.manifest import LabelRecord
from dsc.pipeline.comparison import _set_differences_from_best
from dsc.pipeline.evaluation.grid import LabelNoise
from dsc.pipeline.evaluation.results import Evaluation, VariantResult
from dsc.pipeline.evaluation.splits import Split, Splits
from dsc.pipeline.stages.dataset import Dataset
from dsc.report import outcomes
from dsc.report.pages import render_evaluation_page
from dsc.runtime.job import Job
from dsc.storage.csv_output import save_csv
from tests.helpers import SMALL_OPTIONS, list_paths_and_labels, run_dsc, write_textures
from tests.report.names import UNSAFE_CLASS_NAMES

METHOD_OPTIONS = ["--method", "llc", *SMALL_OPTIONS]


@pytest.fixture(scope="module")
def report_directory(unsafe_label_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reports")
    run_dsc(
        "evaluate",
        unsafe_label_table,
        *METHOD_OPTIONS,
        "--grid",
        "C=1,5",
        "--report",
        directory / "evaluate.html",
    )
    run_dsc(
        "train",
        unsafe_label_table,
        *METHOD_OPTIONS,
        "--out",
        directory / "model",
        "--report",
        directory / "train.html",
    )
    run_dsc(
        "predict", directory / "model", unsafe_label_table, "--report", directory / "predict.html"
    )
    new_directory = write_textures(directory / "new", 4, seed=1, classes=("a", "b", "c", "d"))
    rows = [
        (path, (*UNSAFE_CLASS_NAMES, "<i>new")["abcd".index(path.parent.name)])
        for path in list_paths_and_labels(new_directory)[0]
    ]
    save_csv(new_directory / "labels.csv", ("path", "label"), rows)
    run_dsc(
        "evaluate",
        new_directory / "labels.csv",
        "--model",
        directory / "model",
        "--report",
        directory / "new.html",
    )
    return directory


@pytest.mark.parametrize("command", ["evaluate", "train"])
def test_names_are_escaped_and_page_fits_viewport(visit, report_directory, command):
    page = visit(report_directory / f"{command}.html")
    assert page.get_texts(".matrix [scope=row]") == sorted(UNSAFE_CLASS_NAMES)
    assert "<script>" in page.get_texts("#mistakes bdi")
    assert page.fits_viewport_width()
    page.click("#classes .own", page.get_texts("#classes .own").index(UNSAFE_CLASS_NAMES[1]))
    assert page.get_text("#opened h2").startswith(UNSAFE_CLASS_NAMES[1])
    assert any(path.endswith("<script>\"';.png") for path in page.get_texts("#behind .path"))


def test_csp_blocks_injected_script(visit, error_free_report, tmp_path):
    text = error_free_report.read_text(encoding="utf-8")
    text = text.replace("<main>", "<main><script>window.ran = true</script>")
    (tmp_path / "report.html").write_text(text, encoding="utf-8")
    page = visit(tmp_path / "report.html")
    page.wait_until("problems.length")
    assert page.pop_errors() == ["script-src-elem"] and page.evaluate("window.ran") is None


def test_prediction_page_escapes_names_and_fits_viewport(visit, report_directory):
    page = visit(report_directory / "predict.html")
    assert page.count_visible(".answer") == 48 and "48 are shown" in page.get_text("header")
    assert set(page.get_texts(".similar bdi")) == set(UNSAFE_CLASS_NAMES)
    assert page.fits_viewport_width()


def test_unseen_classes_are_not_reported_as_label_errors(visit, report_directory):
    page = visit(report_directory / "new.html")
    assert "has never seen '<i>new'" in page.get_text("#warnings")
    figures = dict(zip(page.get_texts("dt"), page.get_texts("dd"), strict=True))
    assert (figures["Accuracy"], figures["On the classes it knows"]) == ("75.0%", "100.0%")
    assert page.get_text("#classes li").startswith("<i>new never trained on")
    assert "label may be wrong" not in page.get_text("main") and page.fits_viewport_width()


@pytest.fixture(scope="module")
def config_file_report(textures, tmp_path_factory):
    """A report and the JSON output of a run with relative paths and a since-modified config."""
    directory = tmp_path_factory.mktemp("run") / "it's $HOME; <b>"
    shutil.copytree(textures, directory / "images")
    (directory / "run.toml").write_text(
        'method = "pca"\ntrain-per-class = 2\nrepeats = 2\nseed = 3'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run = run_dsc("evaluate", "images", "--config", "run.toml", "--report", "r.html", "--json")
    (directory / "run.toml").write_text('method = "pca"\ntrain-per-class = 5')
    return directory / "r.html", run.stdout


def test_reproduce_command_gives_same_scores_from_another_directory(
    visit, config_file_report, monkeypatch
):
    report, expected_json = config_file_report
    cd, directory, separator, program, *arguments = shlex.split(
        visit(report).get_text("#reproduce pre")
    )
    assert (cd, separator, program) == ("cd", "&&", "dsc")
    monkeypatch.chdir(directory)
    assert run_dsc(*arguments).json == json.loads(expected_json)


def create_fake_dataset(textures, class_count, class_size):
    """Create a dataset of equal-sized classes, whose distinct paths resolve to texture files."""
    rows, files = np.arange(class_count * class_size), list_paths_and_labels(textures)[0]
    sources = [
        f"{files[index % len(files)].parent}/{'./' * (index // len(files))}" for index in rows
    ]
    sources = [
        directory + files[index % len(files)].name for index, directory in enumerate(sources)
    ]
    keys, records = (
        [f"{index:05}" for index in rows],
        [LabelRecord.from_label(f"c{index // class_size:03}") for index in rows],
    )
    return Dataset(sources, keys, keys, rows < 0, rows, records, rows, [])


def create_result(dataset, predicted_labels, splits=None, method="pca", point=None, noise=0.0):
    rows = np.arange(len(dataset))
    splits = splits or Splits([Split(rows, rows)], rows[:0], "made up")
    predictions = [predicted_labels], [np.linspace(1, 0.5, len(rows))]
    result = VariantResult(method, "none", {}, point or {}, LabelNoise(noise), splits, *predictions)
    result.compute_scores(dataset.labels, True, [])
    return result


def write_evaluation_page(tmp_path_factory, dataset, results):
    _set_differences_from_best(dataset, results)
    report_path = tmp_path_factory.mktemp("made-up") / "report.html"
    text = render_evaluation_page(Job(), Evaluation(dataset, dataset.classes, results), None, "")
    report_path.write_text(text, encoding="utf-8")
    return report_path


@pytest.fixture(scope="module")
def many_class_report(textures, tmp_path_factory):
    """99 classes of 5, each with an error. c007 has a tie; c050 is predicted as c090 3 times."""
    dataset = create_fake_dataset(textures, 99, 5)
    predicted_labels = dataset.labels.copy()
    predicted_labels[::5] = (predicted_labels[::5] + 1) % 99
    predicted_labels[36], predicted_labels[251:254] = 70, 90
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outcomes, "MAX_THUMBNAILS", 12)  # keeps the page small
        return dataset, write_evaluation_page(
            tmp_path_factory, dataset, [create_result(dataset, predicted_labels)]
        )


def get_row_sums(page):
    return page.get_properties(
        ".matrix tbody tr",
        "innerText.split(/\\s+/).slice(1).reduce((sum, count) => sum + Number(count), 0)",
    )


def test_matrix_of_99_classes_is_labelled_searchable_and_complete(visit, many_class_report):
    dataset, report = many_class_report
    page = visit(report)
    assert (
        page.get_texts(".matrix [scope=row]")
        == page.get_texts(".matrix [scope=col]")
        == dataset.classes
    )
    assert (
        get_row_sums(page) == [5] * 99
        and page.count_visible("#classes li") == 99
        and page.fits_viewport_width()
    )
    cell = page.get_bounding_box('.matrix [title^="c050 → c090"]')
    assert cell["x"] == pytest.approx(
        page.get_bounding_box('[scope=col][title="c090"]')["x"], abs=1
    )
    assert cell["y"] == pytest.approx(
        page.get_bounding_box('[scope=row][title="c050"]')["y"], abs=1
    )

    page.fill("#search", "C007")
    assert page.get_texts("#classes .own") == ["c007"]
    assert page.get_text(".taken") == "most often taken for c008, c070 (1 each)"
    assert set(page.get_texts(".matrix [scope=row]")) == {"c006", "c007", "c008", "c070"}
    assert (
        page.get_texts(".matrix [scope=col]")[-1] == "all others" and get_row_sums(page) == [5] * 4
    )


@pytest.fixture(scope="module")
def confusion_report(textures, tmp_path_factory):
    """13 classes of 4 images. Rows 21 to 23, of c005, are predicted as c009."""
    dataset = create_fake_dataset(textures, 13, 4)
    predicted_labels = dataset.labels.copy()
    predicted_labels[0], predicted_labels[21:24] = 1, 9
    return dataset, write_evaluation_page(
        tmp_path_factory, dataset, [create_result(dataset, predicted_labels)]
    )


def test_matrix_cell_opens_its_images(visit, confusion_report):
    dataset, report = confusion_report
    page = visit(report)
    for opener in ('.matrix [title^="c005 → c009"]', ".confusions button", ".taken button"):
        page.click(opener)
        assert page.get_text("#opened h2") == "c005, taken for c009"
        assert page.get_texts("#behind .path") == [dataset.path(row) for row in (21, 22, 23)]
        page.wait_until("[...document.querySelectorAll('#opened img')].every(e => e.naturalWidth)")
        assert page.count_visible("#behind img") == 3 and page.count_visible("#opened h3") == 2
        assert page.get_bounding_box("#opened")["right"] <= page.width
        page.press_keys("ESCAPE")
        page.wait_until(lambda: not page.count_visible("#opened"))


@pytest.fixture(scope="module")
def truncated_report(textures, tmp_path_factory):
    """A report that exceeds the class, thumbnail and path limits. Class 309 scores best."""
    dataset = create_fake_dataset(textures, 310, 2)
    predicted_labels = np.where(dataset.labels < 309, 309, dataset.labels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outcomes, "MAX_THUMBNAILS", 30)
        patch.setattr(outcomes, "MAX_LISTED_PREDICTIONS", 330)
        return write_evaluation_page(
            tmp_path_factory, dataset, [create_result(dataset, predicted_labels)]
        )


def test_truncated_report_still_counts_all_tests(visit, truncated_report):
    page = visit(truncated_report)
    assert get_row_sums(page) == [2] * 300 and "300 worst" in page.get_text("#part")
    page.fill("#search", "c308")
    page.click(".matrix .off button")
    assert (
        page.get_text("#opened p") == "2 of its 2 tests. The page has no room for all their images."
    )
    assert page.count_visible("#behind .absent") == page.count_visible("#behind .path") == 1


LONG_NAMES = [
    f"surface defect of the left panel, {a}, severity {b}" for a in ("dent", "rust") for b in (1, 2)
]


@pytest.fixture(scope="module")
def class_name_report(textures, tmp_path_factory):
    """Classes of 7 images with numbered, long and Chinese names. Only c10 has an error."""
    names = [*(f"c{number}" for number in range(1, 12)), *LONG_NAMES, "缺陷"]
    dataset = create_fake_dataset(textures, len(names), 7)
    records = [LabelRecord.from_label(names[label]) for label in dataset.labels]
    dataset = replace(dataset, records=records)
    predicted_labels = dataset.labels.copy()
    predicted_labels[7 * names.index("c10")] = dataset.classes.index("c2")
    return names, write_evaluation_page(
        tmp_path_factory, dataset, [create_result(dataset, predicted_labels)]
    )


def test_classes_sort_by_number_and_search_puts_exact_match_first(visit, class_name_report):
    names, report = class_name_report
    page = visit(report)
    assert page.get_properties(".matrix [scope=col]", "title") == names
    assert page.get_texts("#classes .own")[:4] == ["c10", "c1", "c2", "c3"]
    page.fill("#search", "c1")
    assert page.get_texts("#classes .own") == ["c1", "c10", "c11"]
    assert page.get_text(".matrix [scope=row]") == "c1"
    page.click('.matrix [title^="c1 → c1:"]')
    assert page.get_text("#opened p") == "7 of its 7 tests. Only the most confident are shown."


def test_matrix_headings_are_upright_and_distinct(visit, class_name_report):
    page = visit(class_name_report[1])
    assert (
        page.evaluate("getComputedStyle(document.querySelector('[scope=col] span')).rotate")
        == "none"
    )
    for scope in ("col", "row"):
        selector = f".matrix [scope={scope}][title^=surface] span"
        assert page.get_texts(selector) == [
            f"su…, {kind}…y {number}" for kind in ("de", "ru") for number in (1, 2)
        ]
        for side in ("Width", "Height"):
            visible_sizes = page.get_properties(selector, f"client{side}")
            assert visible_sizes == page.get_properties(selector, f"scroll{side}")


@pytest.fixture(scope="module")
def error_free_report(textures, tmp_path_factory):
    dataset = create_fake_dataset(textures, 25, 1)
    return write_evaluation_page(
        tmp_path_factory, dataset, [create_result(dataset, dataset.labels)]
    )


def test_error_free_report_lists_classes(visit, error_free_report):
    page = visit(error_free_report)
    assert page.get_texts("#classes b") == ["100.0%"] * 25 and not page.count_visible("#mistakes")
    page.click("#classes .own", 3)
    assert (
        page.get_text("#opened h2") == "c003, answered rightly"
        and page.count_visible("#behind img") == 1
    )


@pytest.fixture(scope="module")
def sweep_report(textures, tmp_path_factory):
    """Two methods, sizes and noise rates. "<b>" wins clearly at size 20, and loses by 1 at 5."""
    dataset, results = create_fake_dataset(textures, 2, 100), []
    for size, error_counts in {5: (41, 40), 20: (10, 60)}.items():
        splits = create_result(dataset, dataset.labels).splits
        for noise in (0.0, 0.3):
            for method, error_count in zip(("<b>", "llc"), error_counts, strict=True):
                predicted_labels = dataset.labels ^ (np.arange(200) < error_count + 100 * noise)
                point = {"train-per-class": size}
                results.append(
                    create_result(dataset, predicted_labels, splits, method, point, noise)
                )
    return write_evaluation_page(tmp_path_factory, dataset, results)


def test_sweep_is_ranked_in_groups_with_significance(visit, sweep_report):
    page = visit(sweep_report)
    assert "Rows are compared in groups" in page.get_text("#scores") and page.fits_viewport_width()
    assert page.get_texts(".group h3") == [
        f"{size} training images a class, {noise} noise"
        for noise in ("no", "30% random")
        for size in (20, 5)
    ]
    assert [" ".join(text.split()) for text in page.get_texts(".conclusion")] == 2 * [
        "<b> is ahead, and the lead is real: 25.0 points over llc.",
        "Too close to call: llc is first, but its lead over <b> may be chance.",
    ]
    assert page.get_texts(".gap span") == 2 * ["real", "may be chance"]
    assert page.count_visible("#scores .best") == 1


@pytest.fixture(scope="module")
def grid_report(textures, tmp_path_factory):
    """Over λ, "a" has the best curve and "b" the next two. Over β, the order differs."""
    dataset = create_fake_dataset(textures, 2, 50)
    splits, error_counts = (
        create_result(dataset, dataset.labels).splits,
        iter([30, 5, 40, 41, 10, 20, 21, 11]),
    )
    results = [
        create_result(
            dataset, dataset.labels ^ (np.arange(100) < next(error_counts)), splits, method, point
        )
        for method in "ab"
        for point in (
            {"lambda": lambda_value, "beta": beta_value}
            for lambda_value in (1, 2)
            for beta_value in (1, 2)
        )
    ]
    return write_evaluation_page(tmp_path_factory, dataset, results)


def test_method_colour_is_consistent_and_grid_marks_best_cell(visit, grid_report):
    page = visit(grid_report)
    assert [text.strip() for text in page.get_texts(".map .best")] == ["★ 95.0", "★ 90.0"]
    methods = [name[0] for name in page.get_texts(".legend bdi")]
    colours = page.get_properties(".legend path", "getAttribute('stroke')")
    assert len(methods) == 8 and len(set(zip(methods, colours, strict=True))) == 2
    for source in page.get_properties("#sweeps .chart", "src"):
        chart = b64decode(source.partition(",")[2]).decode()
        chart_colours = re.findall(r"stroke: (#\w+); stroke-width: 1.5", chart)
        assert chart_colours == colours[:4] == colours[4:] and len(set(chart_colours)) == 2
