"""The CLI with closed standard streams, limited address space, or non-UTF-8 file names."""

import csv
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.helpers import run_dsc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and names")


@pytest.fixture(scope="module")
def model(textures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    run_dsc("train", textures, "--out", directory, "--set", "atoms=8")
    return directory


def run_in_shell(template, *arguments):
    command = shlex.join([sys.executable, "-m", "dsc", *map(str, arguments)])
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    script = ["sh", "-c", template.format(command)]
    return subprocess.run(script, capture_output=True, text=True, timeout=300, env=environment)


def test_commands_run_with_closed_standard_streams(model, textures, tmp_path):
    output_path = tmp_path / "out.csv"
    assert (
        run_in_shell("exec {} >&- <&-", "predict", model, textures, "--out", output_path).returncode
        == 0
    )
    assert (
        run_in_shell("exec {} 2>&-", "predict", model, textures).stdout == output_path.read_text()
    )
    failed_result = run_in_shell("exec {} 2>&-", "inspect", tmp_path / "absent")
    assert (failed_result.returncode, failed_result.stdout) == (2, "")


def test_predict_runs_in_1_gb_address_space_and_rejects_less(model, textures):
    result = run_in_shell("ulimit -v 1000000; exec {}", "predict", model, textures)
    assert result.stdout == run_dsc("predict", model, textures).stdout, result.stderr
    result = run_in_shell("ulimit -v 500000; exec {}", "predict", model, textures)
    assert result.returncode == 2 and "ulimit -v" in result.stderr


def test_non_utf8_names_survive_clean_and_train(textures, tmp_path):
    images = shutil.copytree(textures, tmp_path / os.fsdecode(b"set\xff"))
    (images / "down").rename(images / os.fsdecode(b"d\xe9j\xe0"))
    min(images.glob("across/*")).rename(images / "across" / os.fsdecode(b"caf\xe9.png"))
    table, fast_options = tmp_path / "labels.csv", ("--set", "atoms=8")
    run_dsc("clean", images, "--out", table, *fast_options)
    with table.open(encoding="utf-8") as rows:
        assert len({row["given"] for row in csv.DictReader(rows)}) == 3
    summary = run_dsc("train", table, "--out", tmp_path / "model", *fast_options, "--json").json
    assert (summary["images"], summary["skipped"]) == (36, [])
