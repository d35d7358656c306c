"""Time and memory of anomaly detection: python -m benchmarks.anomaly.speed DATA --peer PYTHON

PYTHON is the interpreter of an environment with anomalib and OpenVINO. Both detectors train from
the same files, and score frames that are already decoded.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import dsc
from benchmarks.anomaly.sets import MVTEC_SETS, list_set
from benchmarks.markdown_tables import format_table
from dsc.anomaly.metrics import compute_auroc

LARGE_SHAPE, DEFECT_CORNER, DEFECT_SIZE = (3648, 5472), (2301, 4103), 8  # y, x


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def run_command(*arguments):
    """Run dsc. Return its seconds, the peak GB of its largest process, and its JSON."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "dsc", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, json.loads(output)


def compare_with_peer(arguments, scratch):
    training, _, normal, anomalous = list_set(arguments.data, arguments.set)
    test = normal + anomalous
    is_anomalous = (np.arange(len(test)) >= len(normal))[:: arguments.test_step]
    paths = {"training": training[: arguments.training], "test": test[:: arguments.test_step]}
    frames = [cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths["test"]]
    warmup = dsc.AnomalyDetector(settings={"atoms": 16}, store=scratch / "warmup")
    warmup.fit(frames[:2])  # loads the kernels
    detector = dsc.AnomalyDetector(store=scratch / "store")
    training_seconds, _ = time_call(detector.fit, paths["training"])
    timings = [time_call(detector.predict_table, [frame]) for frame in frames]
    detector.save(scratch / "model")
    results = {
        "dsc": {
            "training_seconds": training_seconds,
            "frame_seconds": {"Python": statistics.median(seconds for seconds, _ in timings)},
            "bytes": sum(path.stat().st_size for path in (scratch / "model").rglob("*")),
            "scores": [table.anomaly_score[0] for _, table in timings],
        }
    }
    if arguments.peer:
        command = [arguments.peer, Path(__file__).with_name("patchcore.py")]
        output = subprocess.check_output(command, input=json.dumps(paths, default=str), text=True)
        results["PatchCore"] = json.loads(output.splitlines()[-1])
    return [
        {
            f"{arguments.set}, {len(paths['training'])} good images": f"{name}, {runtime}",
            "Training, s": result["training_seconds"],
            "One frame, ms": 1000 * seconds,
            "Model, MB": result["bytes"] / 1e6,
            "Image AUROC": 100 * compute_auroc(np.array(result["scores"]), is_anomalous),
        }
        for name, result in results.items()
        for runtime, seconds in result["frame_seconds"].items()
    ]


def measure_large_images(arguments, scratch):
    """Train the command on 4 mosaics of good tiles, and find a rust-coloured square in another."""
    rng, paths = np.random.default_rng(0), list_set(arguments.data, "tile").training
    (scratch / "good").mkdir()
    for index in range(5):  # each mosaic has its own tiles
        tiles = [cv2.imread(path) for path in paths[35 * index :][:35]]
        rows = [np.hstack([tiles[i] for i in row]) for row in rng.permutation(35).reshape(5, 7)]
        image = np.vstack(rows)[: LARGE_SHAPE[0], : LARGE_SHAPE[1]]
        cv2.imwrite(scratch / (f"good/{index}.bmp" if index < 4 else "clean.bmp"), image)
    y, x = DEFECT_CORNER
    image[y : y + DEFECT_SIZE, x : x + DEFECT_SIZE] = 40, 70, 140  # blue, green, red
    cv2.imwrite(scratch / "defect.bmp", image)
    model, store = scratch / "large-model", ("--store", scratch / "store")
    runs = {
        "train": run_command(
            "train", scratch / "good", "--method", "anomaly", "--out", model, *store
        ),
        "predict": run_command("predict", model, scratch / "clean.bmp"),
        "predict --maps": run_command(
            "predict", model, scratch / "defect.bmp", "--maps", scratch / "maps"
        ),
    }
    for name, (seconds, gigabytes, output) in runs.items():
        print(
            f"20 megapixels, dsc {name}: {seconds:.1f} s, {gigabytes:.2f} GB",
            output.get("predictions", ""),
        )
    print(f"The defect is at x={x}, y={y}.")
    detector = dsc.load(model)
    for divisor in (4, 2, 1):
        crop = np.ascontiguousarray(
            image[: len(image) // divisor, : image.shape[1] // divisor, ::-1]
        )
        seconds = min(time_call(detector.predict_map, crop)[0] for _ in range(2))
        print(f"predict_map, {crop.size / 3e6:.1f} megapixels: {seconds:.2f} s")


def measure_image_counts(arguments, scratch):
    """Time training on reduced images, beyond the count that the dictionaries use."""
    paths = list_set(arguments.data, "screw").training
    images = [cv2.resize(cv2.imread(path, 0), None, fx=0.25, fy=0.25) for path in paths]
    for count in (100, 200, 300):
        detector = dsc.AnomalyDetector(store=scratch / f"store-{count}")
        print(
            f"fit, {count} images of 256 pixels: {time_call(detector.fit, images[:count])[0]:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", help="without it, only dsc is measured")
    parser.add_argument("--set", choices=MVTEC_SETS, default="hazelnut")
    parser.add_argument("--training", type=int, default=32)
    parser.add_argument("--test-step", type=int, default=1)
    parser.add_argument("--parts", nargs="+", default=["peer", "large", "counts"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if "peer" in arguments.parts:
            print(format_table(compare_with_peer(arguments, Path(directory))), flush=True)
        if "large" in arguments.parts:
            measure_large_images(arguments, Path(directory))
        if "counts" in arguments.parts:
            measure_image_counts(arguments, Path(directory))


if __name__ == "__main__":
    main()
