"""The stages compared with in-memory computations, and their reuse of cached results."""

import shutil

import numpy as np
import pytest
import xarray

import dsc
from dsc.api.inputs import list_images
from dsc.classifiers.solver import grams
from dsc.datasets.sources import read_source
from dsc.features.descriptors.sift import Sift
from dsc.imaging.decoding import open_file
from dsc.methods.pipeline_config import PipelineConfig
from dsc.model.model import Model
from dsc.pipeline.extraction import extract_features
from dsc.pipeline.planning import run_pipeline
from dsc.pipeline.quantification import SetOperatingPoint
from dsc.pipeline.stage import Inputs
from dsc.pipeline.stages import repair
from dsc.pipeline.stages.dataset import load_dataset
from dsc.pipeline.training import build_training_pipeline
from dsc.runtime.job import Job
from dsc.thread_limits import limit_to_one_thread
from tests.helpers import (
    SMALL_OPTIONS,
    SMALL_SETTINGS,
    list_paths_and_labels,
    run_dsc,
    write_textures,
)


def load_directory(job, directory):
    paths, labels = list_paths_and_labels(directory)
    return load_dataset(job, list_images(paths, labels))


def train_model(job, directory, config, base_model=None):
    inputs = Inputs(list_images(*list_paths_and_labels(directory)))
    pipeline = build_training_pipeline(config, base_model, SetOperatingPoint())
    return run_pipeline(job, pipeline, inputs).model


def count_coded_images(job):
    return sum(stage.done_count for stage in job.finished_stages if stage.name == "Coding images")


def test_gram_tiles_and_embedding_match_dense_products(textures, monkeypatch):
    monkeypatch.setattr(grams, "TILE_ROW_COUNT", 7)
    job = Job()
    dataset, rows = load_directory(job, textures), np.arange(36)
    extractor, gram_provider = extract_features(
        job, PipelineConfig.from_settings("residual", {"atoms": 64}), dataset, rows
    )
    with limit_to_one_thread():
        features = np.stack(
            [extractor(read_source(source).decode_pixels(300)) for source in dataset.sources]
        )
    assert {chunk.array_name for chunk in gram_provider.table.layout.chunks} == {
        "packed",
        "features",
    }
    assert np.array_equal(gram_provider.table.read(rows[::-1]), features[::-1])
    ends = np.cumsum([length for _, length in gram_provider.table.parts])[:-1]
    expected = np.stack([part @ part.T for part in np.split(features.astype(float), ends, axis=1)])
    weights = np.arange(len(expected)) + 1.0
    expected_weighted = np.tensordot(weights, expected, 1)[:20, 9:]
    np.testing.assert_allclose(
        gram_provider.compute_weighted_gram(rows[:20], rows[9:], weights),
        expected_weighted,
        rtol=1e-4,
        atol=1e-3,
    )
    gram_provider = gram_provider.with_cached_rows(rows)
    # A short block is one group of 16-bit products, whose rounding errors do not average out.
    np.testing.assert_allclose(gram_provider.compute_block_grams(rows), expected, atol=3e-4)
    np.testing.assert_allclose(
        gram_provider.compute_weighted_gram(rows[:20], rows[9:], weights),
        expected_weighted,
        rtol=1e-4,
        atol=1e-3,
    )
    embedded = repair.embed_features(job, gram_provider, rows, weights, len(rows), 0)
    np.testing.assert_allclose(embedded @ embedded.T, np.tensordot(weights, expected, 1), atol=1e-2)


def test_shared_and_separate_gram_matrices_give_the_same_results(textures, tmp_path, monkeypatch):
    options = ("--method", "spm,rss,residual", "--set", "atoms=8", "--label-noise", 0.4, "--json")
    shared = run_dsc("evaluate", textures, *options, "--folds", 3, "--store", tmp_path / "a").json
    monkeypatch.setattr(grams, "MAX_CACHED_GRAM_BYTES", 0)
    separate = run_dsc("evaluate", textures, *options, "--folds", 3, "--store", tmp_path / "b").json
    accuracies = [[result["accuracy"] for result in run["results"]] for run in (shared, separate)]
    assert accuracies[0] == accuracies[1]
    assert any(accuracy["mean"] < 1 for accuracy in accuracies[0])


