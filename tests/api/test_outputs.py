"""Outputs never destroy other data, and Python's results stay aligned with their inputs."""

import stat
import subprocess
import sys

import numpy as np
import pytest
import zarr

from dsc import ImageClassifier, load
from tests.helpers import list_paths_and_labels, run_dsc, write_textures

SETTINGS = ["--method", "llc", "--set", "atoms=8"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_textures(tmp_path_factory.mktemp("images"), 6, classes=("across", "down"))


@pytest.fixture(scope="module")
def model(images, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    run_dsc("train", images, *SETTINGS, "--out", path)
    return path


@pytest.mark.parametrize("store", ["store", "cache/store"])
def test_store_may_be_inside_output_directory(images, model, tmp_path, store):
    run, export = tmp_path / "run", tmp_path / "export"
    run_dsc("train", images, *SETTINGS, "--out", run, "--store", run / store)
    assert list(load(run).classes_) == ["across", "down"]
    run_dsc("features", model, images, "--out", export, "--store", export / store)
    assert len(zarr.open_array(export / "features")[:, 0]) == 12


def test_user_file_beside_nested_store_is_still_refused(images, model, tmp_path):
    run_dsc(
        "features", model, images, "--out", tmp_path / "export", "--store", tmp_path / "run/a/store"
    )
    (tmp_path / "run/a/notes.txt").touch()
    assert "not a dsc model" in run_dsc("train", images, "--out", tmp_path / "run", status=2).stderr


@pytest.mark.parametrize(
    "options",
    [
        ["--out", "x", "--store", "x"],
        ["--out", "x", "--store", "x/store"],
        ["--out", "x", "--report", "x/report.html"],
        ["--out", "x/labels.csv", "--report", "x"],
    ],
)
def test_overlapping_paths_are_refused_before_any_work(
    images, model, tmp_path, monkeypatch, options
):
    monkeypatch.chdir(tmp_path)
    error = run_dsc("predict", model, images, *options, status=2).stderr
    assert options[0] in error and options[2] in error
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
@pytest.mark.parametrize("mode", [0o400, 0o600, 0o664])
def test_replaced_output_keeps_its_mode(images, model, tmp_path, mode):
    path = tmp_path / "predictions.csv"
    run_dsc("predict", model, images / "across", "--out", path)
    path.chmod(mode)
    run_dsc("predict", model, images, "--out", path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert len(path.read_text().splitlines()) == 13


def test_output_is_replaced_only_by_same_command_and_option(images, model, tmp_path):
    path = tmp_path / "labels"
    for _ in range(2):
        run_dsc("clean", images, *SETTINGS, "--out", path)
    content = path.read_text()
    assert "--force" in run_dsc("predict", model, images, "--out", path, status=2).stderr
    options = ["--out", tmp_path / "other.csv", "--report", path]
    assert "--force" in run_dsc("clean", images, *options, status=2).stderr
    assert path.read_text() == content
    run_dsc("predict", model, images, "--out", path, "--force")
    assert path.read_text().startswith("path,label,score")
    assert (
        "--force" in run_dsc("evaluate", images, "--model", model, "--out", path, status=2).stderr
    )
    run_dsc("evaluate", images, "--model", model, "--out", path, "--force")
    assert "--force" in run_dsc("predict", model, images, "--out", path, status=2).stderr


@pytest.mark.parametrize("name", ["features/notes.txt", "path/notes.txt", "path"])
def test_forced_export_keeps_user_files(images, model, tmp_path, name):
    (user_file := tmp_path / name).parent.mkdir(exist_ok=True)
    user_file.write_text("user data")
    error = run_dsc("features", model, images, "--out", tmp_path, "--force", status=2).stderr
    assert "was not exported by dsc" in error
    assert user_file.read_text() == "user data" and len([*tmp_path.iterdir()]) == 1


def test_repeated_export_replaces_only_its_arrays(images, model, tmp_path):
    run_dsc("features", model, images, "--out", tmp_path)
    (user_file := tmp_path / "features/notes.txt").write_text("user data")
    run_dsc("features", model, images / "down", "--out", tmp_path)
    assert user_file.read_text() == "user data"
    assert [zarr.open_array(tmp_path / name).shape[0] for name in ("features", "path")] == [6, 6]


def test_predict_returns_one_label_per_csv_row(images, model, tmp_path):
    paths, labels = list_paths_and_labels(images)
    rows = [0, 0, 11, 0]
    (table := tmp_path / "rows.csv").write_text("path\n" + "\n".join(str(paths[i]) for i in rows))
    assert list(load(model).predict(table)) == [labels[i] for i in rows]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_score_counts_unreadable_image_as_error(images, tmp_path):
    paths, labels = list_paths_and_labels(images)[0], [0] * 6 + [1] * 6
    classifier = ImageClassifier("llc", {"atoms": 8}).fit(paths, labels)
    assert classifier.score(paths, labels) == 1
    paths, labels = [*paths, tmp_path / "missing.png"], [*labels, 0]
    assert classifier.score(paths, labels) == pytest.approx(12 / 13)
    assert classifier.score(paths, labels, np.r_[np.ones(12), 4]) == pytest.approx(12 / 16)


def test_predict_does_not_import_zarr(images, model):
    program = (
        "import atexit, sys; from dsc.cli.main import main; "
        "atexit.register(lambda: print('zarr' in sys.modules)); main()"
    )
    command = [sys.executable, "-c", program, "predict", model, images]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"
