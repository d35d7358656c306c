"""Anomaly detection through the command line and the estimator."""

import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from distributed import Client
from sklearn.metrics import roc_auc_score

import dsc
from dsc.model.file import read_model, write_model
from dsc.pipeline.anomaly import residuals
from tests.helpers import generate_texture, run_dsc

SETTINGS = {"atoms": 32}
METHOD = "--method", "anomaly", "--set", "atoms=32"
DEFECT = np.s_[36:48, 12:24]


def generate_images(image_count, seed=0, has_defect=False):
    rng = np.random.default_rng(seed)
    images = [generate_texture(1, rng) for _ in range(image_count)]
    for image in images * has_defect:
        image[DEFECT] = 0
    return images


def write_images(directory, images, suffix=""):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        cv2.imwrite(directory / f"{index:03}{suffix}.png", image)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A directory in MVTec AD's layout."""
    root, mask = tmp_path_factory.mktemp("parts"), np.zeros((64, 64), np.uint8)
    mask[DEFECT] = 255
    write_images(root / "train/good", generate_images(20))
    write_images(root / "test/good", generate_images(4, 1))
    write_images(root / "test/hole", generate_images(3, 2, has_defect=True))
    write_images(root / "ground_truth/hole", [mask] * 3, "_mask")
    return root


@pytest.fixture(scope="module")
def model(parts, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "model"
    summary = run_dsc("train", parts, *METHOD, "--out", path, "--json").json
    assert (summary["classes"], summary["normal_images"]) == (["good", "anomaly"], 20)
    return path


def test_predict_gives_verdicts_boxes_and_maps(model, parts, tmp_path):
    rows = run_dsc("predict", model, parts / "test", "--maps", tmp_path).rows
    assert ",".join(rows[0]) == "path,label,anomaly_score,p_value,x,y,width,height"
    assert all((row["label"] == "anomaly") == (float(row["p_value"]) <= 0.05) for row in rows)
    assert [row["label"] for row in rows[4:]] == ["anomaly"] * 3
    x, y, width, height = (int(rows[4][name]) for name in ("x", "y", "width", "height"))
    assert x <= 18 < x + width and y <= 42 < y + height and width * height < 64 * 64 / 2
    anomaly_map = dsc.load(model).predict_map(parts / "test/hole/000.png")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "hole/000.tif"), anomaly_map)


def test_rate_can_change_at_prediction(model, parts):
    lenient = run_dsc("predict", model, parts / "test/good", "--false-positive-rate", 0.6).rows
    assert [row["label"] == "anomaly" for row in lenient] == [
        float(row["p_value"]) <= 0.6 for row in lenient
    ]
    assert {row["label"] for row in lenient} == {"good", "anomaly"}
    strict = run_dsc("predict", model, parts / "test/good", "--false-positive-rate", 0.01)
    assert "needs 99 normal images, and there are 20" in " ".join(strict.stderr.split())


def test_evaluate_matches_the_saved_model_and_scikit_learn(model, parts):
    (result,) = run_dsc("evaluate", parts, *METHOD, "--json").json["results"]
    assert dsc.evaluate(parts, model=model).build_method_rows() == [result]
    detector, masks = dsc.load(model), np.zeros((7, 64, 64), bool)
    masks[4:, *DEFECT] = True
    maps = np.array([detector.predict_map(path) for path in sorted(parts.glob("test/*/*"))])
    assert result["pixel_auroc"] == pytest.approx(
        roc_auc_score(masks.ravel(), maps.ravel()), abs=1e-3
    )
    assert result["image_auroc"] == result["recall"] == 1


def test_flat_directory_on_a_cluster_gives_the_same_model(model, parts, tmp_path):
    addresses = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, processes=False, **addresses) as client:
        detector = dsc.AnomalyDetector(settings=SETTINGS, client=client, store=tmp_path / "store")
        detector.fit(parts / "train/good").save(tmp_path / "model")
    assert detector.classes_.tolist() == ["normal", "anomaly"]
    np.testing.assert_equal(read_model(str(tmp_path / "model"))[0], read_model(str(model))[0])
    assert dsc.evaluate(parts / "test", model=tmp_path / "model").table.image_auroc[0] == 1


def test_second_run_reads_the_store(model, parts, monkeypatch):
    monkeypatch.delattr(residuals, "sample_images")
    monkeypatch.delattr(residuals, "score_images")
    detector = dsc.AnomalyDetector(settings=SETTINGS).fit(parts)
    assert detector.threshold_ == dsc.load(model).threshold_
    plan = run_dsc("train", parts, *METHOD, "--out", model, "--dry-run", "--json").json
    assert plan["stages"][-1]["stored"] == 1


