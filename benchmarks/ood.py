"""Measure out-of-distribution detection on junk images, ordinary images and unseen classes.

    python -m benchmarks.ood DATA [SET ...] [--method NAME] [--only junk|unseen]

DATA holds the image sets, one directory each. Of a class with over 400 images, only the second
half is used: the OOD score was developed on the first. Only the CLI is run, so that another
release can be measured too.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

# (directory, training images per class, maximum test images per class)
DATASETS = {
    "kth-tips": ("kth-tips", 40, 41),
    "eurosat": ("eurosat", 50, 200),
    "malaria": ("malaria", 100, 1000),
    "yaleb": ("yaleb", 25, 39),
    "cifar10": ("cifar10/train", 50, 200),
    "imagenette": ("imagenette/train", 50, 150),
}
PHOTO_DATASETS = ("cifar10", "imagenette")  # photos are in-distribution for these
JUNK_IMAGE_COUNT = 60  # images of each kind
HELD_OUT_CLASS_COUNT = 3  # held out one at a time
UNSEEN_TEST_COUNT = 300


def split_dataset(directory, train_per_class, test_per_class, rng):
    splits = [], []
    for class_directory in sorted(path for path in directory.iterdir() if path.is_dir()):
        files = sorted(class_directory.iterdir())
        files = rng.permutation(files[len(files) // 2 :] if len(files) > 400 else files)
        splits[0].extend(files[:train_per_class])
        splits[1].extend(files[train_per_class : train_per_class + test_per_class])
    return splits


def write_junk_images(directory, size, photos, rng):
    """Write blank frames (half with sensor noise), static, and photos (half resized to `size`)."""
    shape = size[::-1]
    for n in range(JUNK_IMAGE_COUNT):
        array_shape = (*shape, 3) if n % 4 < 2 else shape
        level = rng.choice([0, 255, rng.integers(256)]) + np.zeros(array_shape)
        pixels_by_kind = {
            "blank": level + n % 2 * rng.normal(0, rng.uniform(1, 3), array_shape),
            "static": rng.uniform(0, 256, array_shape)
            if n % 2
            else rng.normal(rng.uniform(60, 190), rng.uniform(10, 50), array_shape),
        }
        for junk_type, pixels in pixels_by_kind.items():
            image = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
            image.save(directory / f"{junk_type}-{n}.{'jpg' if n % 3 == 0 else 'png'}")
    for n, path in enumerate(photos):
        image = Image.open(path).convert("RGB")
        (image.resize(size) if n % 2 else image).save(directory / f"photo-{n}.png")
    return sorted(directory.iterdir())


def train_and_predict(temp_directory, method, train_paths, test_paths):
    def run_dsc(*arguments):
        command = (
            sys.executable,
            "-m",
            "dsc",
            *map(str, arguments),
            "--store",
            temp_directory / "store",
        )
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    for name, paths in (("train", train_paths), ("test", test_paths)):
        with open(temp_directory / f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *((p, p.parent.name) for p in paths)])
    run_dsc(
        "train", temp_directory / "train.csv", "--method", method, "--out", temp_directory / "model"
    )
    rows = json.loads(
        run_dsc("predict", temp_directory / "model", temp_directory / "test.csv", "--json")
    )
    return {
        key: np.array([row[key] for row in rows["predictions"]]) for key in rows["predictions"][0]
    }


def compute_calibration_error(scores, is_correct, bin_count=15):
    bin_indices = np.minimum((scores * bin_count).astype(int), bin_count - 1)
    return np.abs(np.bincount(bin_indices, scores - is_correct)).sum() / len(is_correct)


def evaluate_junk_detection(temp_directory, method, train_paths, test_paths, photos, rng):
    (temp_directory / "junk").mkdir()
    junk_paths = write_junk_images(
        temp_directory / "junk", Image.open(train_paths[0]).size, photos, rng
    )
    columns, test_count = (
        train_and_predict(temp_directory, method, train_paths, test_paths + junk_paths),
        len(test_paths),
    )
    is_flagged = columns.get("unfamiliar", np.zeros(len(columns["score"]), bool))
    is_detected = (is_flagged & (columns["score"] < 0.6))[test_count:]
    junk_types = np.array([path.name.partition("-")[0] for path in junk_paths])
    is_correct = columns["label"][:test_count] == [path.parent.name for path in test_paths]
    error = compute_calibration_error(columns["score"][:test_count], is_correct)
    return {
        junk_type.title(): f"{is_detected[junk_types == junk_type].mean():.1%}"
        for junk_type in np.unique(junk_types)
    } | {
        "Ordinary images flagged": f"{is_flagged[:test_count].mean():.1%} of {test_count:,}",
        "Calibration error": f"{error:.3f}",
    }


def evaluate_unseen_classes(temp_directory, method, train_paths, test_paths, rng):
    classes, auc_scores = sorted({path.parent.name for path in train_paths}), []
    for name in rng.permutation(classes)[:HELD_OUT_CLASS_COUNT]:
        unseen = [path for path in test_paths if path.parent.name == name][: UNSEEN_TEST_COUNT // 3]
        seen = rng.permutation([path for path in test_paths if path.parent.name != name])
        paths = [*unseen, *seen[: UNSEEN_TEST_COUNT - len(unseen)]]
        remaining_paths = [path for path in train_paths if path.parent.name != name]
        scores = train_and_predict(temp_directory, method, remaining_paths, paths)["score"]
        auc_scores.append(roc_auc_score(np.arange(len(paths)) >= len(unseen), scores))
    return (
        f"area under the ROC curve {np.mean(auc_scores):.4f} ({np.round(auc_scores, 4).tolist()})"
    )


def load_splits(data, name):
    directory, *sizes = DATASETS[name]
    return split_dataset(data / directory, *sizes, np.random.default_rng(1))


def measure_junk_detection(data, name, method):
    """Return the detection rates on the set `name`, as a table row."""
    photos = sorted((data / "imagenette" / "val").glob("*/*"))
    photos = [] if name in PHOTO_DATASETS else photos[:: len(photos) // (3 * JUNK_IMAGE_COUNT)]
    with TemporaryDirectory() as temp_directory:
        return evaluate_junk_detection(
            Path(temp_directory), method, *load_splits(data, name), photos, np.random.default_rng(2)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", default=list(DATASETS))
    parser.add_argument("--method", default="residual")
    parser.add_argument("--only", choices=["junk", "unseen"])
    options = parser.parse_args()
    data, method = options.data.absolute(), options.method
    for name in options.sets:
        if options.only != "unseen":
            print(name, measure_junk_detection(data, name, method), flush=True)
        if options.only != "junk" and name != "malaria":  # which has only two classes
            with TemporaryDirectory() as temp_directory:
                arguments = Path(temp_directory), method, *load_splits(data, name)
                print(name, evaluate_unseen_classes(*arguments, np.random.default_rng(3)))


if __name__ == "__main__":
    main()
