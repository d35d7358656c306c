"""End-to-end benchmarks: each command runs in a new process, on all cores, with an empty store."""

import json
from functools import partial

import numpy as np
import tifffile
from PIL import Image

from benchmarks.speed.harness import format_speedup
from benchmarks.speed.installs import Installation, run_python

LARGE_SETS = {"Photos": "imagenette/val", "Tiles": "eurosat"}
TRAINING_RUNS = {
    "`dsc train`": Installation.run_train_command,
    "`fit`": Installation.run_fit_method,
}
PREDICTION_RUNS = {
    "`dsc predict`": Installation.run_predict_command,
    "`predict`": Installation.run_predict_method,
}


def _build_timing_cells(seconds_by_name):
    """Return the seconds of "dsc", then each other name's seconds and dsc's speed-up over it."""
    cells = {}
    for name, seconds in seconds_by_name.items():
        cells[name] = seconds
        if name != "dsc":
            cells[f"Speed-up over {name}"] = format_speedup(seconds, seconds_by_name["dsc"])
    return cells


def _measure_min_seconds(commands, round_count=1):
    """Return the minimum seconds of each of the named `commands`, over interleaved rounds."""
    times = [[command().seconds for command in commands.values()] for _ in range(round_count)]
    return dict(zip(commands, np.min(times, axis=0).tolist(), strict=True))


def _bind_installations(inputs, method, *arguments, **options):
    return {
        name: partial(method, installation, *arguments, **options)
        for name, installation in inputs.installations.items()
    }


def _compare_runs(inputs, runs, images, peer_name, run_peer, round_count=1):
    """Yield a row for each of `runs` on `images`, beside the peer's one command."""
    peer_seconds = _measure_min_seconds({peer_name: run_peer}, round_count)
    for name, method in runs.items():
        seconds = _measure_min_seconds(_bind_installations(inputs, method, images), round_count)
        yield {"Run": name} | _build_timing_cells(seconds | peer_seconds)


def measure_first_run(inputs):
    """Seconds for `dsc train` on 24 photos after an install, and once the kernels are compiled."""
    commands = _bind_installations(
        inputs,
        Installation.run_train_command,
        inputs.create_small_subset(),
        rerun_if_compiled=False,
    )
    for name in ("First", "Second"):
        yield {"Run": name} | _build_timing_cells(_measure_min_seconds(commands))


def measure_large_jobs(inputs):
    """Seconds to train the default on 1,000 images, and to predict 2,000 others."""
    run_peer = partial(run_python, "-m", "benchmarks.mobilenet")
    peer_model = inputs.temp_directory / "mobilenet.npz"
    run_peer("train", inputs.create_small_subset(), peer_model)  # downloads and converts
    image_count = inputs.select_size(1000, 30)
    for name, directory in LARGE_SETS.items():
        train_images = inputs.create_subset(directory, image_count)
        test_images = inputs.create_subset(directory, 2 * image_count, excluded=train_images)
        for runs, images, peer_arguments in (
            (TRAINING_RUNS, train_images, ("train", train_images, peer_model)),
            (PREDICTION_RUNS, test_images, ("predict", peer_model, test_images)),
        ):
            for row in _compare_runs(
                inputs, runs, images, "MobileNetV4", partial(run_peer, *peer_arguments)
            ):
                yield {"Images": name} | row


def measure_small_jobs(inputs):
    """Seconds on 24 photos of two classes, the minimum of two runs."""
    images, peer_model = inputs.create_small_subset(), inputs.temp_directory / "scspm.npz"
    for runs, action in ((TRAINING_RUNS, "train"), (PREDICTION_RUNS, "predict")):
        run_peer = partial(inputs.run_peer_pipeline, action, images, peer_model)
        yield from _compare_runs(inputs, runs, images, "SPAMS", run_peer, inputs.select_size(2, 1))


def measure_scene15(inputs):
    """Seconds for `dsc evaluate` on one split of Scene-15, and the mean per-class accuracy."""
    images = inputs.create_subset("scene15", inputs.select_size(4485, 45))
    train_per_class = inputs.select_size(100, 2)
    options = "--train-per-class", train_per_class, "--repeats", 1, "--json"
    peer_run = inputs.run_peer_pipeline("evaluate", images, train_per_class)
    for method in ("residual", "scspm"):
        seconds, accuracies = {}, {}
        for name, installation in inputs.installations.items():
            run = partial(installation.run_command, "evaluate", rerun_if_compiled=False)
            # Compile on a few images, so that the long run need not be repeated.
            few_images = inputs.create_subset("scene15", 12, class_count=2)
            run(few_images, "--train-per-class", 4, "--repeats", 1, "--method", method)
            seconds[name], stdout = run(images, *options, "--method", method)
            accuracies[name] = json.loads(stdout)["results"][0]["balanced_accuracy"]["mean"]
        seconds["SPAMS"], accuracies["SPAMS"] = peer_run.seconds, float(peer_run.stdout.split()[-1])
        yield (
            {"Method": f"`{method}`"}
            | _build_timing_cells(seconds)
            | {f"Accuracy of {name}": 100 * accuracy for name, accuracy in accuracies.items()}
        )


def measure_bands(inputs):
    """Seconds on 1,000 TIFF tiles of 64 × 64 pixels and 16 bits, by their number of bands."""
    tiles = inputs.create_subset("eurosat", inputs.select_size(1000, 30))
    installation, columns = inputs.installations["dsc"], []
    for band_count in (3, 13):
        stacks = _write_band_stacks(tiles, band_count, inputs.temp_directory / f"{band_count}")
        commands = {
            "`dsc train`": partial(installation.run_train_command, stacks),
            "`dsc predict`": partial(installation.run_predict_command, stacks),
        }
        columns.append(_measure_min_seconds(commands))
    for name in commands:
        three, thirteen = (column[name] for column in columns)
        ratio = format_speedup(thirteen, three)
        yield {"Run": name, "3 bands": three, "13 bands": thirteen, "Ratio": ratio}


def _write_band_stacks(tiles, band_count, directory):
    """Write each tile's bands, followed by those of the next tiles so that all are distinct."""
    paths = sorted(tiles.glob("*/*"))
    pixels = np.array([Image.open(path) for path in paths], np.uint16) * 11
    for index, path in enumerate(paths):
        bands = np.dstack(pixels.take(range(index, index + 5), axis=0, mode="wrap"))
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            directory / path.parent.name / f"{index}.tif",
            bands[..., :band_count],
            photometric="minisblack",
            planarconfig="contig",
        )
    return directory
