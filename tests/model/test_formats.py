"""Models and stores written by each release, from generated images, must open in later ones.

Never regenerate an archive: a new format adds an archive of its own.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dsc
from dsc import registry
from dsc.datasets.sources import read_source
from dsc.model.file import read_model
from dsc.model.migrations import MODEL_FORMAT, migrate_record
from tests.helpers import run_dsc

FORMAT_2_MODELS = (
    *("residual", "rotated", "bands", "declared", "nllsc-ci", "eh-nlsc", "spm", "opencv-sift"),
    *("aligned", "grr", "lrpp", "pca", "m-ksrc", "m-ksr", "plugin", "dinov2"),
)


@dataclass(frozen=True)
class ThresholdCoder(dsc.BaseCoder):
    """The plug-in that the archived model `plugin` was trained with."""

    version = 1

    def learn(self, templates, seed):
        return {"atoms": templates[: self.atoms].copy()}

    def encode(self, dictionary, descriptors):
        return np.maximum(descriptors @ dictionary["atoms"].T - 0.5, 0)


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """A directory that holds each archive, unpacked under its stem."""
    directory = tmp_path_factory.mktemp("archives")
    for archive in Path(__file__).parent.glob("format-*.zip"):
        shutil.unpack_archive(archive, directory / archive.stem)
    return directory


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def test_format_1_models_give_archived_scores(archives):
    directory = archives / "format-1"
    for method, expected in read_expected(directory).items():
        model = dsc.load(directory / "models" / method).model_
        features = [model.extractor(np.asarray(Image.open(directory / f"{i}.png"))) for i in (0, 1)]
        scores = model.scorer.compute_scores(np.array(features, np.float32))
        np.testing.assert_allclose(scores, expected, atol=0.005, err_msg=method)


@pytest.mark.parametrize("name", ["colour", "opencv-sift", "eh-nlsc", "gradients", "dinov2"])
def test_format_1_models_give_archived_probabilities(name, archives):
    if name == "dinov2":
        pytest.importorskip("transformers")
    directory = archives / "format-1-types"
    classifier = dsc.load(directory / "models" / name)
    probabilities = classifier.predict_proba(sorted(directory.glob("*.png")))
    np.testing.assert_allclose(probabilities, read_expected(directory)[name], atol=0.005)


def test_format_1_model_keeps_its_decoding_when_saved_again(archives, tmp_path):
    """Format 1 reads the first page of a TIFF, where later formats read the pages as bands."""
    directory = archives / "format-1"
    first_page, second_page = (Image.open(directory / f"{i}.png").convert("L") for i in (0, 1))
    first_page.save(tmp_path / "page.png")
    first_page.save(tmp_path / "pages.tif", save_all=True, append_images=[second_page] * 4)
    dsc.load(next((directory / "models").iterdir())).save(tmp_path / "model")
    paths = [tmp_path / "page.png", tmp_path / "pages.tif"]
    np.testing.assert_allclose(*dsc.load(tmp_path / "model").predict_proba(paths))


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_models_give_archived_predictions(name, archives, tmp_path, monkeypatch):
    if name == "dinov2":
        pytest.importorskip("transformers")
    monkeypatch.setattr(registry, "_plugins", {})
    dsc.register("threshold", ThresholdCoder)
    directory = archives / "format-2"
    expected = read_expected(directory)[name]
    paths = sorted((directory / "images" / expected["images"]).iterdir())
    archived = dsc.load(directory / "models" / name)
    archived.save(tmp_path / "model")
    for classifier in (archived, dsc.load(tmp_path / "model")):
        model, spec = classifier.model_, classifier.model_.extractor.spec
        images = [
            read_source(str(path)).decode_pixels(spec.side, spec.normalizer) for path in paths
        ]
        scores = model.scorer.compute_scores(model.extract_features(images))
        np.testing.assert_allclose(scores, expected["scores"], atol=0.01)
        probabilities = classifier.predict_proba(paths)
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=0.02)
        assert classifier.unfamiliar(paths).tolist() == expected["unfamiliar"]


@pytest.mark.parametrize("name", ["residual", "anomaly", "regions", "pretrained"])
def test_format_3_models_give_archived_tables(name, archives):
    if name == "pretrained":
        pytest.importorskip("timm")
    directory = archives / "format-3"
    table = dsc.load(directory / "models" / name).predict_table(directory / "images")
    expected_rows = [pytest.approx(row, abs=0.05) for row in read_expected(directory)[name]]
    assert table.drop(columns="path").to_dict("records") == expected_rows


def test_archives_cover_every_saved_type(archives):
    type_names = set()
    for path in archives.glob("*/models/*"):
        record = migrate_record(read_model(str(path))[1])
        assert record["format"] == MODEL_FORMAT and migrate_record(record) == record
        type_names.update(re.findall(r'"type": "(\w+)"', json.dumps(record)))
    assert type_names == {*registry.SERIALIZABLE_CLASSES, "ThresholdCoder"}


@pytest.mark.parametrize(("archive", "method_count"), [("format-1", 1), ("format-2", 2)])
def test_archived_store_opens_completely(archive, method_count, archives):
    store = archives / archive / "store"
    assert run_dsc("inspect", store, "--json").json["whole"]
    tree = dsc.open_store(store).load()
    assert set(tree.children) == {"descriptors", "codes", "dictionaries", "features"}
    norms = [
        np.linalg.norm(node["features"], axis=1) for node in tree["features"].children.values()
    ]
    assert [np.count_nonzero(row_norms) for row_norms in norms] == [6] * method_count
    # The papers' methods store rows of unit length.
    assert any(np.allclose(row_norms, 1, atol=0.01) for row_norms in norms)
