import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from dsc.api.config import PROTOCOLS
from dsc.cli.main import app
from dsc.storage.csv_output import save_csv
from tests.helpers import CLASS_NAMES, SMALL_OPTIONS, list_paths_and_labels, run_dsc, write_textures

LLC = ("--method", "llc", *SMALL_OPTIONS)


@pytest.fixture(scope="module")
def model(textures, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "model"
    assert (
        "Cross-validated accuracy: 100.0%" in run_dsc("train", textures, "--out", path, *LLC).stdout
    )
    return path


def test_demo_trains_and_rejects_nonempty_directory(tmp_path):
    assert run_dsc("demo", "--out", tmp_path / "demo", "--json").json["accuracy"] > 0.85
    assert "not empty" in run_dsc("demo", "--out", tmp_path / "demo", status=2).stderr


def test_predict_sorts_classes_by_probability(model, textures):
    rows = run_dsc(
        "predict", model, textures / "down", textures / "slant" / "0-01.png", "--top", 9
    ).rows
    assert ",".join(rows[0]) == "path,label,score,label_2,score_2,label_3,score_3,unfamiliar"
    assert [row["label"] for row in rows] == ["down"] * 12 + ["slant"]
    for row in rows:
        scores = [float(row[key]) for key in ("score", "score_2", "score_3")]
        assert scores == sorted(scores, reverse=True) and sum(scores) == pytest.approx(1, abs=1e-3)


def test_saved_model_is_scored_by_class_name(model, tmp_path):
    write_textures(tmp_path, 4, seed=3, classes=(*CLASS_NAMES, "new"))
    shutil.rmtree(tmp_path / "across")
    run_result = run_dsc("evaluate", tmp_path, "--model", model, "--json")
    assert run_result.json["results"][0]["accuracy"] == {"mean": pytest.approx(2 / 3), "std": 0}
    assert "never seen 'new'" in run_result.stderr


def test_sweep_marks_best_result_per_training_size(textures):
    options = ["--method", "pca,src", "--grid", "train-per-class=2,4", "--repeats", 1]
    assert run_dsc("evaluate", textures, *options).stdout.count("best at this size and noise") == 2


def test_grid_key_applies_only_to_methods_that_declare_it(textures):
    grid = ("--grid", "lambda=0.2,0.4", "--grid", "train-per-class=2,4", "--repeats", 2)
    run_result = run_dsc(
        "evaluate", textures, "--method", "llc,scspm", *SMALL_OPTIONS, *grid, "--json"
    )
    points = [(result["method"], *result["grid"].values()) for result in run_result.json["results"]]
    assert points == [
        ("llc", 2),
        ("llc", 4),
        *(("scspm", x, n) for x in (0.2, 0.4) for n in (2, 4)),
    ]
    assert all(result["difference_from_best"]["mean"] <= 0 for result in run_result.json["results"])


def test_repair_recovers_from_label_noise(tmp_path):
    options = (
        "--label-noise",
        0.3,
        "--repair",
        "none,trust",
        "--train-per-class",
        30,
        "--repeats",
        2,
    )
    unrepaired, repaired = run_dsc(
        "evaluate", write_textures(tmp_path, 40), *LLC, *options, "--json"
    ).json["results"]
    assert unrepaired["labels_right"]["mean"] == pytest.approx(0.7, abs=0.1)
    assert repaired["labels_right"]["mean"] > 0.95 and repaired["flag_recall"]["mean"] > 0.9
    assert repaired["accuracy"]["mean"] > unrepaired["accuracy"]["mean"]


def test_edited_clean_output_is_preserved_and_trainable(tmp_path):
    directory, output_path = write_textures(tmp_path / "images", 20), tmp_path / "labels.csv"
    (directory / "down" / "0-03.png").rename(directory / "slant" / "stray.png")
    shutil.copy(directory / "across" / "0-00.png", directory / "down" / "twin.png")
    run_result = run_dsc("clean", directory, "--out", output_path, *LLC, "--json")
    assert (
        run_result.json["changed"] == 2 and "same picture has different labels" in run_result.stderr
    )
    rows = list(csv.DictReader(output_path.read_text().splitlines()))
    assert len(rows) == 61 and list(rows[0]) == [
        "path",
        "given",
        "suggested",
        "confidence",
        "changed",
        "finding",
        "reviewed",
        "group",
    ]
    top_rows = {
        (row["path"].rpartition("/")[2], row["suggested"], row["changed"]) for row in rows[:2]
    }
    assert top_rows == {("stray.png", "down", "true"), ("twin.png", "across", "true")}
    run_dsc("clean", directory, "--out", output_path, *LLC)
    edited = output_path.read_text().replace("twin.png,down,across", "twin.png,down,")
    output_path.write_text(edited)
    assert "edited" in run_dsc("clean", directory, "--out", output_path, *LLC, status=2).stderr
    assert output_path.read_text() == edited
    assert (
        run_dsc("train", output_path, "--out", tmp_path / "model", *LLC, "--json").json["images"]
        == 60
    )
    assert (
        run_dsc("predict", tmp_path / "model", directory / "slant" / "stray.png").rows[0]["label"]
        == "down"
    )


def test_evaluate_and_clean_accept_precomputed_embeddings(textures, tmp_path):
    paths, labels = list_paths_and_labels(textures)
    embeddings = np.eye(3)[np.unique(labels, return_inverse=True)[1]] + np.random.default_rng(
        0
    ).normal(0, 0.05, (36, 3))
    labels[0] = "slant"
    save_csv(tmp_path / "labels.csv", ("path", "label"), zip(map(str, paths), labels, strict=True))
    np.save(tmp_path / "f.npy", embeddings)
    arguments = (tmp_path / "labels.csv", "--features", tmp_path / "f.npy", "--json")
    assert run_dsc("evaluate", *arguments).json["results"][0]["accuracy"]["mean"] > 0.9
    assert run_dsc("clean", *arguments, "--out", tmp_path / "out.csv").json["changed"] == 1
    for invalid_embeddings, message in (
        (embeddings[1:], "each of the 36 rows"),
        (embeddings * np.nan, "NaN"),
    ):
        np.save(tmp_path / "f.npy", invalid_embeddings)
        assert message in run_dsc("evaluate", *arguments, status=2).stderr


def test_inspect_detects_corruption_and_prune_keeps_user_files(textures, model, tmp_path):
    store = tmp_path / "store"
    run_dsc("train", textures, "--out", tmp_path / "model", *LLC, "--store", store)
    assert run_dsc("inspect", model, "--json").json["classes"] == list(CLASS_NAMES)
    assert "neighbours=5" in run_dsc("inspect", model).stdout
    assert run_dsc("inspect", store, "--json").json["whole"]
    next(store.glob("codes/*/*/values/c*")).unlink()
    assert "not whole" in run_dsc("inspect", store).stdout
    (store / "codes" / "mine.txt").write_text("mine")
    assert run_dsc("prune", store, "--json").json["freed"] > 36 * 49 * 128
    kinds = {entry["kind"] for entry in run_dsc("inspect", store, "--json").json["contents"]}
    assert "features" in kinds and not kinds & {"codes", "descriptors"}
    assert run_dsc("prune", store, "--all", "--json").json["left"] == 0
    assert (store / "codes" / "mine.txt").exists()


def test_methods_are_listed_with_their_settings():
    assert "lambda=0.4" in run_dsc("methods").stdout
    assert "nearest atoms" in run_dsc("methods", "NLLSC").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train {0}/nowhere --out {1}/m", "nowhere"),
        ("train {0}/down --out {1}/m", "subdirectory"),
        ("train {0} --out {0}/down", "not a dsc model"),
        ("train {0} --out {0}/down/0-00.png", "names a .png file"),
        ("train {0} --out {0}/down/0-00.png/m", "Cannot write"),
        ("train {0} --out {1}/m --store {0}", "not a dsc store"),
        ("train {0} --out {1}/m --method nlsc-ci", "Did you mean 'nllsc-ci'"),
        ("train {0} --out {1}/m --method llc,bow", "Give one --method"),
        ("train {0} --out {1}/m --set atom=5", "Did you mean 'atoms'"),
        ("train {0} --out {1}/m --set atoms=0", "from 2 to"),
        ("train {0} --out {1}/m --set atoms", "KEY=VALUE"),
        ("train {0} --out {1}/m --method nllsc --set lambda=nan", "a number from"),
        ("train {0} --out {1}/m --method m-ksr --set head=elk", "elm"),
        ("train {0} --out {1}/m --method grr --set iterations=-1", "iterations"),
        ("train {0} --out {1}/m --method llc --set step=2 --set side=1024", "patches"),
        ("train {0} --out {1}/m --dictionary {2} --set atoms=9", "ask for others"),
        ("train {0} --out {1}/m --seed -1", "--seed"),
        ("train {0} --out {1}/m --workers 0", "--workers"),
        ("train {0} --out {1}/m --config scene16", "Did you mean 'scene15'"),
        ("train {0} --out {1}/m --report {0}/down/0-00.png", "names a .png file"),
        ("predict {0} {0}", "not a model"),
        ("predict {2} {0}/down/0-00.png --out {0}/down/0-00.png", "names a .png file"),
        ("features {2} {0} --out {2}", "not a dsc features"),
        ("evaluate {0} --folds 3 --train-per-class 2", "cannot go with"),
        ("evaluate {0} --split first", "needs --train-per-class"),
        ("evaluate {0} --train-per-class 0", "--train-per-class"),
        ("evaluate {0} --label-noise 30", "such as 0.3"),
        ("evaluate {0} --model {2} --method llc", "cannot go with --method"),
        ("evaluate {0} --grid lambda=1,2", "Unknown setting"),
        ("clean {0} --out {1}/c.csv --repair none", "needs a repair"),
        ("prune {0}", "not a store"),
        ("inspect {0}", "neither"),
    ],
)
def test_invalid_arguments_print_one_error_before_any_work(
    textures, model, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.setattr("dsc.pipeline.stages.scan.read_source", None)
    original_mtimes = {path: path.stat().st_mtime_ns for path in textures.rglob("*")}
    run_result = run_dsc(*arguments.format(textures, tmp_path, model).split(), status=2)
    assert (
        message in run_result.stderr
        and run_result.stderr.count("\n") == 1
        and not run_result.stdout
    )
    assert original_mtimes == {path: path.stat().st_mtime_ns for path in textures.rglob("*")}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("notes", "train {0} --out {1}", "not a dsc model"),
        ("page.html", "train {0} --out {1}-model --report {1}", "not written by dsc"),
        ("list.csv", "predict {2} {1} --out {1}", "is an input"),
    ],
)
def test_output_does_not_replace_existing_file(textures, model, tmp_path, name, arguments, message):
    (path := tmp_path / name).write_text(text := f"path\n{textures}/down/0-00.png\n")
    assert message in run_dsc(*arguments.format(textures, path, model).split(), status=2).stderr
    assert path.read_text() == text


