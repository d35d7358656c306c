"""Measure near-duplicate recall, false merges, and the effect of duplicates on jobs.

    python -m benchmarks.duplicates DATA [SET ...] [--only search|jobs]

DATA holds the image sets, one directory each. `search` adds duplicates of 900 images to the set,
and lists the original images that were merged, for inspection. `jobs` runs `train` and `clean` on
12 images per class (20% mislabelled for `clean`), with none, a third and all of them duplicated.
"""

import argparse
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import dsc
from dsc.api.inputs import list_images
from dsc.pipeline.stages.dataset import load_dataset
from dsc.runtime.job import Job

DATASETS = {
    "corel10": "corel10",
    "imagenette": "imagenette/val",
    "kth-tips": "kth-tips",
    "eurosat": "eurosat",
    "yaleb": "yaleb",
    "palmprint": "palmprint",
    "malaria": "malaria",
    "cifar10": "cifar10/test",
}
JOB_DATASETS = ("corel10", "kth-tips", "eurosat")
DUPLICATE_COUNT, IMAGES_PER_CLASS = 900, 12


def resize_image(image, factor):
    return image.resize((round(image.width * factor), round(image.height * factor)))


def crop_borders(image, fractions):
    left, top, right, bottom = np.rint(fractions * np.tile(image.size, 2))
    return image.crop((left, top, image.width - right, image.height - bottom))


def brighten_image(image, rng):
    return ImageEnhance.Brightness(image).enhance(rng.uniform(1.05, 1.2))


# Each transform returns the duplicate and its JPEG quality.
TRANSFORMS = {
    "re-saved": lambda image, rng: (image, int(rng.integers(50, 91))),
    "resized": lambda image, rng: (resize_image(image, rng.uniform(0.5, 1.5)), 90),
    "mirrored": lambda image, rng: (ImageOps.mirror(image), 90),
    "trimmed": lambda image, rng: (crop_borders(image, rng.uniform(0, 0.06, 4)), 90),
    "brightened": lambda image, rng: (brighten_image(image, rng), 90),
    "all": lambda image, rng: (
        brighten_image(
            ImageOps.mirror(resize_image(crop_borders(image, np.full(4, 0.03)), 0.8)), rng
        ),
        85,
    ),
}


def write_duplicates(paths, directory, rng):
    transform_names = np.resize(list(TRANSFORMS), len(paths))
    duplicate_paths = [directory / f"{index}.jpg" for index in range(len(paths))]
    for path, transform_name, duplicate_path in zip(
        paths, transform_names, duplicate_paths, strict=True
    ):
        image = Image.open(path)
        image, quality = TRANSFORMS[transform_name](
            image if image.mode == "L" else image.convert("RGB"), rng
        )
        image.save(duplicate_path, quality=quality)
    return duplicate_paths, transform_names


def list_paths(data, name):
    return np.array(sorted((data.absolute() / DATASETS[name]).glob("*/*")))


def measure_search(paths, temp_directory, rng):
    """Print the details of the search, and return its recall and merges as a table row."""
    source_indices = rng.permutation(len(paths))[:DUPLICATE_COUNT]
    duplicate_paths, transform_names = write_duplicates(paths[source_indices], temp_directory, rng)
    labels = [path.parent.name for path in (*paths, *paths[source_indices])]
    with Job(str(temp_directory / "store")) as job:
        images = load_dataset(job, list_images([*paths, *duplicate_paths], labels))
    cluster_ids = np.empty(len(labels), int)
    cluster_ids[images.positions] = images.cluster_ids
    original_ids, is_detected = (
        cluster_ids[: len(paths)],
        cluster_ids[len(paths) :] == cluster_ids[source_indices],
    )
    is_merged = np.bincount(original_ids)[original_ids] > 1
    print(
        f"  found {is_detected.mean():.1%}:",
        *(f"{k} {is_detected[transform_names == k].mean():.0%}" for k in TRANSFORMS),
    )
    print(f"  joined {is_merged.sum()} of {len(paths):,} ({is_merged.mean():.2%}), such as:")
    for cluster_id in np.unique(original_ids[is_merged])[:5]:
        print("   ", *paths[original_ids == cluster_id])
    print(
        "  seconds:",
        *(f"{stage.name} {stage.duration_seconds:.2f}" for stage in job.finished_stages),
    )
    return {
        "Recall": f"{is_detected.mean():.1%}",
        "Original images in a cluster": f"{is_merged.sum()} of {len(paths):,}",
    }


def measure_jobs(paths, temp_directory, rng):
    """Print how duplicates affect `train` and `clean`. The name is a value of `--only`."""
    class_names, paths = np.unique([path.parent.name for path in paths]), rng.permutation(paths)
    paths = np.concatenate(
        [[p for p in paths if p.parent.name == n][:IMAGES_PER_CLASS] for n in class_names]
    )
    order = rng.permutation(len(paths))
    paths, true_labels = paths[order], np.arange(len(class_names)).repeat(IMAGES_PER_CLASS)[order]
    is_mislabelled = rng.permutation(len(paths)) < len(paths) // 5
    noisy_labels = (
        true_labels + is_mislabelled * rng.integers(1, len(class_names), len(paths))
    ) % len(class_names)
    duplicate_paths, store = (
        write_duplicates(paths, temp_directory, rng)[0],
        temp_directory / "store",
    )
    for duplicate_count in (0, len(paths) // 3, len(paths)):
        images, rows = (
            [*paths, *duplicate_paths[:duplicate_count]],
            np.r_[: len(paths), :duplicate_count],
        )
        start = time.perf_counter()
        cross_validation = (
            dsc.ImageClassifier(store=store).fit(images, true_labels[rows]).cross_validation_
        )
        seconds = time.perf_counter() - start
        table = dsc.clean(images, class_names[noisy_labels[rows]], store=store).set_index("path")
        is_correct = table.suggested[list(map(str, paths))].to_numpy() == class_names[true_labels]
        low, high = cross_validation["accuracy_interval"]
        print(
            f"  {duplicate_count} copies: train prints {cross_validation['accuracy']:.1%} "
            f"({low:.1%} to {high:.1%}) "
            f"in {seconds:.1f} s; clean corrects {is_correct[is_mislabelled].sum()} of "
            f"{is_mislabelled.sum()} and corrupts "
            f"{(~is_correct[~is_mislabelled]).sum()}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", default=list(DATASETS))
    parser.add_argument("--only", choices=["search", "jobs"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in options.sets:
        print(name, flush=True)
        paths = list_paths(options.data, name)
        for benchmark in (
            (measure_search, measure_jobs) if name in JOB_DATASETS else (measure_search,)
        ):
            if options.only in (None, benchmark.__name__.removeprefix("measure_")):
                with TemporaryDirectory() as temp_directory:
                    benchmark(paths, Path(temp_directory), np.random.default_rng(1))


if __name__ == "__main__":
    main()
