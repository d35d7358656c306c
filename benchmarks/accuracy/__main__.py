"""Measure accuracy on public image sets, using images that dsc was never developed on.

    python -m benchmarks.accuracy DATA
    python -m benchmarks.accuracy DATA --methods residual,dinov2,residual+dinov2 --test-images 500
    python -m benchmarks.accuracy DATA --methods residual,dinov2-probe,resnet18-probe,scratch
    python -m benchmarks.accuracy DATA --trial turned --sets eurosat,malaria,kth-tips
    python -m benchmarks.accuracy DATA --trial unlabelled
    python -m benchmarks.accuracy DATA --trial recompressed --sets caltech101

DATA has a directory per set, named as in sets.py. Each cell is the mean per-class accuracy in
percent, and its standard deviation over the splits. The columns of a row share their splits.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import dsc
from benchmarks.accuracy.sets import (
    PROTOCOLS,
    flatten_with_labels,
    list_seen_and_unseen,
    shuffle_within_classes,
    write_digits,
)

SCRATCH_TIME_FACTOR = 20  # times the CPU time of the default's training
SEMI_SUPERVISED_LABEL_COUNT = 5


class DatasetTrials:
    """The trials on one image set.

    Each public method is named after a value of `--trial`, and returns one table row per split.
    """

    def __init__(self, name, options, temp_directory):
        self.protocol, self.options, self.temp_directory = PROTOCOLS[name], options, temp_directory
        if options.train_per_class:
            self.protocol = self.protocol._replace(train_per_class=options.train_per_class)
        self.run_options = {"store": options.store or temp_directory / "store", "progress": False}
        if name == "digits":
            write_digits(temp_directory)
        self.seen, self.unseen = list_seen_and_unseen(
            temp_directory if name == "digits" else options.data, self.protocol
        )
        max_test_images = options.test_images or 10**9
        self.test_per_class = max(max_test_images // len(self.seen), 1)

    def methods(self, transform=lambda classes: classes):
        """Evaluate each method and baseline under the set's protocol."""
        train_count, repeats = self.protocol.train_per_class, self.options.repeats
        unseen, split_options = (
            shuffle_within_classes(self.unseen, 0),
            {"train_per_class": train_count, "repeats": repeats},
        )
        if self.protocol.test_directory:
            images = (
                self.seen
                if self.protocol.train_on_first or not train_count
                else shuffle_within_classes(self.seen, 0)
            )
            if self.protocol.train_on_first or not train_count:
                images, split_options = [class_paths[:train_count] for class_paths in images], {}
            else:
                images = [class_paths[: train_count * repeats] for class_paths in images]
            unseen = transform([class_paths[: self.test_per_class] for class_paths in unseen])
            images, split_options["test"] = transform(images), flatten_with_labels(unseen)
        else:
            # A small class is padded from its first half, whose test images are not scored.
            pairs = zip(unseen, shuffle_within_classes(self.seen, 0), strict=True)
            images = transform([(a + b)[: train_count + self.test_per_class] for a, b in pairs])
        methods = {
            name: self._resolve_method(name, images) for name in self.options.methods.split(",")
        }
        predictions = dsc.evaluate(
            *flatten_with_labels(images), method=methods, **split_options, **self.run_options
        ).predictions
        unseen_keys = {path.parts[-2:] for class_paths in unseen for path in class_paths}
        return tabulate_accuracies(
            predictions[[Path(path).parts[-2:] in unseen_keys for path in predictions.path]]
        )

    def recompressed(self):
        """Evaluate before and after randomly downscaling and recompressing each image.

        This masks the sharpness and compression artifacts that identify a class's source.
        """
        rng = np.random.default_rng(0)

        def recompress_image(path):
            output_path = self.temp_directory / "recompressed" / path.parent.name / path.name
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with Image.open(path) as image:
                factor = rng.uniform(0.5, 1) * min(300 / max(image.size), 1)
                size = [max(round(length * factor), 1) for length in image.size]
                resized = image.convert("RGB").resize(size, Image.Resampling.LANCZOS)
            resized.save(output_path, "JPEG", quality=int(rng.integers(50, 96)))
            return output_path

        recompressed_results = self.methods(
            lambda classes: [[*map(recompress_image, class_paths)] for class_paths in classes]
        )
        return self.methods().join(recompressed_results.add_suffix(", recompressed"))

    def turned(self):
        """Evaluate the default on upright test images, and rotated by 90, 180 or 270 degrees."""
        rows = []
        for seed in range(self.options.repeats):
            train, test, _ = self._sample_split(self.protocol.train_per_class, seed)
            model = dsc.ImageClassifier(seed=seed, **self.run_options).fit(
                *flatten_with_labels(train)
            )
            paths, labels = flatten_with_labels(test)
            upright = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
            rotated = [np.rot90(image, 1 + index % 3) for index, image in enumerate(upright)]
            images_by_variant = {"upright": upright, "turned": rotated}
            rows.append(
                {
                    k: compute_balanced_accuracy(labels, model.predict(v))
                    for k, v in images_by_variant.items()
                }
            )
        return pd.DataFrame(rows)

    def unlabelled(self):
        """Evaluate the default with 5 labels per class, without and with unlabelled images.

        These are balanced, imbalanced by up to 10:1, or 20% from another data set.
        """
        other_dataset = "eurosat" if self.protocol.directory != "eurosat" else "imagenette"
        foreign_paths = [
            path
            for class_paths in list_seen_and_unseen(self.options.data, PROTOCOLS[other_dataset])[0]
            for path in class_paths
        ]
        rows = []
        for seed in range(self.options.repeats):
            train, test, rest = self._sample_split(SEMI_SUPERVISED_LABEL_COUNT, seed)
            balanced = [
                class_paths[: self.options.unlabelled_images // len(rest)] for class_paths in rest
            ]
            fractions = np.random.default_rng(seed).permutation(np.geomspace(0.1, 1, len(rest)))
            imbalanced = [
                class_paths[: round(len(class_paths) * s)]
                for class_paths, s in zip(balanced, fractions, strict=True)
            ]
            in_domain = [class_paths[: len(class_paths) * 4 // 5] for class_paths in balanced]
            ood_paths = shuffle_within_classes([foreign_paths], seed)[0][
                : sum(map(len, in_domain)) // 4
            ]
            rows.append({})
            for name, unlabelled_paths in {
                "alone": [],
                "even": balanced,
                "uneven": imbalanced,
                "junk": [*in_domain, ood_paths],
            }.items():
                evaluation_inputs = {
                    "test": flatten_with_labels(test),
                    "unlabelled": flatten_with_labels(unlabelled_paths)[0] or None,
                }
                predictions = dsc.evaluate(
                    *flatten_with_labels(train), **evaluation_inputs, seed=seed, **self.run_options
                ).predictions
                rows[-1][name] = compute_balanced_accuracy(predictions.label, predictions.predicted)
        return pd.DataFrame(rows)

    def _sample_split(self, train_count, seed):
        """Return training images, test images unseen during development, and the remainder."""
        unseen = shuffle_within_classes(self.unseen, seed)
        reserved_counts = [
            0 if self.protocol.test_directory else train_count - len(class_paths)
            for class_paths in self.seen
        ]
        sizes = [
            min(self.test_per_class, len(u) - s)
            for u, s in zip(unseen, reserved_counts, strict=True)
        ]
        test = [class_paths[:size] for class_paths, size in zip(unseen, sizes, strict=True)]
        remaining = self.seen
        if not self.protocol.test_directory:
            remaining = [s + u[size:] for s, u, size in zip(self.seen, unseen, sizes, strict=True)]
        remaining = shuffle_within_classes(remaining, seed)
        return (
            [class_paths[:train_count] for class_paths in remaining],
            test,
            [class_paths[train_count:] for class_paths in remaining],
        )

    def _resolve_method(self, name, images):
        if name not in ("dinov2-probe", "resnet18-probe", "scratch"):
            return name
        from benchmarks.accuracy import peers

        if name != "scratch":
            return peers.build_linear_probe(getattr(peers, name.removesuffix("-probe")))
        train = flatten_with_labels(
            [class_paths[: self.protocol.train_per_class] for class_paths in images]
        )
        default_classifier = dsc.ImageClassifier(
            store=self.temp_directory / "empty", progress=False
        )
        # Warm up: the first fit imports and compiles.
        default_classifier.fit(
            *flatten_with_labels([class_paths[:3] for class_paths in images[:2]])
        )
        start = time.process_time()
        default_classifier.fit(*train)
        return peers.ScratchNetwork(SCRATCH_TIME_FACTOR * (time.process_time() - start))


def compute_balanced_accuracy(labels, predicted):
    labels = np.asarray(labels)
    return 100 * pd.Series(labels == np.asarray(predicted)).groupby(labels).mean().mean()


def tabulate_accuracies(predictions):
    """Return balanced accuracies with one column per method and one row per split."""
    groups = predictions.groupby(["split", "method"])
    table = groups.apply(
        lambda rows: compute_balanced_accuracy(rows.label, rows.predicted)
    ).unstack()
    return table[predictions.method.unique()]


def format_accuracies(accuracies):
    """Format the mean over splits, and the standard deviation if there are several."""
    deviation = f" ± {accuracies.std():.1f}" if len(accuracies) > 1 else ""
    return f"{accuracies.mean():.1f}{deviation}"


def run_trial(name, options):
    """Return the `DatasetTrials` of the set `name`, and the table of `options.trial`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        trials = DatasetTrials(name, options, Path(temp_directory))
        return trials, getattr(trials, options.trial)()


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_datasets = ",".join(
        name for name, protocol in PROTOCOLS.items() if protocol.train_per_class
    )
    trials = "methods", "turned", "unlabelled", "recompressed"
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("--sets", default=default_datasets, help=f"of {', '.join(PROTOCOLS)}")
    parser.add_argument("--trial", choices=trials, default="methods")
    parser.add_argument("--methods", default="residual", help="dsc's, and the peers shown above")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--train-per-class", type=int, help="instead of the protocol's")
    parser.add_argument("--test-images", type=int, help="approximate maximum, class-balanced")
    parser.add_argument("--unlabelled-images", type=int, default=1000)
    parser.add_argument("--store", help="to keep the features for another run")
    return parser.parse_args(arguments)


def main():
    options = parse_options()
    for name in options.sets.split(","):
        _, table = run_trial(name, options)
        cells = [f"{title} {format_accuracies(column)}" for title, column in table.items()]
        print(f"{name}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