def test_too_many_unreadable_images_stop_the_run(tmp_path):
    directory = write_textures(tmp_path / "images", 4)
    for path in directory.glob("down/*"):
        path.write_bytes(b"")
    assert (
        "4 of 12 images cannot be read"
        in run_dsc("train", directory, "--out", tmp_path / "m", status=2).stderr
    )


def test_control_characters_in_names_are_escaped(tmp_path):
    directory = write_textures(tmp_path / "images", 3, classes=("=1+1", "\x1b[31m[red]"))
    Image.new("L", (9, 9)).save(directory / "=1+1" / "\x1b]0;title\a.png")
    (directory / "=1+1" / "\x1b[2J.png").write_bytes(b"")
    run_result = run_dsc("train", directory, "--out", tmp_path / "model", *LLC)
    assert (
        "\x1b"
        not in run_result.stderr + run_result.stdout + run_dsc("inspect", tmp_path / "model").stdout
    )
    assert "'=1+1" in {
        row["label"] for row in run_dsc("predict", tmp_path / "model", directory).rows
    }


def test_command_line_overrides_config_file(textures, tmp_path):
    text = '\ufeffMethod = "LLC"\r\ntrain_per_class = 3\r\nrepeats = 2\r\n'
    text += "[set]\r\natoms = 16\r\nrounds = 1\r\n"
    (tmp_path / "c.toml").write_bytes(text.encode())
    arguments = ("evaluate", textures, "--config", tmp_path / "c.toml", "--json")
    (result,) = run_dsc(*arguments, "--set", "atoms=8", "--folds", 3).json["results"]
    assert (result["method"], result["splits"]) == ("llc", 3)
    assert (result["settings"]["atoms"], result["settings"]["rounds"]) == (8, 1)
    for text, message in (
        ("metod = 'llc'", "Did you mean 'method'"),
        ("seed = ", "line 1"),
        ("set = 3", "--set"),
        ("", "no option"),
    ):
        (tmp_path / "c.toml").write_text(text + "\n")
        assert message in run_dsc(*arguments, status=2).stderr


@pytest.mark.parametrize("name", sorted(file.name for file in PROTOCOLS.iterdir()))
def test_bundled_protocol_produces_plan(textures, name):
    options = ("--config", name, "--train-per-class", 5, "--grid", "train-per-class=4,5")
    assert "Coding images" in run_dsc("evaluate", textures, *options, "--dry-run").stdout


def test_help_has_examples_and_does_not_import_numpy():
    for command in app.registered_commands:
        name = command.name
        assert f"Example: dsc {name}" in run_dsc(name, "--help").stdout
    code = "import sys, dsc.cli.main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
