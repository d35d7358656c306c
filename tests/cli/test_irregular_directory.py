"""A directory of mixed formats and irregular files, compared with a uniform copy of its images."""

import shutil

import numpy as np
import pytest
from PIL import Image

import dsc
from tests.helpers import generate_texture, run_dsc

CLASSES = ("007", "NA", "a, b", "日本")


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, "PNG", exif=exif)


def save_as_alpha_channel(image, path):
    pixels = np.zeros((*image.size[::-1], 4), np.uint8)
    pixels[..., 3] = 255 - np.asarray(image)
    Image.fromarray(pixels).save(path, "PNG")


def make_high_bit_depth_writer(dtype, factor):
    return lambda image, path: Image.fromarray(np.asarray(image).astype(dtype) * factor).save(
        path, "TIFF"
    )


def make_format_writer(image_format, mode="L", **options):
    return lambda image, path: image.convert(mode).save(path, image_format, **options)


WRITERS_BY_FILENAME = {
    "upper.PNG": make_format_writer("PNG"),
    "grey.pgm": make_format_writer("PPM"),
    "bitmap.bmp": make_format_writer("BMP"),
    "web.webp": make_format_writer("WEBP", lossless=True),
    "gif-named.jpg": make_format_writer("GIF"),
    "png-named.jpg": make_format_writer("PNG", "RGB"),
    "no-extension": make_format_writer("PNG"),
    "palette.png": make_format_writer("PNG", "P"),
    "print.tif": make_format_writer("TIFF", "CMYK"),
    "sixteen.tif": make_high_bit_depth_writer(np.uint16, 257),
    "twelve.tif": make_high_bit_depth_writer(np.uint16, 16),
    "float.tiff": make_high_bit_depth_writer(np.float32, 1 / 255),
    "phone.jpg": save_with_exif_rotation,
    "art.png": save_as_alpha_channel,
    "deeper/still/nested.png": make_format_writer("PNG"),
}


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("messy"), np.random.default_rng(0)
    clean, messy = root / "clean", root / "messy"
    for class_id, label in enumerate(CLASSES):
        (clean / label).mkdir(parents=True)
        (messy / label / "deeper" / "still").mkdir(parents=True)
        for index, (name, save) in enumerate(WRITERS_BY_FILENAME.items()):
            pixels = generate_texture(class_id, rng)[:48]
            pixels[0, :2] = 0, 255
            Image.fromarray(pixels).save(clean / label / f"{index}.png")
            save(Image.fromarray(pixels), messy / label / name)
    for directory in (clean, messy):
        (directory / "blank").mkdir()
        for name, size in (("flat", (60, 60)), ("dot", (1, 1))):
            Image.new("L", size, 90).save(directory / "blank" / f"{name}.png")
        Image.new("L", (2000, 10), 9).save(directory / "blank" / "strip.png")
        Image.new("L", (8200, 6100), 200).save(directory / "blank" / "huge.jpg")
    valid_image = clean / "007" / "0.png"
    for ignored_name in (
        ".ipynb_checkpoints/x.png",
        "__MACOSX/007/x.png",
        "007/._x.png",
        "007/.ipynb_checkpoints/x.png",
    ):
        (messy / ignored_name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(valid_image, messy / ignored_name)
    for ignored_name in ("Thumbs.db", "007/notes.txt", "README.md"):
        (messy / ignored_name).write_text("not an image")
    (messy / "empty class").mkdir()
    (messy / "007" / "empty.jpg").touch()
    (messy / "NA" / "cut.png").write_bytes(valid_image.read_bytes()[:900])
    (messy / "007" / "loop").symlink_to(messy / "007")
    (messy / "007" / "link.png").symlink_to(messy / "007" / "upper.PNG")
    (messy / "日本").rename(root / "elsewhere")
    (messy / "日本").symlink_to(root / "elsewhere")
    return clean, messy


def test_cli_predictions_match_between_messy_and_clean_directories(directories, tmp_path):
    clean, messy = directories
    summaries = [
        run_dsc(
            "train", directory, "--out", tmp_path / directory.name, "--set", "atoms=16", "--json"
        ).json
        for directory in directories
    ]
    assert summaries[0]["classes"] == summaries[1]["classes"] == sorted([*CLASSES, "blank"])
    assert summaries[0]["images"] == summaries[1]["images"] == 64
    assert sorted(record["path"].rpartition("/")[2] for record in summaries[1]["skipped"]) == [
        "cut.png",
        "empty.jpg",
    ]
    expected = {
        row["path"]: row["label"] for row in run_dsc("predict", tmp_path / "clean", clean).rows
    }
    actual = {
        row["path"]: row["label"] for row in run_dsc("predict", tmp_path / "messy", messy).rows
    }
    assert len(actual) == 64
    for label in CLASSES:
        for index, name in enumerate(WRITERS_BY_FILENAME):
            assert (
                actual[str(messy / label / name)]
                == expected[str(clean / label / f"{index}.png")]
                == label
            )


def test_python_api_reads_messy_directory_and_spreadsheet_csv(directories, tmp_path):
    clean, messy = directories
    model = dsc.ImageClassifier(settings={"atoms": 16})
    expected = model.fit(clean).predict_proba(clean)
    with pytest.warns(UserWarning) as warning_records:
        assert np.array_equal(model.fit(messy).predict_proba(clean).argmax(1), expected.argmax(1))
    assert sum(str(record.message).startswith("Skipped") for record in warning_records) == 2
    assert {record.filename for record in warning_records} == {__file__}
    rows = [
        f"{path.parent.name};clean\\{path.parent.name}\\{path.name}" for path in clean.glob("*/*")
    ]
    table = clean.parent / "labels.csv"
    table.write_bytes("\r\n".join(["\ufeffMy labels;", "Label;PATH", ";", *rows, ""]).encode())
    model.fit(table, missing_label="none")  # NA is a class
    np.testing.assert_allclose(model.predict_proba(clean), expected, atol=1e-6)


def test_model_or_store_in_image_directory_is_not_a_class(textures, tmp_path):
    directory = shutil.copytree(textures, tmp_path / "images")
    for _ in range(2):
        result = run_dsc(
            "train",
            directory,
            "--out",
            directory / "model",
            "--store",
            directory / "store",
            "--set",
            "atoms=16",
            "--json",
        )
    assert len(result.json["classes"]) == 3 and "no images" not in result.stderr


def test_classes_with_one_or_two_images_train_and_are_reported(textures, tmp_path):
    directory = shutil.copytree(textures, tmp_path / "images")
    for label, count in (("down", 1), ("slant", 2)):
        for path in sorted((directory / label).iterdir())[count:]:
            path.unlink()
    fast_options = ("--set", "atoms=16", "--json")
    assert (
        "one image: 'down'"
        in run_dsc("train", directory, "--out", tmp_path / "model", *fast_options).stderr
    )
    rows = run_dsc("predict", tmp_path / "model", textures).rows
    assert np.mean([f"/{row['label']}/" in row["path"] for row in rows]) > 0.9
    assert "want of images: 'down'" in run_dsc("evaluate", directory, *fast_options).stderr
    cleaning_summary = run_dsc(
        "clean", directory, "--out", tmp_path / "labels.csv", *fast_options
    ).json
    assert cleaning_summary["changed"] == 0 and {"down", "slant"} <= set(
        cleaning_summary["unchecked_classes"]
    )
