"""Print the default's mean per-class accuracy on five splits of each set, one set per line.

    PYTHONPATH=CHECKOUT python -P benchmarks/speed/accuracy.py DATA

It uses only the public interface, so that it can compare checkouts after a change made for speed.
The images are each class's last by name, on which the default was not developed. A line ends
with a checksum of the test images, which shows whether two runs had the same splits.
"""

import sys
import tempfile
import zlib
from pathlib import Path

import dsc

IMAGES_PER_CLASS = {  # in total, and in training
    "scene15": (40, 25),
    "corel10": (50, 25),
    "eurosat": (80, 50),
    "malaria": (200, 100),
    "cifar10/test": (100, 50),
    "imagenette/val": (80, 50),
    "kth-tips": (40, 20),
    "yaleb": (20, 10),
    "palmprint": (6, 3),
    "caltech101": (12, 7),
}


def main():
    for name, (image_count, train_count) in IMAGES_PER_CLASS.items():
        paths = [
            path
            for class_directory in sorted(Path(sys.argv[1], name).iterdir())
            for path in sorted(class_directory.iterdir())[-image_count:]
        ]
        labels = [path.parent.name for path in paths]
        with tempfile.TemporaryDirectory() as store:
            results = dsc.evaluate(
                paths, labels, train_per_class=train_count, repeats=5, store=store
            )
        accuracies = 100 * results.splits["balanced_accuracy"]
        checksum = zlib.crc32("".join(sorted(map(str, results.predictions["path"]))).encode())
        print(name, f"{accuracies.mean():.2f}", accuracies.round(2).tolist(), checksum, flush=True)


if __name__ == "__main__":
    main()
