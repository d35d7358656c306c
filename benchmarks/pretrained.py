"""Measure the pretrained methods' accuracy beside linear probes, on images unused in development.

    python -m benchmarks.pretrained DATA
    python -m benchmarks.pretrained DATA --sets scene15,cifar10 --methods dinov2,dinov2-embedding

DATA has a directory per set. A cell is the mean per-class accuracy in percent over the splits,
which the columns of a row share. A probe is logistic regression with a cross-validated penalty.
`dinov2-embedding` is `dinov2` without its layers.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import dsc
from benchmarks import mobilenet
from benchmarks.accuracy import peers
from benchmarks.accuracy.__main__ import tabulate_accuracies
from benchmarks.accuracy.sets import PROTOCOLS, list_seen_and_unseen, shuffle_within_classes
from benchmarks.markdown_tables import format_table
from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.features.descriptors.pretrained import NetworkEmbedding
from dsc.features.networks.network import Network
from dsc.features.networks.sources import DINOV2
from dsc.methods.features import Described

# Per class: the counts of training images, and the count of further images that splits draw from.
SIZES = {
    "eurosat": ((10, 50), 15),
    "malaria": ((10, 50), 70),
    "white-cells": ((10,), 25),
    "kth-tips2": ((10, 50), 2),
    "scene15": ((10,), 5),
    "cifar10": ((10,), 8),
}
METHODS = (
    "residual,pretrained,residual+pretrained,mobilenet-probe,dinov2-probe,dinov2,dinov2-embedding"
)
PROBED_NETWORKS = {"mobilenet-probe": mobilenet.embed_image, "dinov2-probe": peers.dinov2}


def select_images(paths_by_class, images_per_class):
    """Return the paths and the labels of a fixed random sample of each class."""
    classes = [paths[:images_per_class] for paths in shuffle_within_classes(paths_by_class, 0)]
    labels = [str(index) for index, paths in enumerate(classes) for _ in paths]
    return [str(path) for paths in classes for path in paths], labels


def list_images(data_directory, name, train_count):
    """Return the images to split, and separate test images or None."""
    directory, test_images = data_directory / name, None
    if name == "white-cells":  # the first laboratory, whose fifth class has a single image
        table = pd.read_csv(directory / "Class Labels of Dataset 1.csv", index_col=0).squeeze()
        classes = [
            [directory / "Dataset 1" / f"{number:03}.bmp" for number in table.index[table == label]]
            for label in range(1, 5)
        ]
    elif name == "kth-tips2":  # two physical samples of each material train, and two test
        classes, test_classes = (
            [sorted(material.glob(pattern)) for material in sorted(directory.iterdir())]
            for pattern in ("sample_[ab]/*", "sample_[cd]/*")
        )
        test_images = select_images(test_classes, 12)
    else:
        classes = list_seen_and_unseen(data_directory, PROTOCOLS[name])[1]
    return select_images(classes, train_count + SIZES[name][1]), test_images


def resolve_method(name):
    if name == "dinov2-embedding":
        features = Described(NetworkEmbedding(Network.from_source(DINOV2)), side=448)
        dsc.register(name, dsc.Method("The pooled outputs alone", features, AutoTunedRidge()))
    return peers.build_linear_probe(PROBED_NETWORKS[name]) if name in PROBED_NETWORKS else name


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("--sets", default=",".join(SIZES))
    parser.add_argument("--methods", default=METHODS)
    parser.add_argument("--train-per-class", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--repeats", type=int, default=3)
    options, rows = parser.parse_args(), []
    methods = {name: resolve_method(name) for name in options.methods.split(",")}
    for name in options.sets.split(","):
        for train_count in sorted({*SIZES[name][0]} & {*options.train_per_class}):
            images, test_images = list_images(options.data, name, train_count)
            with tempfile.TemporaryDirectory() as store:
                results = dsc.evaluate(
                    *images,
                    method=methods,
                    test=test_images,
                    train_per_class=train_count,
                    repeats=options.repeats,
                    store=store,
                    progress=False,
                )
            accuracies = tabulate_accuracies(results.predictions).mean()
            rows.append({"Set": name, "Training a class": train_count, **accuracies})
    print(format_table(rows))


if __name__ == "__main__":
    main()
