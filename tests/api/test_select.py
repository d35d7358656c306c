"""`dsc select` and `dsc.select_images`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dsc
from dsc.model.extractor import FeatureExtractor
from tests.helpers import CLASS_NAMES, list_paths_and_labels, run_dsc
from tests.labelling.servers import FAST_METHOD


def test_first_images_cover_the_classes_and_labels_code_nothing_again(
    textures, tmp_path, monkeypatch
):
    arguments = "select", textures, "--set", "atoms=16", "--image-count"
    run_dsc(*arguments, 3, "--out", tmp_path / "next.csv")
    table = pd.read_csv(tmp_path / "next.csv")
    assert table.columns.tolist() == ["path"]
    table["label"] = [path.split("/")[-2] for path in table.path]
    assert sorted(table.label) == list(CLASS_NAMES)

    table.to_csv(tmp_path / "labels.csv", index=False)
    monkeypatch.delattr(FeatureExtractor, "extract_batch")
    result = run_dsc(*arguments, 50, "--labels", tmp_path / "labels.csv")
    paths = [row["path"] for row in result.rows]
    assert sorted([*paths, *table.path]) == list(map(str, list_paths_and_labels(textures)[0]))
    assert "Only 33 distinct images" in result.stderr
    plan = run_dsc(*arguments, 3, "--dry-run", "--json").json
    assert plan["images"] == 36 and {stage["stored"] for stage in plan["stages"]} == {1}


def test_every_form_of_labels_gives_the_same_selection(textures, tmp_path):
    paths, labels = list_paths_and_labels(textures)
    partial_labels = [label if index % 4 == 0 else None for index, label in enumerate(labels)]
    frame = pd.DataFrame({"path": paths, "label": partial_labels})
    frame.to_csv(tmp_path / "labels.csv", index=False)
    for path, label in frame.dropna().to_numpy():  # copies, outside the pool
        (tmp_path / "sorted" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "sorted" / label)
    expected = dsc.select_images(paths, partial_labels, image_count=10, **FAST_METHOD)
    assert expected.path.tolist() == [str(paths[index]) for index in expected.index]
    assert len(expected) == 10 and all(expected.index % 4)
    for form in (frame, dict(frame.to_numpy()), tmp_path / "labels.csv", tmp_path / "sorted"):
        selected = dsc.select_images(textures, form, image_count=10, **FAST_METHOD)
        assert selected.equals(expected)
    with pytest.raises(dsc.InputError, match="36 images and 2 labels"):
        dsc.select_images(paths, ["a", None])


@pytest.mark.filterwarnings("ignore:Only", "ignore:Left out")
def test_class_named_like_a_missing_value_stays_labelled(textures, tmp_path):
    paths = list_paths_and_labels(textures)[0]
    frame = pd.DataFrame({"path": paths, "label": ["NA", "EU", None] * 12})
    frame.to_csv(tmp_path / "labels.csv", index=False)
    for form in (frame, tmp_path / "labels.csv"):
        selected = dsc.select_images(paths, form, image_count=36, **FAST_METHOD)
        assert sorted(selected.index) == list(range(2, 36, 3))


@pytest.mark.filterwarnings("ignore:Only")
def test_copies_and_unreadable_files_are_not_selected(textures, tmp_path):
    paths = sorted(shutil.copytree(textures / "down", tmp_path / "pool").iterdir())
    copies = [shutil.copy(paths[index], tmp_path / "pool" / f"z{index}.png") for index in (0, 1)]
    (tmp_path / "pool" / "broken.png").write_bytes(b"no image")
    with pytest.warns(UserWarning, match="Skipped .*broken.png"):
        selected = set(dsc.select_images(tmp_path / "pool", {copies[0]: "a"}, **FAST_METHOD).path)
    assert len(selected & {str(paths[1]), str(copies[1])}) == 1
    assert selected - {str(paths[1]), str(copies[1])} == set(map(str, paths[2:]))


def test_arrays_are_selected_by_index(textures):
    images = np.stack([Image.open(path) for path in list_paths_and_labels(textures)[0][:6]])
    selected = dsc.select_images(images, [0, None, 1, np.nan, 0, 1], image_count=2, **FAST_METHOD)
    assert sorted(selected.index) == [1, 3]


def test_train_on_unlabelled_images_names_the_commands(textures, tmp_path):
    message = run_dsc("train", textures / "down", "--out", tmp_path / "model", status=2).stderr
    assert f"dsc label {textures / 'down'} --out labels.csv" in message and "dsc select" in message
