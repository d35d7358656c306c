"""`train` and `evaluate` on images whose groups were not declared."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dsc
from dsc.pipeline import undeclared_groups
from tests.helpers import run_dsc

FAST_OPTIONS = ["--set", "atoms=4"]
COLUMN_OPTION = "--group-column lesion_id"


def generate_specimen(rng):
    """Return a 144 × 144 RGB texture with a random frequency and colour."""
    frequencies, (vertical, horizontal) = np.fft.fftfreq(144), rng.uniform(-0.25, 0.25, 2)
    distance = (frequencies[:, None] - vertical) ** 2 + (frequencies - horizontal) ** 2
    spectrum = np.fft.fft2(rng.normal(size=(144, 144))) * np.exp(-distance / 0.002)
    texture = np.fft.ifft2(spectrum).real
    pixels = (25 * texture / texture.std())[..., None] + rng.uniform(80, 170, 3)
    return pixels.clip(0, 255).astype(np.uint8)


def write_views(directory, name_template, specimen_count=12):
    """Write 3 views of each specimen, with labels that are independent of the pixels."""
    rng, lines = np.random.default_rng(0), ["lesion_id,path,label"]
    for specimen_index in range(specimen_count):
        specimen, label = generate_specimen(rng), "ab"[specimen_index % 2]
        for view in np.split(specimen[:, :48], 3):
            name = name_template.format(label=label, group=specimen_index, id=rng.bytes(8).hex())
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(view).save(directory / name)
            lines.append(f"LES_{specimen_index},{name},{label}")
    return "\n".join(lines)


@pytest.fixture(scope="module")
def lesion_table(tmp_path_factory):
    table = tmp_path_factory.mktemp("lesions") / "metadata.csv"
    table.write_text(write_views(table.parent, "images/x{id}.png"))
    return table


@pytest.fixture(scope="module")
def augmented_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    write_views(directory, "{label}/part{group}_jpg.rf.{id}.png")
    return directory


def train_model(source, model_path, *options):
    return run_dsc("train", source, "--out", model_path, *FAST_OPTIONS, *options)


def test_column_changes_the_figures_and_not_the_model(lesion_table, tmp_path):
    found, ignored, declared = (
        train_model(lesion_table, tmp_path / str(index), "--json", *options).json[
            "cross_validation"
        ]
        for index, options in enumerate(([], ["--group", "none"], COLUMN_OPTION.split()))
    )
    assert found["grouped_by"] == COLUMN_OPTION and ignored["grouped_by"] is None
    assert found == declared | {"ungrouped": ignored}
    assert found["accuracy"] < 0.7 and ignored["accuracy"] > 0.95
    predictions = [run_dsc("predict", tmp_path / name, lesion_table).stdout for name in "012"]
    assert predictions[0] == predictions[1] != predictions[2]


def test_output_and_report_name_the_groups_and_give_both_figures(lesion_table, tmp_path):
    result = train_model(lesion_table, tmp_path / "model", "--report", tmp_path / "report.html")
    assert f"by 5 folds of whole groups ({COLUMN_OPTION})." in result.stdout
    assert "On new images of the same groups: 100.0%" in result.stdout
    assert "the same value in column 'lesion_id' ('LES_0', 'LES_1'" in result.stderr
    accuracy = float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) / 100
    page = (tmp_path / "report.html").read_text()
    assert f"{round(36 * (1 - accuracy))} wrong in 36 tests" in page
    assert f"<code>{COLUMN_OPTION}</code>" in page and "within the same groups" in page


def test_reused_hyperparameters_also_reveal_leakage(tmp_path):
    write_views(tmp_path, "{label}/part{group}_jpg.rf.{id}.png", specimen_count=40)
    with pytest.warns(UserWarning, match=r"part of the file name \('part0', 'part1'"):
        classifier = dsc.ImageClassifier(settings={"atoms": 4}).fit(tmp_path)
    summary = classifier.cross_validation_
    assert (summary["images"], summary["how"]) == (120, "5 folds")
    assert summary["accuracy"] < 0.7 and summary["ungrouped"]["accuracy"] > 0.95


def test_evaluate_names_the_option_and_keeps_its_splits(augmented_export):
    arguments = "evaluate", augmented_export, *FAST_OPTIONS, "--json"
    first, cached, ignored = (
        run_dsc(*arguments, *options) for options in ([], [], ["--group", "none"])
    )
    assert first.json == ignored.json and "resemble" not in ignored.stderr
    assert "resemble" in cached.stderr and undeclared_groups.SEARCH_CAPTION not in cached.stderr
    grouped = run_dsc(*arguments, *shlex.split(re.search("add `(.*?)`", first.stderr)[1]))
    assert "resemble" not in grouped.stderr
    assert grouped.json["results"][0]["accuracy"]["mean"] < 0.7
    assert first.json["results"][0]["accuracy"]["mean"] > 0.9


def test_repeated_names_of_independent_images_are_not_reported(textures, tmp_path):
    table = tmp_path / "labels.csv"
    paths = enumerate(sorted(textures.glob("*/*")))
    rows = [f"{path},{path.parent.name},batch{index % 2}\n" for index, path in paths]
    table.write_text("".join(["path,label,batch\n", *rows]))
    result = train_model(table, tmp_path / "model", "--json")
    assert undeclared_groups.SEARCH_CAPTION in result.stderr
    assert result.json["cross_validation"]["grouped_by"] is None


def test_documented_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_views(tmp_path / "kth-tips2", "{label}/sample_{group}/x{id}.png")
    page = (Path(__file__).parents[2] / "docs" / "groups.md").read_text()
    outputs = [
        run_dsc(*shlex.split(line), *FAST_OPTIONS).stdout
        for line in re.findall("^dsc (.*)", page, re.M)
    ]
    assert len(outputs) == 2 and all("of whole groups" in output for output in outputs)


@pytest.mark.filterwarnings("ignore:Not tested")
def test_separate_test_set_may_be_one_group(augmented_export):
    paths = sorted(map(str, augmented_export.glob("*/*")))
    train, test = (
        (subset, [Path(path).parent.name for path in subset]) for subset in (paths[3:], paths[:3])
    )
    evaluation = dsc.evaluate(*train, test=test, group=r"/part(\d+)_", method="pca")
    assert evaluation.splits["test_images"].tolist() == [3]
