import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import dsc
from tests.helpers import SMALL_SETTINGS, list_paths_and_labels, write_textures


@parametrize_with_checks(
    [
        dsc.GramSVC(),
        dsc.JointSpacesClassifier(spaces=3),
        dsc.AdaptiveRidgeClassifier(),
        *(dsc.SparseCoder(name, atoms=8, rounds=2) for name in ("scspm", "nllsc", "llc")),
    ]
)
def test_estimator_follows_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_transformer_pipeline_supports_grid_search(textures):
    pipeline = make_pipeline(
        dsc.DenseSIFT(), dsc.PyramidPooling(dsc.SparseCoder("llc", rounds=1)), dsc.GramSVC()
    )
    search = GridSearchCV(pipeline, {"pyramidpooling__coder__atoms": [8, 16]}, cv=2)
    assert search.fit(*list_paths_and_labels(textures)).best_score_ > 0.9


def test_whole_image_features_work_with_any_classifier(textures):
    pipeline = make_pipeline(dsc.WholeImage(size=64), dsc.GramSVC(kernel="intersection"))
    assert cross_val_score(pipeline, *list_paths_and_labels(textures), cv=2).min() > 0.9


@pytest.mark.parametrize("method", ["scspm", "llc"])
def test_sparse_coder_accepts_any_dimension_and_scale(method):
    rng = np.random.default_rng(0)
    X = 300 * rng.standard_normal((400, 3)) @ rng.standard_normal((3, 11))
    coder = dsc.SparseCoder(method, atoms=20, lam=0.01 if method == "scspm" else None).fit(X)
    codes = coder.transform(X)
    assert issparse(codes)
    assert np.linalg.norm(coder.scale_ * codes @ coder.components_ - X) < 0.1 * np.linalg.norm(X)


def test_paths_arrays_and_directories_give_same_model(textures):
    paths, labels = list_paths_and_labels(textures)
    arrays = np.stack([np.asarray(Image.open(path)) for path in paths])
    model = dsc.ImageClassifier("llc", SMALL_SETTINGS)
    expected = clone(model).fit(paths, labels).predict_proba(paths)
    np.testing.assert_allclose(
        clone(model).fit(arrays, labels).predict_proba(arrays), expected, atol=1e-6
    )
    np.testing.assert_allclose(model.fit(textures).predict_proba(textures), expected, atol=1e-6)


def test_labels_keep_type_and_value_after_reload(textures, tmp_path):
    paths, _ = list_paths_and_labels(textures)
    for labels in (np.repeat([10, 2, 1], 12), np.repeat(["007", "7", "NA"], 12)):
        dsc.ImageClassifier("llc", SMALL_SETTINGS).fit(paths, labels).save(tmp_path / "model")
        model = dsc.load(tmp_path / "model")
        assert model.classes_.tolist() == sorted(set(labels.tolist()))
        assert model.predict(paths).tolist() == labels.tolist()


def test_unreadable_image_keeps_rows_aligned(textures, tmp_path):
    paths, labels = list_paths_and_labels(textures)
    with pytest.warns(UserWarning, match="absent.png"):
        model = dsc.ImageClassifier("llc", SMALL_SETTINGS).fit(
            [tmp_path / "absent.png", *paths], ["down", *labels]
        )
    assert [item.path for item in model.skipped_] == [str(tmp_path / "absent.png")]
    with pytest.warns(UserWarning, match="absent.png"):
        assert model.predict([paths[0], tmp_path / "absent.png", paths[-1]]).tolist() == [
            "across",
            "",
            "slant",
        ]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (np.zeros((4, 20, 20)), ["a"] * 3, "4 images and 3 labels"),
        (np.zeros((4, 20, 20)), ["a"] * 4, "Two classes"),
        (np.zeros((2, 20, 20)), ["a", None], "Label 1"),
        (np.zeros((4, 400)), list("aabb"), "not a stack of images"),
        ([], [], "no images"),
    ],
)
def test_invalid_input_error_names_cause(images, labels, message):
    with pytest.raises(dsc.InputError, match=message):
        dsc.ImageClassifier("llc", SMALL_SETTINGS).fit(images, labels)


def test_script_needs_no_main_guard_and_imports_neither_scikit_learn_nor_torch(tmp_path):
    write_textures(tmp_path / "photos", 4)
    script = "import sys, dsc\nmodel = dsc.ImageClassifier().fit('photos')\n"
    script += "print(model.predict('photos')[0], {'sklearn', 'torch'} & set(sys.modules))"
    (tmp_path / "script.py").write_text(script)
    result = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "across set()\n", result.stderr


@pytest.mark.parametrize("method", ["residual", "llc", "aligned"])
def test_one_image_per_class_classifies_without_calibration(textures, method):
    paths, labels = (item[::12] for item in list_paths_and_labels(textures))
    model = dsc.ImageClassifier(method, {} if method == "aligned" else {"atoms": 16})
    assert model.fit(paths, labels).predict(paths).tolist() == labels
    assert model.cross_validation_ is None