def test_known_anomalies_stay_out_of_the_dictionaries(model):
    images, labels = generate_images(20) + generate_images(5, 3, True), ["ok"] * 20 + ["hole"] * 5
    trained = dsc.AnomalyDetector(settings=SETTINGS).fit(images, labels).model_
    assert trained.summary["cross_validated_recall"] == 1
    for actual, expected in zip(
        trained.dictionaries, dsc.load(model).model_.dictionaries, strict=True
    ):
        np.testing.assert_array_equal(actual.atoms, expected.atoms)


def test_no_image_is_scored_by_a_dictionary_that_saw_its_group():
    class GroupedImages:
        groups = np.arange(600) // 4

    fitting = residuals.CrossFitting.from_rows(GroupedImages, np.arange(500), seed=0)
    learned_rows, groups = fitting.dictionary_rows, GroupedImages.groups
    assert len(set(groups[learned_rows])) == residuals.MAX_DICTIONARY_IMAGES
    for fold in range(fitting.fold_count + 1):
        learned_groups = groups[learned_rows[fitting.folds[learned_rows] != fold]]
        assert set(groups[fitting.folds == fold]).isdisjoint(learned_groups)


def test_defect_in_one_band_of_a_deep_image_is_found():
    rng = np.random.default_rng(0)
    images = rng.normal(20_000, 900, (22, 48, 48, 5)).astype(np.uint16)
    images[21, 20:32, 20:32, 4] -= 2500
    detector = dsc.AnomalyDetector(settings={"atoms": 16}).fit(images[:20])
    clean, defective = detector.predict_table(images[20:]).anomaly_score
    assert defective > max(clean, detector.threshold_) + 5


def test_constant_and_tiny_images_give_finite_scores():
    images = [np.full((5, 9), level, np.uint8) for level in (100, 101, 102)]
    with pytest.warns(UserWarning, match="needs 19 normal images"):
        detector = dsc.AnomalyDetector(settings=SETTINGS).fit(images)
    assert detector.predict([np.full((5, 9), 250, np.uint8)]).tolist() == ["anomaly"]
    assert np.isfinite(detector.predict_map(np.zeros((1, 1), np.uint8))).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train {parts}/train --out {out}", "use --method anomaly"),
        ("train {parts} --out {out} --method anomaly --repair trust", "--repair does not apply"),
        ("train {parts} --out {out} --method anomaly --normal-label god", "Did you mean 'good'"),
        ("train {parts} --out {out} --dictionary {model}", "is an anomaly detector"),
        ("evaluate {parts}/test --method anomaly,llc", "is not a classifier"),
        ("evaluate {parts}/train --model {model}", "trained on all these images"),
        ("predict {model} {parts}/test --tile 32", "--tile does not apply"),
    ],
)
def test_invalid_commands_name_the_cause(model, parts, tmp_path, arguments, message):
    arguments = arguments.format(parts=parts, model=model, out=tmp_path / "model").split()
    assert message in " ".join(run_dsc(*arguments, status=2).stderr.split())


def test_ambiguous_or_too_few_normal_images_are_rejected():
    with pytest.raises(dsc.InputError, match="Name the normal one"):
        dsc.AnomalyDetector().fit(generate_images(2), ["a", "b"])
    with pytest.raises(dsc.InputError, match="at least 2 are needed"):
        dsc.AnomalyDetector().fit(generate_images(3), groups=[1, 1, 1])


@pytest.mark.parametrize("name", ["dictionaries.0.atoms", "dictionaries.1.axes", "fusion.weights"])
def test_inconsistent_model_is_rejected(model, tmp_path, name):
    arrays, record = read_model(str(model))
    metadata = {
        key: record[key] for key in ("format", "kind", *dsc.load(model).model_.__dataclass_fields__)
    }
    write_model(str(tmp_path / "intact"), arrays, metadata)
    assert run_dsc("inspect", tmp_path / "intact", "--json").json["method"] == "anomaly"
    write_model(str(tmp_path / "model"), arrays | {name: arrays[name][..., :-1].copy()}, metadata)
    with pytest.raises(dsc.InputError, match="not a model that dsc wrote"):
        dsc.load(tmp_path / "model")


def test_how_to_runs(parts, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/anomaly.md").read_text()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(parts, "bottle")
    for command in re.findall(r"^dsc (.*)", page, re.M):
        run_dsc(*shlex.split(command), *METHOD[2:] * ("--method" in command))
    for report in ("training.html", "test.html"):
        assert "Score distributions" in Path(report).read_text()
    frames = [cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) for image in generate_images(1, 5, True)]
    reads = iter([(True, frames[0]), (False, None)])
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: type("Camera", (), {"read": reads.__next__}))
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), variables := {})
    assert variables["result"].label == "anomaly"
