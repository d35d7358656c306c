"""Training on regions and predicting maps, through the command and through Python."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import dsc
from dsc.errors import InputError
from dsc.features.dense.grid import Block
from dsc.imaging.raster import Raster
from dsc.pipeline.maps import blocks, scoring
from dsc.pipeline.maps.predictor import create_mapper
from dsc.pipeline.maps.tile_scoring import SharedCodeMapper, TileMapper
from dsc.pipeline.regions import fitting, negatives, samples, training
from tests.helpers import run_dsc


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "SAMPLE_COUNT", 2400)
        patch.setattr(training, "CROP_COUNT", 48)
        patch.setattr(training, "SELECTION_STEP_COUNT", 25)
        patch.setattr(negatives, "MINING_STEP_COUNT", 15)
        patch.setattr(fitting, "PIXEL_SETTINGS", fitting.PIXEL_SETTINGS._replace(step_count=200))
        for name in "TEXTURE_SETTINGS", "DETECTION_SETTINGS":
            patch.setattr(
                fitting, name, getattr(fitting, name)._replace(unit_count=24, step_count=80)
            )
        yield


def generate_texture(label, rng, size):
    """Return fine (1) or coarse (2) noise. Both have the same histogram."""
    noise = cv2.GaussianBlur(rng.standard_normal((size, size)), (0, 0), (0.6, 2)[label - 1])
    return (128 + 30 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def generate_scene(seed, size=160):
    """Return an RGB image and its labels: two textures, and a blue river (3) one pixel wide."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:size, :size]
    labels = 1 + (x > size / 2 + 12 * np.sin(y / 25 + seed)).astype(np.uint8)
    image = np.dstack([np.choose(labels - 1, [generate_texture(i, rng, size) for i in (1, 2)])] * 3)
    is_river = y == np.rint(size / 2 + 30 * np.sin(x / 40 + seed))
    image[is_river], labels[is_river] = (60, 90, 190), 3
    return image, labels


def write_png(path, values):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(values).save(path)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """A directory with `images`, their `masks`, and a `model` that was trained on them."""
    directory = tmp_path_factory.mktemp("scenes")
    for seed in range(2):
        for name, values in zip(("images", "masks"), generate_scene(seed), strict=True):
            write_png(directory / name / f"{seed}.png", values)
    run_dsc(
        "train",
        directory / "images",
        "--regions",
        directory / "masks",
        "--unmarked",
        "unlabelled",
        "--out",
        directory / "model",
    )
    return directory


def test_textures_and_a_thin_river_need_no_setting(scenes):
    model, (image, labels) = dsc.load(scenes / "model"), generate_scene(5)
    indices = model.predict_map(image).indices
    recalls = [np.mean(indices[labels == label] == label) for label in (1, 2, 3)]
    assert min(recalls) > 0.93 and np.mean(labels[indices == 3] == 3) > 0.9
    assert model.cross_validation_["grouped_by"] == "images"
    assert model.cross_validation_["balanced_accuracy"] == pytest.approx(np.mean(recalls), abs=0.05)


def test_labels_that_the_pixels_do_not_explain_score_at_chance(tmp_path):
    """Smooth noise makes neighbouring windows alike, which a random split would reward."""
    rng = np.random.default_rng(0)
    noise = cv2.GaussianBlur(rng.standard_normal((320, 320, 3)), (0, 0), 6)
    write_png(tmp_path / "images" / "a.png", (128 + 900 * noise).clip(0, 255).astype(np.uint8))
    labels = rng.permutation(np.arange(64) % 2 + 1).reshape(8, 8)
    write_png(
        tmp_path / "masks" / "a.png", np.kron(labels, np.pad(np.ones((8, 8)), 16)).astype(np.uint8)
    )
    options = {"regions": tmp_path / "masks", "unmarked": "unlabelled", "tile": 16}
    evaluation = dsc.evaluate(tmp_path / "images", folds=3, **options)
    assert len(evaluation.splits) == 3 and 0.3 < evaluation.table.accuracy[0] < 0.7


