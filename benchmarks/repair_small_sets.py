"""Measure `dsc.clean` on small random draws from real data sets.

    python benchmarks/repair_small_sets.py EUROSAT MALARIA KTH_TIPS COREL10 SCENE15 YALEB

Each argument is a directory with one subdirectory per class. A draw has up to `--classes` classes
of 10 to 20 images. It is cleaned with its true labels, with 15% of them replaced by another class,
and with those labels after adding a re-saved JPEG copy of each image. The accuracy is that of
`dsc.evaluate` on the true labels. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import dsc

NOISE_RATE = 0.15


def draw_images(directory, max_classes, random):
    """Return the paths and class indices of a random subset of `directory`."""
    classes = sorted(each for each in Path(directory).iterdir() if each.is_dir())
    classes = random.permutation(classes)[:max_classes]
    class_size = random.integers(10, 21)
    paths = [random.permutation(sorted(each.iterdir()))[:class_size] for each in classes]
    return list(map(str, np.concatenate(paths))), np.arange(len(classes)).repeat(class_size)


def corrupt_labels(labels, random):
    """Replace exactly NOISE_RATE of `labels`, rounded, by another class."""
    class_count, noisy = labels.max() + 1, labels.copy()
    indices = random.permutation(len(labels))[: round(NOISE_RATE * len(labels))]
    noisy[indices] = (labels[indices] + random.integers(1, class_count, len(indices))) % class_count
    return noisy


def count_errors(paths, given, truth, store):
    """Return the number of wrong labels after `dsc.clean`."""
    suggested = dsc.clean(paths, given, store=store).sort_index()["suggested"]
    return int(np.sum(suggested.to_numpy() != truth))


def measure_draw(directory, max_classes, random, store=None):
    paths, truth = draw_images(directory, max_classes, random)
    given = corrupt_labels(truth, random)
    error_count = np.sum(given != truth)
    with tempfile.TemporaryDirectory() as temporary_directory:
        store = store or f"{temporary_directory}/store"
        copies = [f"{temporary_directory}/{index}.jpg" for index in range(len(paths))]
        for path, copy in zip(paths, copies, strict=True):
            Image.open(path).save(copy, quality=90)
        evaluation = dsc.evaluate(paths, truth, store=store)
        remaining = count_errors(paths, given, truth, store)
        doubled = count_errors(paths + copies, np.tile(given, 2), np.tile(truth, 2), store)
        return {
            "set": Path(directory).name,
            "images": len(paths),
            "accuracy": evaluation.splits["accuracy"].mean(),
            "removed": 1 - remaining / error_count,
            "removed_with_copies": 1 - doubled / (2 * error_count),
            "changed_if_clean": count_errors(paths, truth, truth, store),
        }


def measure_draws(directories, seeds, store=None, max_classes=10):
    """Return a row of `measure_draw` for each seed and directory."""
    return pd.DataFrame(
        measure_draw(directory, max_classes, np.random.default_rng([seed, index]), store)
        for seed in seeds
        for index, directory in enumerate(directories)
    )


def select_removed_fractions(draws):
    """Return the fractions of errors removed in the draws that are over 80% accurate."""
    return draws[draws["accuracy"] > 0.8].set_index("set").filter(like="removed")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directories", nargs="+")
    parser.add_argument("--draws", type=int, default=7, help="per data set")
    parser.add_argument("--classes", type=int, default=10, help="the maximum per draw")
    parser.add_argument("--seed", type=int, default=0, help="of the first draw")
    parser.add_argument("--store", help="a directory that caches the features between runs")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    seeds = range(options.seed, options.seed + options.draws)
    draws = measure_draws(options.directories, seeds, options.store, options.classes)
    print(draws.to_string())
    removed = select_removed_fractions(draws)
    changed = draws["changed_if_clean"].sum() / draws["images"].sum()
    print(removed.groupby("set").agg(["count", "mean", "min"]).round(2).to_string())
    print(removed.agg(["count", "mean", "min"]).round(3).to_string())
    print(f"True labels changed: {changed:.2%} of {draws['images'].sum():,}")
    targets = {
        "two thirds of the errors removed on average": removed.mean().min() >= 2 / 3,
        "a fifth removed in the worst draw": removed.min().min() >= 0.2,
        "at most 0.3% of true labels changed": changed <= 0.003,
    }
    for target, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
