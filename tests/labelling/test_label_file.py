"""The CSV of `dsc label` loses no decision, and every command reads it."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsc.datasets.listing import list_labelled_images
from dsc.errors import InputError
from dsc.labelling.label_file import Change, ConflictError, LabelFile
from dsc.storage.csv_output import is_label_file
from tests.helpers import FAST_PCA_OPTIONS, list_paths_and_labels, run_dsc
from tests.labelling.servers import read_labels


@pytest.fixture
def paths(textures):
    return list(map(str, list_paths_and_labels(textures)[0]))


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "labels.csv"


def save_decisions(csv_path, decisions):
    label_file = LabelFile(str(csv_path))
    label_file.apply_changes([Change(path, None, label) for path, label in decisions.items()])
    return label_file


def test_class_names_are_read_literally(paths, csv_path):
    names = ["cat", "dog", "cat dog", "NA", "?", "1", "1.0", "#N/A", "=1+1", '<b>"猫", x;</b>']
    decisions = dict(zip(paths, [*names, ""], strict=False))
    save_decisions(csv_path, decisions)
    assert LabelFile(str(csv_path)).read_decisions() == decisions
    assert list_labelled_images(str(csv_path)).labels == names
    assert read_labels(csv_path)[paths[8]] == "'=1+1"


def test_header_may_have_any_order_and_letter_case(paths, csv_path):
    rows = zip(["NA", "cat", "dog", ""], ["FALSE"] * 3 + ["TRUE"], paths, strict=False)
    csv_path.write_text("\n".join(["Label,SKIPPED,Path", *map(",".join, rows)]))
    assert is_label_file(str(csv_path))
    assert list_labelled_images(str(csv_path)).labels == ["NA", "cat", "dog"]


def test_stale_change_saves_nothing(paths, csv_path):
    label_file = save_decisions(csv_path, {paths[0]: "a"})
    with pytest.raises(ConflictError, match="decided in another tab"):
        label_file.apply_changes([Change(paths[1], None, "b"), Change(paths[0], None, "b")])
    label_file.apply_changes([Change(paths[0], None, "a")])  # a repeated request
    assert label_file.rename_class("a", "c") == [Change(paths[0], "a", "c")]
    with pytest.raises(ConflictError, match="'a' was renamed"):
        label_file.apply_changes([Change(paths[1], None, "a")], existing_classes=["a"])
    assert read_labels(csv_path) == {paths[0]: "c"}
    label_file.apply_changes([Change(paths[0], "c", None)])
    assert LabelFile(str(csv_path)).read_decisions() == {}


def test_concurrent_writers_lose_no_decision(paths, csv_path):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda path: save_decisions(csv_path, {path: "a"}), paths))
    assert read_labels(csv_path) == dict.fromkeys(paths, "a")


def test_failed_write_keeps_the_previous_decisions(paths, csv_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    label_file = save_decisions(csv_path, {paths[0]: "a"})
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(InputError, match="Cannot write"):
        label_file.apply_changes([Change(paths[1], None, "b")])
    assert label_file.read_decisions() == read_labels(csv_path) == {paths[0]: "a"}
    assert list(csv_path.parent.iterdir()) == [csv_path]


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_spreadsheet_edits_and_columns_are_preserved(paths, csv_path, newline):
    label_file = save_decisions(csv_path, {paths[0]: "a"})
    rows = ["Path;label;site", f"{paths[0]};b;north", f"{paths[1]};;south", f"{paths[2]};;"]
    csv_path.write_text(newline.join(rows), encoding="utf-8-sig")
    label_file.apply_changes([Change(paths[3], None, "")])
    assert csv_path.read_text().splitlines() == [
        "path,label,skipped,site",
        f"{paths[0]},b,false,north",
        f"{paths[3]},,true,",
        f"{paths[1]},,false,south",
        f"{paths[2]},,false,",
    ]


@pytest.mark.parametrize("name", ["x" * 101, "a\nb", "a\0"])
def test_invalid_class_name_is_refused(paths, csv_path, name):
    with pytest.raises(InputError, match="class name"):
        save_decisions(csv_path, {paths[0]: name})
    assert not csv_path.exists()


def test_commands_do_not_mix_decisions_with_predictions(textures, csv_path, tmp_path):
    paths, labels = list_paths_and_labels(textures)
    save_decisions(csv_path, dict(zip(map(str, paths), ["", *labels[1:]], strict=True)))
    content, model_path = csv_path.read_bytes(), tmp_path / "model"
    training = run_dsc("train", csv_path, "--out", model_path, "--json", *FAST_PCA_OPTIONS)
    assert training.json["images"] == 35
    for arguments in (("predict", model_path, textures), ("select", textures), ("clean", textures)):
        result = run_dsc(*arguments, "--out", csv_path, "--force", status=2)
        assert "holds the decisions of `dsc label`" in result.stderr
    assert csv_path.read_bytes() == content

    run_dsc("predict", model_path, textures, "--out", tmp_path / "predictions.csv")
    result = run_dsc("label", textures, "--out", tmp_path / "predictions.csv", status=2)
    assert "holds a model's output" in result.stderr
