"""`predict` streams: its memory is constant, its output is atomic, and it resumes."""

import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import dsc as package
from dsc.api.options import PredictOptions
from dsc.api.predict import predict_table
from dsc.model.model import ModelOutput
from dsc.model.predictions import Predictions
from dsc.pipeline.stages import prediction
from dsc.storage import format_marker, zarr_io
from dsc.storage.retries import UnreadableFileError
from tests.helpers import FAST_PCA_OPTIONS, run_dsc, write_textures

IMAGE_COUNT = 150


@pytest.fixture(scope="module")
def model(textures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    run_dsc("train", textures, "--out", directory, *FAST_PCA_OPTIONS)
    return directory


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_textures(tmp_path / "images", IMAGE_COUNT // 3, seed=5)


@pytest.fixture
def fetched_paths(monkeypatch):
    """The paths of the images that have been read for prediction."""
    paths, fetch = [], prediction.read_source
    monkeypatch.setattr(prediction, "read_source", lambda path: paths.append(path) or fetch(path))
    return paths


def interrupt_prediction(model, images, row_count, **options):
    """Interrupt a run once it has produced `row_count` rows."""
    rows = []

    def on_rows(batch):
        rows.extend(batch.rows)
        if len(rows) >= row_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict_table(PredictOptions(model=model, sources=[str(images)], **options), on_rows)


def test_csv_and_json_output_match_python_predictions(model, images, tmp_path):
    (images / "down" / "broken.png").touch()
    with pytest.warns(UserWarning, match="broken.png"):
        probabilities = package.load(model).predict_proba(images)
    expected = -np.sort(-probabilities[~np.isnan(probabilities[:, 0])])[:, :2]
    csv_result = run_dsc("predict", model, images, "--top", 2)
    actual_scores = [[float(row["score"]), float(row["score_2"])] for row in csv_result.rows]
    np.testing.assert_allclose(actual_scores, expected, atol=1e-4)
    json_result = run_dsc(
        "predict", model, images, "--top", 2, "--json", "--out", tmp_path / "out.csv"
    ).json
    assert (tmp_path / "out.csv").read_text() == csv_result.stdout
    assert [[row["score"], row["score_2"]] for row in json_result["predictions"]] == actual_scores
    assert json_result["images"] == IMAGE_COUNT and [
        skipped_image["reason"] for skipped_image in json_result["skipped"]
    ] == ["empty file"]
    assert not (tmp_path / "cache" / "dsc" / "store").exists()


@pytest.mark.parametrize("to_file", [False, True])
def test_interrupted_run_resumes_from_journal(model, images, tmp_path, fetched_paths, to_file):
    expected, output_path = (
        run_dsc("predict", model, images).stdout,
        tmp_path / "out" / "labels.csv",
    )
    interrupt_prediction(model, images, 100, out=output_path if to_file else None)
    assert not output_path.exists()
    (journal,) = tmp_path.rglob("*.journal")
    journal.write_bytes(journal.read_bytes()[:-3])  # truncated, as after SIGKILL
    command = ["predict", model, images, *(["--out", output_path] if to_file else [])]
    fetched_paths.clear()
    plan = run_dsc(*command, "--dry-run", "--json").json
    assert (plan["images"], plan["stages"][0]["stored"], fetched_paths) == (IMAGE_COUNT, 0.6, [])
    result = run_dsc(*command)
    assert (output_path.read_text() if to_file else result.stdout) == expected
    assert len(fetched_paths) == IMAGE_COUNT - 90
    assert not [*tmp_path.rglob("*.journal"), *tmp_path.rglob("*.partial")]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("recovers", [False, True])
def test_resume_retries_unreadable_images(model, images, monkeypatch, recovers):
    # The range includes a full batch.
    failing_paths = {str(path) for path in sorted(images.glob("across/*"))[7:20]}
    fetch = prediction.read_source

    def fetch_or_fail(path):
        if path in failing_paths:
            raise UnreadableFileError("permission denied")
        return fetch(path)

    complete = run_dsc("predict", model, images, "--json").json
    monkeypatch.setattr(prediction, "read_source", fetch_or_fail)
    incomplete = run_dsc("predict", model, images, "--json").json
    assert len(incomplete["skipped"]) == 13
    interrupt_prediction(model, images, 50)
    if recovers:
        failing_paths.clear()
    resumed = run_dsc("predict", model, images, "--json")
    assert "An interrupted run had finished 70" in resumed.stderr
    assert resumed.json == (complete if recovers else incomplete)


@pytest.mark.parametrize("change", ["image", "list", "model", "top"])
def test_resume_discards_stale_results(model, images, textures, tmp_path, change):
    model, output_path, top = shutil.copytree(model, tmp_path / "model"), tmp_path / "out.csv", 1
    interrupt_prediction(model, images, 100, out=output_path)
    if change == "image":
        shutil.copy(min(images.glob("slant/*")), sorted(images.glob("across/*"))[30])
    elif change == "list":
        min(images.glob("down/*")).unlink()
    elif change == "model":
        run_dsc("train", textures, "--out", model, *FAST_PCA_OPTIONS, "--set", "components=2")
    else:
        top = 2
    run_dsc("predict", model, images, "--top", top, "--out", output_path)
    assert output_path.read_text() == run_dsc("predict", model, images, "--top", top).stdout


def test_rows_stream_to_temporary_file_and_stale_one_is_removed(model, images, tmp_path):
    output_path, line_counts = tmp_path / "out.csv", []
    (tmp_path / f"out.csv.dsc-{2**30}-1.partial").write_text("written by a terminated process")

    def on_rows(batch):
        (temporary_file,) = tmp_path.glob("out.csv*")
        line_counts.append(len(temporary_file.read_text().splitlines()))

    predict_table(PredictOptions(model=model, sources=[str(images)], out=output_path), on_rows)
    assert line_counts == list(range(11, IMAGE_COUNT + 2, 10))
    assert [*tmp_path.glob("out.csv*")] == [output_path]


def test_too_many_unreadable_images_leave_no_output(model, images, tmp_path):
    for path in images.glob("slant/*"):
        path.write_bytes(b"")
    result = run_dsc("predict", model, images, "--json", "--out", tmp_path / "out.csv", status=2)
    assert (
        "cannot be read" in result.stderr and not result.stdout and not [*tmp_path.glob("out.csv*")]
    )


def test_predict_works_without_writable_cache(model, images, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert len(run_dsc("predict", model, images).rows) == IMAGE_COUNT
    assert len(package.load(model).predict(images)) == IMAGE_COUNT


def test_peak_memory_is_independent_of_row_count(model, tmp_path, monkeypatch):
    image = np.zeros((16, 16), np.uint8)
    Image.fromarray(image).save(tmp_path / "0.png")

    def predict_images(model, top, sources):
        probabilities = np.full((len(sources), 3), 1 / 3)
        residuals = np.zeros((len(sources), model.shift_test.class_means.shape[1]))
        batch = ModelOutput(probabilities, None, probabilities, residuals)
        predictions = Predictions.select_top(range(len(sources)), batch, top)
        return prediction.PredictionTaskResult(predictions, [])

    monkeypatch.setattr(prediction, "predict_images", predict_images)
    peak_bytes = []
    for row_count in (5_000, 5_000, 20_000):  # the first run is a warm-up
        table = tmp_path / "list.csv"
        table.write_text("path\n" + "".join(f"{row}.png\n" for row in range(row_count)))
        tracemalloc.start()
        predict_table(PredictOptions(model=model, sources=[str(table)], out=tmp_path / "out.csv"))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 20_001
    assert peak_bytes[2] - peak_bytes[1] < 15_000 * 20


def test_model_marker_without_group_is_rejected(textures, tmp_path):
    zarr_io.write_record(str(tmp_path), format_marker.build_marker("model"))
    assert str(tmp_path) in run_dsc("predict", tmp_path, textures, status=2).stderr
