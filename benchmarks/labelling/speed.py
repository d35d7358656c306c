"""Time the screens of `dsc label`, and `dsc select`.

python -m benchmarks.labelling.speed DIRECTORY [--sizes 10000 100000]

DIRECTORY has class directories of real images. The command starts on each size with an empty store,
and is timed while it is still coding. A larger pool than DIRECTORY repeats its images through
symbolic links. For the screens of a fully coded pool, real embeddings are repeated with noise.
"""

import argparse
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import dsc
from benchmarks.markdown_tables import format_table
from dsc.datasets.manifest import Manifest
from dsc.features.coding.pca import normalize_rows
from dsc.labelling.label_file import LabelFile
from dsc.labelling.server import serve_session
from dsc.labelling.session import LabellingSession
from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.active_learning import run_pool_coding
from dsc.pipeline.stages.pool import ImagePool
from dsc.runtime.job import Job
from tests.labelling.servers import label_screen, post_json

SCREEN_COUNT = 20
SELECT_POOL_SIZE = 2000


def link_images(paths, directory, image_count):
    """Fill `directory` with links whose names start with the class, and return their paths."""
    directory.mkdir()
    links = []
    for index, path in enumerate(islice(cycle(paths), image_count)):
        links.append(directory / f"{path.parent.name}-{index}{path.suffix}")
        links[-1].symlink_to(path)
    return list(map(str, links))


def measure_seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def time_screens(url):
    """Return the median and the maximum time to get a screen and save its labels, as text."""
    seconds = [
        measure_seconds(label_screen, url, lambda path: Path(path).name.rpartition("-")[0])
        for _ in range(SCREEN_COUNT)
    ]
    return f"{median(seconds):.2f} ({max(seconds):.2f})"


def time_command(directory):
    outputs = "--out", f"{directory}.csv", "--store", f"{directory}.store"
    command = [sys.executable, "-m", "dsc", "label", directory, *outputs, "--no-browser"]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            while not post_json(f"{url}screen", postponedRows=[])["cards"]:
                time.sleep(0.2)
            first_seconds = time.perf_counter() - start
            while (status := post_json(f"{url}status", paths=[]))["isCoding"] and status[
                "readyCount"
            ] < 1000:
                time.sleep(0.2)
            return {"First screen, s": first_seconds, "Next, while coding": time_screens(url)}
        finally:
            process.terminate()


def time_coded_pool(links, embeddings, csv_path):
    """`embeddings` are those of the first links, of which the others are repeats."""
    pool, rng = ImagePool(Manifest(links), [], 0), np.random.default_rng(0)
    repeated = embeddings[pool.positions % len(embeddings)]
    pool.embeddings = normalize_rows(
        repeated + 0.02 * rng.standard_normal(repeated.shape, np.float32)
    )
    pool.first_copies, pool.is_ready = np.arange(len(links)), True
    with serve_session(LabellingSession(pool, LabelFile(csv_path)), "") as url:
        return {"Next, all coded": time_screens(url)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    options, rows = parser.parse_args(), []
    paths = np.random.default_rng(0).permutation(sorted(options.directory.absolute().glob("*/*")))
    sample = paths[: min(SELECT_POOL_SIZE, *options.sizes)]
    with TemporaryDirectory() as temporary_name:
        root, store = Path(temporary_name), f"{temporary_name}/store"
        for size in options.sizes:
            link_images(paths, root / str(size), size)
            print(format_table([{"Images": size} | time_command(root / str(size))]), flush=True)
        links = link_images(sample, root / "sample", len(sample))
        command = [sys.executable, "-m", "dsc", "select", root / "sample", "--store", store]
        for state in ("empty", "full"):
            seconds = measure_seconds(subprocess.run, command, capture_output=True, check=True)
            print(f"dsc select, {len(links):,} images, {state} store: {seconds:.1f} s")
        seconds = measure_seconds(dsc.select_images, root / "sample", store=store)
        print(f"dsc.select_images, full store: {seconds:.1f} s\n")
        pool = ImagePool(Manifest(links), [], 0)
        with Job(store) as job:
            run_pool_coding(job, PipelineConfig.from_settings(), pool)
        embeddings = pool.embeddings[np.argsort(pool.positions)]
        for size in options.sizes:
            repeats = [
                f"{path.parent.name}-{index}"
                for index, path in enumerate(islice(cycle(sample), size))
            ]
            rows.append(
                {"Images": size}
                | time_coded_pool(repeats, embeddings, str(root / f"coded-{size}.csv"))
            )
    print(format_table(rows))


if __name__ == "__main__":
    main()