@pytest.mark.parametrize("method", ["nllsc", "residual"])
def test_cached_features_are_keyed_by_content(textures, tmp_path, method):
    directory, store, config = (
        shutil.copytree(textures, tmp_path / "images"),
        str(tmp_path / "store"),
        PipelineConfig.from_settings(method, {"atoms": 16}),
    )
    first = Job(store)
    train_model(first, directory, config).save(tmp_path / "model")
    (directory / "down" / "0-00.png").rename(directory / "slant" / "moved.png")
    write_textures(directory, 2, seed=5)
    second = Job(store)
    train_model(second, directory, config, Model.load(tmp_path / "model"))
    assert (count_coded_images(first), count_coded_images(second)) == (36, 6)


def test_methods_share_cached_stages_and_keep_setting_preserves_results(
    textures, tmp_path, monkeypatch
):
    def evaluate(store, method, *extra_arguments):
        options = (
            "--method",
            method,
            *SMALL_OPTIONS,
            "--label-noise",
            0.4,
            "--json",
            *extra_arguments,
        )
        return run_dsc("evaluate", textures, *options, "--store", tmp_path / store).json

    uncached_result = evaluate("a", "llc", "--set", "keep=none")
    evaluate("b", "nllsc,nllsc-ci,bow,spm")
    tree = dsc.open_store(tmp_path / "b")
    counts = {kind: len(node.children) for kind, node in tree.children.items()}
    assert counts == {"descriptors": 1, "dictionaries": 2, "features": 3}
    monkeypatch.setattr("dsc.pipeline.stages.features.read_source", None)
    assert evaluate("b", "llc")["results"][0]["kappa"] == uncached_result["results"][0]["kappa"]
    monkeypatch.setattr("dsc.pipeline.comparison.run_trials", None)
    assert evaluate("a", "llc", "--set", "keep=none") == uncached_result


def test_xarray_reads_stage_outputs(textures, tmp_path, monkeypatch):
    monkeypatch.setattr("dsc.pipeline.stages.features.IMAGES_PER_BLOCK", 10)
    model = dsc.ImageClassifier("nllsc", SMALL_SETTINGS, store=tmp_path / "store").fit(textures)
    tree = dsc.open_store(tmp_path / "store")
    descriptors, codes, dictionary, features = (
        next(iter(tree[kind].children.values())).dataset
        for kind in ("descriptors", "codes", "dictionaries", "features")
    )
    assert features["features"].dims == ("image", "feature") and features["features"].chunks
    assert dict(dictionary["atoms"].sizes) == {"atom": 32, "dimension": 128}
    assert codes.sizes["entry"] == codes["nonzeros"].sum() and codes.sizes["patch"] == 36 * 49
    last_patches = Sift()(read_source(descriptors["path"].values[-1]).decode_pixels(300))
    assert np.array_equal(descriptors["descriptors"][-49:], last_patches.values)
    model.save(tmp_path / "model")
    run_dsc("features", tmp_path / "model", textures, "--out", tmp_path / "f.zarr")
    exported = xarray.open_zarr(tmp_path / "f.zarr", consolidated=False).set_xindex("path")
    stored = features.swap_dims(image="path").sel(path=exported["path"].values)
    assert np.array_equal(exported["features"], stored["features"])


def test_large_file_is_decoded_once_unless_cached_thumbnail_is_corrupt(
    textures, tmp_path, monkeypatch
):
    expected = dsc.ImageClassifier(settings={"atoms": 8}).fit(textures).model_.scorer.weights
    decoded = []
    monkeypatch.setattr("dsc.cache.thumbnails.MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.setattr(
        "dsc.datasets.sources.open_file",
        lambda *arguments: decoded.append(1) or open_file(*arguments),
    )
    model = dsc.ImageClassifier(settings={"atoms": 8}, store=tmp_path)
    assert np.array_equal(model.fit(textures).model_.scorer.weights, expected)
    assert len(decoded) == 36
    next(tmp_path.glob("pixels/*/*/pixels/c*")).write_bytes(b"")
    model.set_params(seed=1).fit(textures)
    assert len(decoded) == 37
