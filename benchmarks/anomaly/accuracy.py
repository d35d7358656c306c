"""Image and pixel AUROC and false positives: python -m benchmarks.anomaly.accuracy DATA

DATA holds mvtec, mvtec-masks and magnetic-tile. Each set is trained on in three ways: on its good
images, on 4 of them, and with 2% of them replaced by defective test images. Those are then left out
of the test images, for both sides of the difference.
"""

import argparse
import math
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np

import dsc
from benchmarks.anomaly.sets import SETS, list_set
from dsc.anomaly.metrics import compute_auroc, compute_histogram_auroc, count_pixel_scores
from dsc.datasets.defect_masks import find_defect_mask, read_defect_mask
from dsc.datasets.sources import read_source
from dsc.imaging.decoding import FULL_SIZE
from dsc.thread_limits import limit_to_one_thread

PROTOCOLS = ("clean", "few", "contaminated")


def measure_set(arguments, name):
    """Yield a line for each protocol."""
    training, groups, normal, anomalous = list_set(arguments.data, name, arguments.seed)
    training, groups = training[: arguments.training], groups[: arguments.training]
    decode = cache(lambda path: read_source(str(path)).decode_pixels(FULL_SIZE))
    is_anomalous = np.arange(len(normal + anomalous)) >= len(normal)

    def run_detector(paths, groups, with_pixels=False):
        with tempfile.TemporaryDirectory() as store:
            detector = dsc.AnomalyDetector(arguments.method, store=store)
            model = detector.fit([*map(decode, paths)], groups=groups).model_
        scores, counts = [], np.zeros((2, 1))
        for path in normal + anomalous:
            detection = model.detect_anomalies(read_source(decode(path)))
            scores.append(detection.score)
            if with_pixels:
                mask, shape = find_defect_mask(str(path)), detection.size[::-1]
                is_defect = read_defect_mask(mask, shape) if mask else np.zeros(shape, bool)
                counts = counts + count_pixel_scores(detection.compute_map(), is_defect)
        return np.array(scores), model.threshold, compute_histogram_auroc(counts)

    if {"clean", "contaminated"} & set(arguments.protocols):
        has_masks = bool(find_defect_mask(str(anomalous[0])))
        scores, threshold, pixel_auroc = run_detector(training, groups, has_masks)
        yield (
            f"{len(training)} good images: image AUROC {compute_auroc(scores, is_anomalous):.1%}, "
            f"pixel AUROC {f'{pixel_auroc:.1%}' if has_masks else 'unknown'}, "
            f"recall {np.mean(scores[is_anomalous] > threshold):.1%}, "
            f"false positives {np.sum(scores[~is_anomalous] > threshold)} of {len(normal)}"
        )
    if "few" in arguments.protocols:
        few_scores = run_detector(training[:4], groups[:4])[0]
        yield f"4 good images: image AUROC {compute_auroc(few_scores, is_anomalous):.1%}"
    if "contaminated" in arguments.protocols:
        count = math.ceil(0.02 * len(training))
        moved = np.random.default_rng(arguments.seed).choice(len(anomalous), count, replace=False)
        paths = [anomalous[index] for index in moved]
        new_scores = run_detector(paths + training[count:], [*map(str, paths), *groups[count:]])[0]
        kept = np.delete(np.arange(len(scores)), len(normal) + moved)
        before, after = (compute_auroc(s[kept], is_anomalous[kept]) for s in (scores, new_scores))
        yield f"{count} defective among them: image AUROC changes by {100 * (after - before):+.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--training", type=int, help="the most training images; by default all")
    parser.add_argument("--method", default="anomaly")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "A false-positive rate")
    with limit_to_one_thread():
        for name in arguments.sets:
            for line in measure_set(arguments, name):
                print(f"{name}, {line}", flush=True)


if __name__ == "__main__":
    main()
