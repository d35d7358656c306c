"""The bounds that docs/train.md states for results on different processors."""

import csv
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from dsc._native.jit import has_cpu_feature
from dsc.cli.commands.demo import write_digits

pytestmark = pytest.mark.skipif(not has_cpu_feature("avx2"), reason="needs AVX2")

ROOT = Path(__file__).parents[2]
CLASS_COUNT = 10
ENVIRONMENTS = {
    "native": {},
    "generic": {"NUMBA_CPU_NAME": "generic", "OPENBLAS_CORETYPE": "Nehalem"},
}


class Predictions(NamedTuple):
    probabilities: np.ndarray  # (image, class)
    unfamiliar: np.ndarray  # (image,)


def run_dsc(processor, *arguments):
    command = [sys.executable, "-m", "dsc", *map(str, arguments)]
    environment = os.environ | ENVIRONMENTS[processor]
    return subprocess.check_output(command, env=environment, cwd=ROOT, text=True)


def train_model(digits, processor, seed):
    """Train with a separate cache, so that no result of another processor is reused."""
    model, store = digits / f"model-{processor}-{seed}", digits / f"store-{processor}-{seed}"
    run_dsc(processor, "train", digits / "train", "--out", model, "--store", store, "--seed", seed)
    return model


def predict_digits(model, processor):
    output = run_dsc(processor, "predict", model, model.parent / "test", "--top", CLASS_COUNT)
    _, *rows = csv.reader(output.splitlines())
    scores = [sorted(zip(row[1:-1:2], row[2:-1:2], strict=True)) for row in rows]
    probabilities = np.array([[float(score) for _, score in pairs] for pairs in scores])
    return Predictions(probabilities, np.array([row[-1] == "true" for row in rows]))


def compute_differences(first, second):
    """Compute the maximum absolute difference among each image's class probabilities."""
    return np.abs(first.probabilities - second.probabilities).max(axis=1)


def compute_label_agreement(first, second):
    return np.mean(first.probabilities.argmax(axis=1) == second.probabilities.argmax(axis=1))


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    write_digits(directory := tmp_path_factory.mktemp("digits"))
    return directory


@pytest.fixture(scope="module")
def native_model(digits):
    return train_model(digits, "native", seed=0)


@pytest.fixture(scope="module")
def expected(native_model):
    return predict_digits(native_model, "native")


def test_model_predicts_within_tolerance_on_another_processor(native_model, expected):
    actual = predict_digits(native_model, "generic")
    same_flag = actual.unfamiliar == expected.unfamiliar
    assert same_flag.mean() >= 0.99
    assert compute_differences(actual, expected)[same_flag].max() <= 0.01
    assert compute_label_agreement(actual, expected) >= 0.99


def test_training_on_another_processor_differs_less_than_another_seed(digits, expected):
    other_processor = predict_digits(train_model(digits, "generic", seed=0), "generic")
    other_seed = predict_digits(train_model(digits, "native", seed=1), "native")
    assert (
        compute_differences(other_processor, expected).mean()
        < compute_differences(other_seed, expected).mean()
    )
    assert compute_label_agreement(other_processor, expected) >= 0.97
