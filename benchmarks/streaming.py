"""Run `dsc predict` on a million rows with a 1,000-class model, killed once and resumed.

python -m benchmarks.streaming FOLDER [ROWS]

The images are tiny and the model is cheap, so that the streaming is what is measured. The rows
reach 1,000 files through 1,000 symlinks to their directory. All paths differ, and `predict` caches
no content, so every row is read, decoded and scored.
"""

import csv
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

CLASS_COUNT = 1000
BASELINE_ROW_COUNT = 10_000  # the memory baseline
DSC_COMMAND = (sys.executable, "-m", "dsc")
CHEAP_SETTINGS = ("input=pixels", "size=16", "components=32", "head=distance")


class ResourceUsage(NamedTuple):
    client_mb: float  # peak RSS, sampled from another process
    total_mb: float  # the sum of all the processes' peaks
    core_seconds: float


def create_model_and_images(directory):
    """Train a model, and write one test image per class."""
    rng = np.random.default_rng(0)
    for class_id, pattern in enumerate(rng.integers(40, 216, (CLASS_COUNT, 16, 16))):
        for name in (f"train/{class_id}/a", f"train/{class_id}/b", f"new/{class_id}"):
            (file := directory / f"{name}.pgm").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pattern + rng.integers(-40, 41, (16, 16))).astype("u1")).save(file)
    settings = [argument for setting in CHEAP_SETTINGS for argument in ("--set", setting)]
    train_arguments = [
        "train",
        "train",
        "--out",
        "model",
        "--store",
        "store",
        "--method",
        "pca",
        *settings,
    ]
    subprocess.run([*DSC_COMMAND, *train_arguments], cwd=directory, check=True)


def write_path_table(directory, row_count):
    (directory / "links").mkdir(exist_ok=True)
    with (directory / f"{row_count}.csv").open("w") as table:
        table.write("path\n")
        for link_index in range(row_count // CLASS_COUNT):
            if not (directory / f"links/{link_index}").exists():
                (directory / f"links/{link_index}").symlink_to("../new")
            table.writelines(
                f"links/{link_index}/{class_id}.pgm\n" for class_id in range(CLASS_COUNT)
            )


def measure_prediction(directory, row_count, kill_at_bytes=None, options=()):
    """Run `dsc predict` with `--workers 2`: by default, a short job might start no workers."""
    output_name = f"labels-{row_count}.csv"
    command = [
        *DSC_COMMAND,
        "predict",
        "model",
        f"{row_count}.csv",
        "--out",
        output_name,
        "--workers",
        "2",
        "--force",
        *options,
    ]
    client = psutil.Popen(command, cwd=directory)
    peak_mb, cpu_seconds = {}, {}
    while client.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            for process in (client, *client.children(recursive=True)):
                peak_mb[process] = max(peak_mb.get(process, 0), process.memory_info().rss / 1e6)
                cpu_seconds[process] = sum(process.cpu_times()[:2])
            partial_files = directory.glob(f"{output_name}.*.partial")
            if kill_at_bytes and any(
                partial_file.stat().st_size >= kill_at_bytes for partial_file in partial_files
            ):
                client.kill()
        time.sleep(0.2)
    assert client.returncode == (-signal.SIGKILL if kill_at_bytes else 0)
    assert not psutil.wait_procs(peak_mb, timeout=60)[1], "workers outlived the command"
    return ResourceUsage(peak_mb[client], sum(peak_mb.values()), sum(cpu_seconds.values()))


def verify_predictions(directory, row_count):
    """Assert that all rows are in order and match the baseline run. Return the accuracy."""
    with (directory / f"labels-{BASELINE_ROW_COUNT}.csv").open() as table:
        expected = list(csv.DictReader(table))[:CLASS_COUNT]
    with (directory / f"labels-{row_count}.csv").open() as table:
        for line_number, row in enumerate(csv.DictReader(table), 1):
            link_index, class_id = divmod(line_number - 1, CLASS_COUNT)
            assert row["path"].endswith(f"links/{link_index}/{class_id}.pgm")
            assert row["label"] == expected[class_id]["label"]
            assert abs(float(row["score"]) - float(expected[class_id]["score"])) < 2e-4
    assert line_number == row_count
    return np.mean([row["label"] == str(class_id) for class_id, row in enumerate(expected)])


def main(directory, row_count=1_000_000):
    directory, row_count = Path(directory).absolute(), int(row_count)
    create_model_and_images(directory)
    for table_size in (BASELINE_ROW_COUNT, row_count):
        write_path_table(directory, table_size)
    measure_prediction(directory, BASELINE_ROW_COUNT)  # a first run may compile, which takes memory
    usage_by_run = {
        f"{BASELINE_ROW_COUNT:,} rows": measure_prediction(directory, BASELINE_ROW_COUNT)
    }
    half_output_bytes = (
        (directory / f"labels-{BASELINE_ROW_COUNT}.csv").stat().st_size
        * row_count
        / BASELINE_ROW_COUNT
        / 2
    )
    (directory / f"labels-{row_count}.csv").unlink(missing_ok=True)
    usage_by_run[f"{row_count:,} rows, killed halfway"] = measure_prediction(
        directory, row_count, half_output_bytes
    )
    assert not (directory / f"labels-{row_count}.csv").exists()
    usage_by_run[f"{row_count:,} rows, resumed"] = measure_prediction(directory, row_count)
    print(
        f"All {row_count:,} rows are as expected; "
        f"{verify_predictions(directory, row_count):.1%} have the true class."
    )
    print("\n| Run | Client | All processes | Core-seconds |\n|---|---|---|---|")
    for name, usage in usage_by_run.items():
        print(
            f"| {name} | {usage.client_mb:.0f} MB | {usage.total_mb:.0f} MB | "
            f"{usage.core_seconds:.0f} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
