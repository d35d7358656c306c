"""The tutorial and the labelling how-to run, with synthetic tiles instead of the download."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.helpers import CLASS_NAMES, generate_texture, run_dsc
from tests.labelling.servers import label_screen, start_server

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def write_tiles(directory):
    rng = np.random.default_rng(0)
    for class_index, name in enumerate(CLASS_NAMES):
        (directory / name).mkdir(parents=True)
        for image_number in range(1, 109):
            Image.fromarray(generate_texture(class_index, rng)).save(
                directory / name / f"{name}_{image_number}.jpg"
            )


def get_true_label(path):
    return Path(path).name.partition("_")[0]


def run_examples(page_name):
    """Run a page's code blocks, with one screen of true labels for `dsc label`."""
    text, namespace = (DOCS_DIRECTORY / page_name).read_text(), {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(block, namespace)
            continue
        for arguments in (shlex.split(line)[1:] for line in block.splitlines()):
            match arguments:
                case ["download", "eurosat", "--out", "data"]:
                    write_tiles(Path("data/EuroSAT_RGB"))
                case ["label", images, "--out", output_path]:
                    with start_server(images, output_path) as url:
                        label_screen(url, get_true_label)
                case _:
                    run_dsc(*arguments)
    for report_name in re.findall(r"`(\w+\.html)`", text):
        assert Path(report_name).exists()
    return namespace


@pytest.mark.filterwarnings("ignore:Only 12 distinct")
def test_tutorial_goes_from_no_labels_to_a_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("tutorial.md")
    cleaned, new = pd.read_csv("cleaned.csv"), pd.read_csv("new.csv")
    assert len(cleaned) == 24 and cleaned.suggested.equals(cleaned.path.map(get_true_label))
    assert pd.read_csv("predictions.csv").label.equals(new.label)
    assert pd.read_csv("tiles.csv").label[: len(new)].equals(new.label)

    Path("labels.csv").unlink()
    selected = run_examples("labelling.md")["selected"]
    labelled = pd.read_csv("labels.csv")
    assert selected.path.tolist() == pd.read_csv("next.csv").path.tolist()
    assert sorted([*selected.path, *labelled.path]) == sorted(map(str, tmp_path.glob("pool/*")))