def test_saved_model_is_scored_on_regions(scenes, tmp_path):
    image, labels = generate_scene(6)
    write_png(tmp_path / "images" / "a.png", image)
    write_png(tmp_path / "masks" / "a.png", labels)
    expected = np.mean(dsc.load(scenes / "model").predict_map(image).indices == labels)
    for directory in scenes, tmp_path:
        arguments = (
            directory / "images",
            "--regions",
            directory / "masks",
            "--unmarked",
            "unlabelled",
        )
        (result,) = run_dsc("evaluate", *arguments, "--model", scenes / "model", "--json").json[
            "results"
        ]
        assert result["training_accuracy"] == (directory == scenes)
    assert result["accuracy"]["mean"] == pytest.approx(expected, abs=0.02)


def test_command_writes_maps_rows_and_areas_and_skips_a_corrupt_image(scenes, tmp_path):
    image, _ = generate_scene(7, 150)
    alpha = np.where(np.arange(150) < 100, 255, 0).astype(np.uint8) * np.ones((150, 1), np.uint8)
    write_png(tmp_path / "new" / "a.png", image)
    tifffile.imwrite(tmp_path / "new" / "b.tif", rgba := np.dstack([image, alpha]))
    (tmp_path / "new" / "a.png").write_bytes((tmp_path / "new" / "a.png").read_bytes()[:2000])
    result = run_dsc(
        "predict",
        scenes / "model",
        tmp_path / "new",
        "--maps",
        tmp_path / "maps",
        "--counts",
        tmp_path / "areas.csv",
    )
    bands, expected = (
        tifffile.imread(tmp_path / "maps" / "b.tif"),
        dsc.load(scenes / "model").predict_map(rgba),
    )
    np.testing.assert_array_equal(bands, np.dstack(expected))
    np.testing.assert_array_equal(bands.min(axis=2) > 0, alpha > 0)
    areas = np.bincount(expected.indices.ravel())[1:]
    assert (
        np.loadtxt(tmp_path / "areas.csv", int, delimiter=",", skiprows=1, usecols=3).tolist()
        == areas.tolist()
    )
    assert [(row["label"], float(row["score"])) for row in result.rows] == [
        ("1", round(areas[0] / 15_000, 4))
    ]
    assert "a.png" in result.stderr and not (tmp_path / "maps" / "a.tif").exists()


@pytest.mark.parametrize("layout", [{"tile": (64, 64)}, {"rowsperstrip": 8}])
def test_blocks_have_no_seams_and_an_interrupted_run_resumes(scenes, tmp_path, monkeypatch, layout):
    image, model = (
        generate_scene(8, 300)[0][:, :270],
        dsc.load(scenes / "model", store=tmp_path / "store"),
    )
    tifffile.imwrite(tmp_path / "a.tif", image, compression="zlib", **layout)
    whole = model.predict_map(image, stride=12)
    monkeypatch.setattr(scoring, "BLOCK_SIZE", 256)
    monkeypatch.setattr(blocks, "MAX_UNCACHED_PIXELS", 0)
    map_area, tops = scoring.Mapper.map_area, []

    def map_area_or_fail(mapper, task):
        tops.append(task[1].top)
        if task[1].top and is_failing:
            raise OSError("interrupted")
        return map_area(mapper, task)

    monkeypatch.setattr(scoring.Mapper, "map_area", map_area_or_fail)
    is_failing = True
    with pytest.raises(OSError, match="interrupted"):
        model.predict_map(tmp_path / "a.tif", stride=12)
    is_failing = False
    tops.clear()
    resumed = model.predict_map(tmp_path / "a.tif", stride=12)
    assert set(tops) == {256} and not list((tmp_path / "store").glob("results/*/*/zarr.json"))
    assert np.mean(resumed.indices == whole.indices) > 0.999
    assert abs(resumed.scores.astype(int) - whole.scores).max() <= 3


