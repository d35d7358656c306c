"""Measure the detection of undeclared groups, and what tuning on declared groups gains.

    python -m benchmarks.groups DATA detection|transfer|speed [SET ...] [--image-count N]

DATA holds the image sets, one directory each. Each set is sampled at random.
"""

import argparse
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import dsc
from benchmarks.markdown_tables import format_table
from dsc.pipeline.undeclared_groups import (
    SEARCH_CAPTION,
    VALIDATION_CAPTION,
    ValidateOnUndeclaredGroups,
)
from dsc.storage.csv_output import save_csv

TRUE_GROUPS = {"kth-tips2": r"/sample_(\w)/", "pacs": r"/pacs/(\w+)/", "malaria": r"/(C\d+)[^/]*$"}
INDEPENDENT_SETS = "cifar10/train", "eurosat", "imagenette/train", "corel10", "scene15", "palmprint"
MALARIA_SLIDE_COUNT = 15


def sample_images(directory, image_count, seed):
    """Return an array of paths and one of labels."""
    rng = np.random.default_rng(seed)
    paths = sorted(map(str, directory.rglob("*.[jJpP][pPnN]*[gG]")))
    if directory.name == "malaria":
        slides = capture_groups(paths, "malaria")
        is_selected = np.isin(slides, rng.choice(np.unique(slides), MALARIA_SLIDE_COUNT, False))
        paths = np.array(paths)[is_selected]
    paths = np.sort(rng.permutation(paths)[:image_count])
    label_index = -3 if directory.name == "kth-tips2" else -2
    return paths, np.array([Path(path).parts[label_index] for path in paths])


def capture_groups(paths, set_name):
    return np.array([re.search(TRUE_GROUPS[set_name], path)[1] for path in paths])


def measure_detection(set_name, paths, labels, store):
    """Return the printed accuracy with and without true groups, and the detection's CPU time."""
    run_stage, stage_seconds = ValidateOnUndeclaredGroups.run, []

    def run_timed_stage(*arguments):
        start_time = time.process_time()
        run_stage(*arguments)
        stage_seconds.append(time.process_time() - start_time)

    classifier, start_time = dsc.ImageClassifier(store=store), time.process_time()
    with patch.object(ValidateOnUndeclaredGroups, "run", run_timed_stage):
        summary = classifier.fit(paths, labels).cross_validation_
    other_seconds = time.process_time() - start_time - sum(stage_seconds)
    row = {"Set": set_name, "Images": len(paths)}
    row["`--group none`"] = 100 * summary.get("ungrouped", summary)["accuracy"]
    row["Default"] = 100 * summary["accuracy"]
    if set_name in TRUE_GROUPS:
        classifier.fit(paths, labels, groups=capture_groups(paths, set_name))
        row["True groups"] = 100 * classifier.cross_validation_["accuracy"]
    row["Added CPU time"] = f"{sum(stage_seconds) / other_seconds:.1%}"
    return row | {"Found": summary["grouped_by"] or ""}


def measure_transfer(set_name, paths, labels, store):
    """Return the mean accuracy on each group in turn, of models trained on the other groups."""
    groups, accuracies = capture_groups(paths, set_name), []
    for test_group in np.unique(groups):
        is_test = groups == test_group
        accuracies.append(
            [
                dsc.evaluate(
                    paths[~is_test],
                    labels[~is_test],
                    test=(paths[is_test], labels[is_test]),
                    group=expression,
                    store=store,
                ).table["accuracy"][0]
                for expression in ("none", TRUE_GROUPS[set_name])
            ]
        )
    ungrouped, grouped = 100 * np.transpose(accuracies)
    return {
        "Set": set_name,
        "Images": len(paths),
        "Without `--group`": ungrouped.mean(),
        "With": grouped.mean(),
        "Gain on each group": ", ".join(f"{gain:+.1f}" for gain in grouped - ungrouped),
    }


def measure_speed(set_name, paths, labels, store):
    """Return the command's wall-clock time on an empty store, and the stages' part of it."""
    table = Path(store, "labels.csv")
    save_csv(table, ("path", "label"), list(zip(paths, labels, strict=True)))
    arguments = "train", table, "--out", f"{store}/model", "--store", f"{store}/store"
    start_time = time.perf_counter()
    log = subprocess.run(
        [sys.executable, "-m", "dsc", *arguments], capture_output=True, text=True, check=True
    ).stderr
    row = {"Set": set_name, "Images": len(paths), "Seconds": time.perf_counter() - start_time}
    return row | dict(re.findall(rf"^({SEARCH_CAPTION}|{VALIDATION_CAPTION}): (.*)", log, re.M))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("experiment", choices=("detection", "transfer", "speed"))
    parser.add_argument("sets", nargs="*")
    parser.add_argument("--image-count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1, help="0 was used in development")
    arguments = parser.parse_args()
    measure, default_sets = {
        "detection": (measure_detection, [*TRUE_GROUPS, *INDEPENDENT_SETS]),
        "transfer": (measure_transfer, ["kth-tips2", "pacs"]),
        "speed": (measure_speed, ["kth-tips2"]),
    }[arguments.experiment]
    warnings.filterwarnings("ignore", "Images with the same")
    rows = []
    for set_name in arguments.sets or default_sets:
        images = sample_images(arguments.data / set_name, arguments.image_count, arguments.seed)
        with TemporaryDirectory() as store:
            rows.append(measure(set_name, *images, store))
    print(format_table(rows))


if __name__ == "__main__":
    main()
