"""`dsc.evaluate` and `dsc.clean`: the commands' results and warnings, from Python."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import dsc
from tests.helpers import (
    SMALL_OPTIONS,
    SMALL_SETTINGS,
    list_paths_and_labels,
    run_dsc,
    write_textures,
)

LLC = {"method": "llc", "settings": SMALL_SETTINGS}


class RecordingClassifier(DummyClassifier):
    """A classifier that records the training paths of each of its clones."""

    training_paths = []  # noqa: RUF012

    def fit(self, X, y):
        self.training_paths.append(set(X))
        return super().fit(X, y)


def test_python_and_cli_return_same_tables(textures, tmp_path):
    options = {"train_per_class": 4, "repeats": 3, "label_noise": 0.3, "settings": SMALL_SETTINGS}
    result = dsc.evaluate(textures, method=["llc", "scspm"], grid={"lambda": [0.2, 0.4]}, **options)
    arguments = ["--method", "llc,scspm", "--grid", "lambda=0.2,0.4", "--train-per-class", 4]
    arguments += ["--repeats", 3, "--label-noise", 0.3, *SMALL_OPTIONS, "--out", tmp_path / "s.csv"]
    cli_results = run_dsc("evaluate", textures, *arguments, "--json").json["results"]
    assert result.table["accuracy"].tolist() == [
        record["accuracy"]["mean"] for record in cli_results
    ]
    kappas = [scores["kappa"] for record in cli_results for scores in record["split_scores"]]
    assert result.splits["kappa"].tolist() == kappas and len(kappas) == 9
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "s.csv"), result.splits, check_dtype=False)


def test_pipeline_and_embeddings_are_compared_on_same_splits(textures):
    paths, labels = list_paths_and_labels(textures)
    pixels = make_pipeline(dsc.WholeImage("pixels"), RidgeClassifier())
    result = dsc.evaluate(
        paths,
        labels,
        method={"pixels": pixels, "guess": DummyClassifier(), "ours": "llc"},
        features=np.repeat(np.eye(3), 12, axis=0),
        settings=SMALL_SETTINGS,
        train_per_class=6,
        repeats=2,
    )
    table = result.table.set_index("method")
    expected = {"guess": 1 / 3, "ours": 1, "features": 1}
    assert table["accuracy"].drop("pixels").to_dict() == pytest.approx(expected)
    assert table.loc["guess", "difference_from_best"] == pytest.approx(-2 / 3)
    assert table.loc["guess", "difference_high"] < 0
    test_paths = result.predictions.groupby(["split", "method"])["path"].agg(frozenset)
    assert test_paths.groupby("split").nunique().tolist() == [1, 1]


def test_balanced_accuracy_weights_classes_equally(tmp_path):
    """A fold tests only some of the small classes."""
    class_sizes = [30] * 2 + [3] * 4
    labels = np.repeat(np.arange(6), class_sizes)
    images = np.random.default_rng(0).integers(256, size=(len(labels), 8, 8), dtype=np.uint8)
    result = dsc.evaluate(images, labels, method=DummyClassifier(strategy="constant", constant="0"))
    assert result.table["balanced_accuracy"][0] == pytest.approx(1 / 6)


@pytest.mark.parametrize("split_options", [{"folds": 3}, {"train_per_class": 5}, {"repeats": 4}])
def test_group_is_not_divided_between_train_and_test(textures, split_options):
    RecordingClassifier.training_paths.clear()
    result = dsc.evaluate(
        textures, method=RecordingClassifier(), group=r"0-(\d+)\.png", **split_options
    )
    test_paths = result.predictions.groupby("split")["path"].agg(set)
    for train, test in zip(RecordingClassifier.training_paths, test_paths, strict=True):
        assert not {path[-6:] for path in train} & {path[-6:] for path in test}


def test_grouping_prevents_leakage_between_photos_of_one_object(tmp_path):
    """Each object has a distinct random pattern, and a label that is independent of it."""
    rng, rows = np.random.default_rng(0), []
    for object_id in range(40):
        base_pattern = rng.uniform(0, 1, (4, 4)).repeat(8, 0).repeat(8, 1)
        for photo_index in range(4):
            pixels = 100 * base_pattern + rng.uniform(0, 155, base_pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(
                tmp_path / f"{object_id}-{photo_index}.png"
            )
            rows.append(
                (f"{object_id}-{photo_index}.png", "ab"[object_id % 2], f"part {object_id}")
            )
    table = pd.DataFrame(rows, columns=["path", "label", "Group"])
    table.to_csv(tmp_path / "grouped.csv", index=False)
    table.drop(columns="Group").to_csv(tmp_path / "plain.csv", index=False)
    model = dsc.ImageClassifier("pca", {"input": "pixels", "head": "distance"})
    assert model.fit(tmp_path / "plain.csv", group="none").cross_validation_["accuracy"] > 0.85
    grouped = model.fit(tmp_path / "grouped.csv").cross_validation_
    assert grouped["accuracy"] < 0.7 and grouped["images"] == 160
    model.fit(tmp_path / "plain.csv", groups=table["Group"])
    assert model.cross_validation_ == grouped | {"grouped_by": "groups"}


@pytest.mark.parametrize(
    "call_api",
    [
        lambda directory: dsc.ImageClassifier(**LLC).fit(directory),
        lambda directory: dsc.evaluate(directory, **LLC),
        lambda directory: dsc.clean(directory, **LLC),
    ],
)
def test_python_api_emits_cli_warnings(call_api, tmp_path):
    directory = write_textures(tmp_path, 6)
    (directory / "empty").mkdir()
    shutil.copy(directory / "down" / "0-00.png", directory / "loose.png")
    shutil.copy(directory / "down" / "0-01.png", directory / "slant" / "twin.png")
    with pytest.warns(UserWarning) as warning_records:
        call_api(directory)
    messages = " ".join(str(warning.message) for warning in warning_records)
    assert "loose.png" in messages and "'empty'" in messages and "twin.png" in messages


def test_clean_returns_csv_as_dataframe(tmp_path):
    paths, _ = list_paths_and_labels(write_textures(tmp_path / "images", 20))
    labels, groups = np.repeat([7, 8, 9], 20), ["first"] * 2 + [None] * 58
    labels[5] = 9
    files = {"out": tmp_path / "l.csv", "report": tmp_path / "r.html"}
    table = dsc.clean(paths, labels, groups=groups, **files, **LLC)
    assert table.loc[table["changed"], "suggested"].to_dict() == {5: 7}
    assert table.sort_index()["group"].tolist() == ["first"] * 2 + [""] * 58
    csv_table = pd.read_csv(files["out"]).fillna({"finding": "", "group": ""})
    pd.testing.assert_frame_equal(csv_table, table.reset_index(drop=True), check_dtype=False)
    # As training input, the table is scored against its original labels, one of which is wrong.
    assert dsc.ImageClassifier(**LLC).fit(table).cross_validation_["accuracy"] == pytest.approx(
        59 / 60
    )
    assert files["report"].read_text().startswith("<!doctype html>")


def test_python_api_returns_plan_and_checks_memory(textures, tmp_path, monkeypatch):
    plan = dsc.evaluate(textures, config="corel10", train_per_class=5, dry_run=True, store=tmp_path)
    assert plan.core_seconds > 0 and not plan.refusals and not any(tmp_path.iterdir())
    monkeypatch.setattr("dsc.pipeline.planning.get_usable_memory", lambda: 10**8)
    with pytest.raises(dsc.InputError, match=r"this machine has 100\.0 MB"):
        dsc.ImageClassifier().fit(textures)


def test_grid_search_sweeps_method_settings(textures):
    search = GridSearchCV(dsc.ImageClassifier(**LLC), {"settings__atoms": [4, 16]}, cv=2)
    model = search.fit(*list_paths_and_labels(textures)).best_estimator_
    assert model.model_.settings["atoms"] == search.best_params_["settings__atoms"]
    assert (
        model.model_.settings["rounds"] == SMALL_SETTINGS["rounds"]
        and SMALL_SETTINGS["atoms"] == 32
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeat": 3}, "Did you mean 'repeats'"),
        ({"folds": "many"}, "--folds is 'many'"),
        ({"method": 3}, "a name or a scikit-learn classifier"),
        ({"method": DummyClassifier(), "repair": "trust"}, "needs a method's features"),
        ({"group": "(absent)"}, "no group in any path"),
        ({"group": "("}, "not a regular expression"),
        ({"groups": [1, 2]}, "36 images and 2 groups"),
    ],
)
def test_invalid_option_error_names_cause(textures, options, message):
    with pytest.raises(dsc.InputError, match=message):
        dsc.evaluate(textures, **options)
