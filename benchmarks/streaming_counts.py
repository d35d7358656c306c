"""Measure the memory and time of `predict --counts` on a cluster, as the number of images grows.

    python -m benchmarks.streaming_counts DIRECTORY [IMAGE_COUNT]

As in `benchmarks.streaming`, the images are tiny and reached through symlinks. A twentieth of them
are positive. The accumulator alone is also run on a million images' predictions, in this process.
"""

import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
from PIL import Image

import dsc
from benchmarks.markdown_tables import format_table
from benchmarks.streaming import CHEAP_SETTINGS, measure_prediction, write_path_table
from benchmarks.streaming import CLASS_COUNT as FILE_COUNT
from dsc.api.options import RunOptions
from dsc.api.session import open_job
from dsc.pipeline.class_predictor import ClassPredictor
from dsc.pipeline.group_counts import GroupCounter
from dsc.pipeline.prediction import collect_results
from dsc.pipeline.predictor import PredictionBatch

COUNT_OPTIONS = "--counts", "counts.csv", "--group", r"links/(\d)"


def create_model_and_images(directory):
    """Train a two-class model, write the test images, and return the classifier."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(108, 148, (2, 16, 16))

    def draw_images(labels):
        return (patterns[labels] + rng.integers(-100, 101, (len(labels), 16, 16))).astype("u1")

    (directory / "new").mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(draw_images((np.arange(FILE_COUNT) % 20 == 0).astype(int))):
        Image.fromarray(pixels).save(directory / "new" / f"{index}.pgm")
    settings, labels = dict(setting.split("=") for setting in CHEAP_SETTINGS), np.arange(400) % 2
    classifier = dsc.ImageClassifier("pca", settings, store=directory / "store")
    classifier.fit(draw_images(labels), labels).save(directory / "model")
    return classifier


def measure_accumulator(model, paths, image_count):
    """Count the predictions of `paths` repeatedly. Memory excludes SQLite's 2 MB page cache."""
    with open_job(RunOptions()) as job:
        predictions = collect_results(job, ClassPredictor(model, with_scores=True), paths)
    tracemalloc.start()
    counter = GroupCounter(model, with_estimates=True)
    for _ in range(image_count // len(paths)):
        counter.add(PredictionBatch(paths, predictions, []))
    counter.compute_overall_counts()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"run": "accumulator", "images": image_count, "client MB": peak_bytes / 1e6}


def main(directory, image_count=1_000_000):
    directory, rows = Path(directory).absolute(), []
    classifier = create_model_and_images(directory)
    paths = [str(path) for path in sorted(directory.glob("new/*"))]
    classifier.estimate_counts(paths[:30])  # imports the libraries
    for function in (classifier.predict_table, classifier.estimate_counts):
        start = time.perf_counter()
        function(paths)
        seconds = time.perf_counter() - start
        rows.append({"run": function.__name__, "images": len(paths), "seconds": seconds})
    rows += [measure_accumulator(classifier.model_, paths[:250], 10**power) for power in (4, 6)]
    for row_count in (int(image_count) // 10, int(image_count)):
        write_path_table(directory, row_count)
        start = time.perf_counter()
        usage = measure_prediction(directory, row_count, options=COUNT_OPTIONS)
        rows.append(
            {"run": "command, 2 workers", "images": row_count}
            | {"seconds": time.perf_counter() - start, "core-seconds": usage.core_seconds}
            | {"client MB": usage.client_mb, "total MB": usage.total_mb}
        )
    print(format_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
