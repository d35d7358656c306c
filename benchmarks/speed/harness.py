"""Timing, printing, and the inputs that several parts share."""

import pickle
import platform
import re
import shutil
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
from llvmlite.binding import get_host_cpu_name
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.speed.installs import Installation, run_python
from dsc._native.jit import has_cpu_feature
from dsc.features.coding.dictionary import learn_dictionary
from dsc.features.coding.pca import normalize_rows
from dsc.features.descriptors.patches import convert_to_grey, dequantize_descriptors
from dsc.features.descriptors.sift import Sift
from dsc.imaging.decoding import decode_image
from dsc.methods.pipeline_config import PipelineConfig
from dsc.runtime.threads import count_usable_cores

SIFT, PIXELS = "SIFT", "pixels"  # nothing was tuned on the second
_PEERS_SCRIPT = Path(__file__).with_name("peers.py")


def time_interleaved(*functions, budget_seconds=4.0):
    """Return each function's (minimum seconds, result) over 2 to 5 runs, within the budget.

    Runs are interleaved, so that transient machine load affects all functions alike.
    """
    times, results = [], []
    while len(times) < 2 or (len(times) < 5 and np.sum(times) < budget_seconds):
        times.append([])
        results.clear()
        for function in functions:
            start = time.perf_counter()
            results.append(function())
            times[-1].append(time.perf_counter() - start)
    return list(zip(np.min(times, axis=0).tolist(), results, strict=True))


def format_speedup(baseline_seconds, seconds):
    return f"{baseline_seconds / seconds:.1f}×"


def describe_hardware():
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    extensions = ", ".join(filter(has_cpu_feature, ("avx2", "avx512f", "avx512vnni")))
    processor = match[1] if match else platform.machine()
    return f"{processor} ({get_host_cpu_name()}; {extensions}), {count_usable_cores()} cores"


def create_coder(method, **settings):
    return PipelineConfig.from_settings(method, settings).features.channels[0].coder


def _extract_pixel_patches(image):
    """Return centred, L2-normalized 9 × 9 patches: unlike SIFT, signed and of length 81."""
    windows = sliding_window_view(convert_to_grey(image), (9, 9))[::4, ::4].reshape(-1, 81)
    return normalize_rows((windows - windows.mean(axis=1, keepdims=True)).astype(np.float32))


class BenchmarkInputs:
    """The data and programs that the parts share. `is_smoke_test` shrinks the data."""

    def __init__(self, data_directory, baseline_checkout, peer_python, is_smoke_test):
        self.data_directory = data_directory.resolve()
        self.temp_directory = Path(tempfile.mkdtemp(prefix="dsc-speed-"))
        self._peer_python, self._is_smoke_test = peer_python, is_smoke_test
        checkouts = {"dsc": Path(__file__).parents[2], "baseline": baseline_checkout}
        self.installations = {
            name: Installation(checkout, self.temp_directory / name)
            for name, checkout in checkouts.items()
            if checkout
        }
        self.get_codebook = cache(self._learn_codebook)
        self.get_descriptors = cache(self._compute_descriptors)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.temp_directory)

    def select_size(self, full_size, smoke_test_size):
        return smoke_test_size if self._is_smoke_test else full_size

    def run_peer_pipeline(self, action, *arguments):
        command = "-P", _PEERS_SCRIPT, action, count_usable_cores(), *arguments
        return run_python(*command, executable=self._peer_python)

    def time_peer(self, function_name, *arguments, run_count=3):
        """Return the minimum seconds and the result of a function of `peers`, on one thread."""
        output = subprocess.check_output(
            [self._peer_python, "-P", _PEERS_SCRIPT, "time"],
            input=pickle.dumps((function_name, arguments, run_count)),
        )
        return pickle.loads(output)

    def create_small_subset(self):
        return self.create_subset("imagenette/val", 24, class_count=2)

    def create_subset(self, name, image_count, class_count=None, excluded=None):
        """Copy evenly spaced images of the first `class_count` classes to a directory.

        Images in the subset `excluded` are not candidates.
        """
        directory = self.temp_directory / f"{name.replace('/', '-')}-{image_count}"
        if not directory.exists():
            paths = sorted(
                path
                for class_directory in sorted((self.data_directory / name).iterdir())[:class_count]
                for path in class_directory.iterdir()
                if not (excluded and (excluded / class_directory.name / path.name).exists())
            )
            for index in range(image_count):
                path = paths[index * len(paths) // image_count]
                (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, directory / path.parent.name)
        return directory

    def sample_paths(self, name, image_count):
        paths = sorted((self.data_directory / name).glob("*/*"))
        return [paths[index * len(paths) // image_count] for index in range(image_count)]

    def load_images(self, name, image_count, max_size=300):
        return [
            decode_image(path.read_bytes(), max_size)
            for path in self.sample_paths(name, image_count)
        ]

    def _compute_descriptors(self, descriptor_type=SIFT):
        """Return 100,000 templates and 8,000 descriptors of other images, both shuffled."""
        if descriptor_type == SIFT:
            descriptor_arrays = [
                dequantize_descriptors(Sift()(image).values)
                for image in self.load_images("corel10", 200)
            ]
        else:
            descriptor_arrays = list(
                map(_extract_pixel_patches, self.load_images("palmprint", 200))
            )
        rng = np.random.default_rng(0)
        held_out, templates = (
            descriptor_arrays[::5],
            [d for i, d in enumerate(descriptor_arrays) if i % 5],
        )
        return (
            rng.permutation(np.concatenate(templates))[: self.select_size(100_000, 4000)],
            rng.permutation(np.concatenate(held_out))[: self.select_size(8000, 400)],
        )

    def _learn_codebook(self, coder, descriptor_type=SIFT):
        return learn_dictionary(
            coder, self.get_descriptors(descriptor_type)[0][: max(32_768, 10 * coder.atoms)], 3, 0
        )[0]
