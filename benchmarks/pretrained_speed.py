"""Time the pretrained methods beside the peers: python -m benchmarks.pretrained_speed EUROSAT

The commands train on 5 images a class, and predict one image and many. Python predicts as many
with a loaded model. Times are wall-clock, with decoding, and the networks already converted.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import dsc
from benchmarks import mobilenet
from benchmarks.markdown_tables import format_table
from dsc.features.networks.network import Network
from dsc.features.networks.sources import DINOV2, MOBILENET

TRAINING_IMAGES_PER_CLASS = 5
DINOV2_IMAGE_FRACTION = 0.1  # of --images


def measure_seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def time_module(code_directory, *arguments):
    """Return the seconds of `python -m` with `arguments`, importing from `code_directory`."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(code_directory)}
    options = {"cwd": code_directory, "env": environment, "capture_output": True, "check": True}
    return measure_seconds(subprocess.run, command, **options)


def copy_images(paths, directory):
    for path in paths:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / path.parent.name)
    return directory


def time_python(classifier, paths):
    classifier.predict(paths[:4])  # compiles the network
    return {
        "Python, ms an image": 1000
        * measure_seconds(classifier.predict, paths[4:])
        / len(paths[4:])
    }


def time_method(method, code_directory, training_directory, paths, directory):
    """Return the table's row for a method of dsc, or for the peer if `method` is None."""
    run = partial(time_module, code_directory, "dsc" if method else "benchmarks.mobilenet")
    model, store = directory / ("model" if method else "model.npz"), directory / "store"
    options = ("--method", method, "--store", store, "--out") if method else ()
    row = {"`train`, s": run("train", training_directory, *options, model), "Images": len(paths)}
    for column, name, images in (("`predict` one, s", "one", paths[:1]), ("all, s", "all", paths)):
        row[column] = run("predict", model, copy_images(images, directory / name))
    classifier = dsc.load(model) if method else mobilenet.MobileNetProbe(np.load(model))
    return row | time_python(classifier, paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--baseline", type=Path, help="the checkout of an earlier dsc, for dinov2")
    options = parser.parse_args()
    classes = [sorted(directory.iterdir()) for directory in sorted(options.data.iterdir())]
    paths = [path for same_rank in zip(*classes, strict=False) for path in same_rank]
    split = TRAINING_IMAGES_PER_CLASS * len(classes)
    test_paths = paths[split : split + options.images]
    few_paths = test_paths[: max(round(DINOV2_IMAGE_FRACTION * options.images), 5)]
    mobilenet.load_network()
    Network.from_source(MOBILENET)
    Network.from_source(DINOV2)
    root = Path(__file__).parents[1]
    cases = {
        "MobileNetV4 probe": (None, root, test_paths),
        "`pretrained`": ("pretrained", root, test_paths),
        "`residual+pretrained`": ("residual+pretrained", root, test_paths),
        "`dinov2`": ("dinov2", root, few_paths),
    }
    if options.baseline:  # its Python column is that model in this dsc: the DINOv2 probe's cost
        cases["`dinov2` of the baseline"] = "dinov2", options.baseline, few_paths
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        training_directory = copy_images(paths[:split], Path(temporary, "train"))
        for index, (title, (method, code_directory, images)) in enumerate(cases.items()):
            directory = Path(temporary, str(index))
            directory.mkdir()
            row = time_method(method, code_directory, training_directory, images, directory)
            rows.append({"Method": title} | row)
            print(rows[-1], file=sys.stderr, flush=True)
    print(format_table(rows))


if __name__ == "__main__":
    main()