def test_deep_bands_train_without_their_nodata_pixels():
    image, labels = generate_scene(0)
    bands = np.dstack([image, image[..., :2] // 2]) * np.float32(40)
    bands[:20, :, 4], labels[:10] = np.nan, 4
    with pytest.warns(UserWarning, match="only pixels with no data|No accuracy"):
        model = dsc.ImageClassifier().fit([bands], regions=[labels], unmarked="unlabelled", tile=16)
    indices = model.predict_map(bands).indices
    assert model.classes_.tolist() == ["1", "2", "3"] and not indices[:20].any()
    assert np.mean(indices[20:] == labels[20:]) > 0.9


def generate_part(seed, has_defect):
    """Return a textured surface, and the mask of a dark spot on it."""
    rng, mask = np.random.default_rng(seed), np.zeros((48, 48), np.uint8)
    if has_defect:
        cv2.circle(mask, rng.integers(8, 40, 2).tolist(), 3, 1, -1)
    return generate_texture(1, rng, 48) // (1 + 5 * mask), mask


def test_one_small_defect_decides_the_verdict_at_the_given_false_positive_rate(tmp_path):
    images, masks = zip(*(generate_part(seed, seed < 10) for seed in range(29)), strict=True)
    options = {"unmarked": "background", "tile": 16, "false_positive_rate": 0.05}
    dsc.ImageClassifier().fit(images, regions=masks, **options).save(tmp_path / "model")
    model = dsc.load(tmp_path / "model")
    parts, masks = zip(*(generate_part(seed, seed < 110) for seed in range(100, 150)), strict=True)
    is_flagged = model.predict(parts) != "background"
    assert is_flagged[:10].all() and is_flagged[10:].mean() < 0.2
    assert (
        0.25
        < np.mean(model.predict_table(parts[10:], false_positive_rate=0.5).label != "background")
        < 0.75
    )
    is_defect = model.classes_[model.predict_map(parts[0]).indices - 1] != "background"
    assert (is_defect & (masks[0] > 0)).sum() / (is_defect | (masks[0] > 0)).sum() > 0.5


@pytest.fixture(scope="module")
def tile_model():
    rng, labels = np.random.default_rng(0), [1, 2] * 6
    tiles = [generate_texture(label, rng, 32) for label in labels]
    return dsc.ImageClassifier(settings={"atoms": 32, "turns": "always"}).fit(tiles, labels)


@pytest.mark.parametrize(("stride", "mapper_type"), [(8, SharedCodeMapper), (20, TileMapper)])
def test_model_of_tiles_maps_a_scene(tile_model, stride, mapper_type):
    rng = np.random.default_rng(1)
    image = np.hstack([generate_texture(label, rng, 75)[:40] for label in (1, 2)])
    assert type(create_mapper(tile_model.model_, stride)) is mapper_type
    indices = tile_model.predict_map(image, stride=stride).indices
    assert (indices[:, :65] == 1).all() and (indices[:, 85:] == 2).all()


def test_shared_codes_give_a_tile_the_scores_of_its_own_features(tile_model):
    model = tile_model.model_
    unquantized = replace(model.extractor, spec=replace(model.extractor.spec, bits=16))
    mapper = SharedCodeMapper(model, 8, 32)
    grid, padded = mapper.plan_block(Block(16, 16, 48, 48))
    image = generate_scene(0, 64)[0][..., 0]
    scores = mapper.score_block(grid, padded, Raster(image)).windows[::4, :, ::4].swapaxes(1, 2)
    tiles = [image[y : y + 32, x : x + 32].copy() for y in (0, 32) for x in (0, 32)]
    expected = model.scorer.compute_scores(unquantized.extract_batch(tiles).astype(np.float32))
    np.testing.assert_allclose(
        scores.reshape(4, 2) / model.inverse_temperature, expected, atol=2e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stride", 6], "multiple of 4"),
        (["--tile", 24], "Leave out --tile"),
        (["--priors", "training"], "does not apply to maps"),
        (["--false-positive-rate", 0.1], "background or normal class"),
    ],
)
def test_inapplicable_prediction_option_is_rejected(scenes, options, message):
    assert (
        message
        in run_dsc("predict", scenes / "model", scenes / "images", *options, status=2).stderr
    )


def test_inapplicable_input_is_rejected(scenes):
    model, (image, labels) = dsc.load(scenes / "model"), generate_scene(0, 64)
    with pytest.raises(InputError, match="training images have 8 bits"):
        model.predict_map(image.astype(np.uint16) * 13)
    with pytest.raises(InputError, match="cannot go with --regions"):
        dsc.ImageClassifier("llc").fit([image], regions=[labels], unmarked="unlabelled")


def test_inconsistent_network_is_rejected_on_loading(scenes, tmp_path):
    model = dsc.load(scenes / "model").model_
    scorer = replace(model.scorer, pixel_network=model.scorer.window_network)
    replace(model, scorer=scorer).save(tmp_path / "model")
    with pytest.raises(InputError, match="not a model that dsc wrote"):
        dsc.load(tmp_path / "model")
