import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import dsc
from dsc.methods.catalog import METHODS
from dsc.methods.pipeline_config import get_method_bindings
from dsc.model.file import read_model, write_model
from dsc.storage import zarr_io
from tests.helpers import SMALL_SETTINGS, list_paths_and_labels, run_dsc, write_textures
from tests.networks import write_transformer


@pytest.fixture(scope="module")
def saved_model_path(textures, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    dsc.ImageClassifier("nllsc-ci", SMALL_SETTINGS).fit(textures).save(path)
    return path


@pytest.mark.filterwarnings("ignore:An image is 2,000 pixels long")
@pytest.mark.parametrize("method", [name for name in METHODS if "dinov2" not in name])
def test_method_learns_and_round_trips(method, textures, tmp_path):
    settings = {
        key: value for key, value in SMALL_SETTINGS.items() if key in get_method_bindings(method)
    }
    if "pretrained" in method:
        write_transformer(tmp_path / "network")
        settings["model"] = str(tmp_path / "network")
    model = dsc.ImageClassifier(method, settings).fit(textures)
    paths, labels = list_paths_and_labels(textures)
    assert model.score(paths, labels) > 0.9
    extreme_images = [
        np.zeros((1, 1), np.uint8),
        np.full((10, 2000, 3), 9, np.uint8),
        Image.open(paths[0]).resize((90, 500)),
    ]
    probabilities = model.predict_proba(extreme_images + paths[::6])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    model.save(tmp_path / "model")
    np.testing.assert_allclose(
        dsc.load(tmp_path / "model").predict_proba(extreme_images + paths[::6]),
        probabilities,
        atol=1e-5,
    )


def test_predictions_match_across_workers_threads_and_processes(tmp_path):
    train_directory, test_directory = (
        write_textures(tmp_path / "train", 25),
        write_textures(tmp_path / "new", 25, seed=1),
    )
    # Corrupt some labels, so that the probabilities are not all 1.
    for path in sorted(train_directory.glob("*/*"))[::4]:
        path.rename(train_directory / "across" / f"{path.parent.name}-{path.name}")
    outputs = []
    for workers in ([], ["--workers", 1], ["--workers", 2]):
        store, model = ["--store", tmp_path / "store"], tmp_path / "model"
        options = ["--method", "nllsc-ci", "--set", "atoms=32", "--set", "templates=3000"]
        run_dsc("train", train_directory, "--out", model, *options, *store, *workers)
        outputs.append(
            run_dsc("predict", model, test_directory, *store, *workers[: 2 * (2 in workers)]).stdout
        )
        shutil.rmtree(tmp_path / "store")
    assert outputs[0] == outputs[1] == outputs[2]
    assert len({line.split(",")[-2] for line in outputs[0].splitlines()}) > 20
    command_line = [sys.executable, "-m", "dsc", "predict", model, test_directory / "down"]
    lines = subprocess.run(
        command_line, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[1:] == outputs[0].splitlines()[26:51]


def test_failed_save_preserves_previous_model(saved_model_path, textures, tmp_path, monkeypatch):
    path = shutil.copytree(saved_model_path, tmp_path / "model")
    (path / "notes.txt").write_text("mine")
    replacement = dsc.ImageClassifier("llc", SMALL_SETTINGS).fit(textures)
    with monkeypatch.context() as patch:
        patch.setattr(zarr_io, "write_record", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            replacement.save(path)
    assert dsc.load(path).method == "nllsc-ci"
    replacement.save(path)
    assert dsc.load(path).method == "llc"
    assert len(list(path.iterdir())) == 3 and (path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("corruption", ["delete", "truncate", "flip"])
def test_file_corruption_is_rejected_or_leaves_arrays_intact(
    saved_model_path, tmp_path, corruption
):
    path = shutil.copytree(saved_model_path, tmp_path / "model")
    expected, _ = read_model(str(path))
    for file in [file for file in path.rglob("*") if file.is_file()]:
        data = file.read_bytes()
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        file.unlink() if corruption == "delete" else file.write_bytes(
            data[:middle] if corruption == "truncate" else flipped
        )
        try:
            actual, _ = read_model(str(path))
        except dsc.InputError:
            pass
        else:
            assert corruption == "flip" and file.name == "zarr.json"
            assert all(np.array_equal(actual[name], expected[name]) for name in expected)
        file.write_bytes(data)


def test_load_rejects_foreign_newer_and_tampered_models(saved_model_path, tmp_path):
    with pytest.raises(dsc.InputError, match="dsc did not write it"):
        dsc.load(tmp_path)
    zarr_io.write_record(str(tmp_path / "newer"), {"kind": "model", "format": 99})
    with pytest.raises(dsc.InputError, match="newer dsc"):
        dsc.load(tmp_path / "newer")
    arrays, record = read_model(str(saved_model_path))
    write_model(
        str(tmp_path / "a"),
        arrays,
        record | {"scorer": {"type": "Popen", "fields": {"args": "true"}}},
    )
    indices = next(name for name in arrays if name.endswith("indices"))
    write_model(str(tmp_path / "b"), arrays | {indices: arrays[indices] + 10**6}, record)
    write_model(str(tmp_path / "c"), arrays | {"head.weights": arrays["head.weights"][1:]}, record)
    record["extractor"]["fields"]["spec"]["fields"]["side"] = 10**9
    write_model(str(tmp_path / "d"), arrays, record)
    for name in "abcd":
        with pytest.raises(dsc.InputError, match="not a model that dsc wrote"):
            dsc.load(tmp_path / name)


@pytest.mark.parametrize("method", ["residual", "llc"])
def test_load_rejects_pyramid_level_without_cells(method, textures, tmp_path):
    dsc.ImageClassifier(method, {"atoms": 8}).fit(textures).save(tmp_path / "model")
    arrays, record = read_model(str(tmp_path / "model"))
    channel = record["extractor"]["fields"]["spec"]["fields"]["channels"][0]["fields"]
    levels = (
        channel["levels"][0] if method == "residual" else channel["pyramid"]["fields"]["levels"]
    )
    levels[1] = 0
    write_model(str(tmp_path / "model"), arrays, record)
    with pytest.raises(dsc.InputError, match="levels must be"):
        dsc.load(tmp_path / "model")


def test_load_rejects_coder_with_too_many_neighbours(textures, tmp_path):
    dsc.ImageClassifier("llc", {"atoms": 130}).fit(textures).save(tmp_path / "model")
    arrays, record = read_model(str(tmp_path / "model"))
    tampered_json = json.dumps(record).replace('"neighbours": 5', '"neighbours": null')
    write_model(str(tmp_path / "model"), arrays, json.loads(tampered_json))
    with pytest.raises(dsc.InputError, match="at most 128 neighbours"):
        dsc.load(tmp_path / "model")
