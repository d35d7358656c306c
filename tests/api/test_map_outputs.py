"""Maps get distinct paths and never replace an input, and outputs are named for their format."""

import os

import pytest

from dsc.api.map_outputs import plan_map_outputs
from dsc.api.options import PredictOptions
from dsc.errors import InputError
from tests.helpers import run_dsc


def plan_maps(sources, paths, maps="maps", force=False):
    options = PredictOptions(model="model", sources=sources, maps=maps, force=force)
    urls = plan_map_outputs(options, [p if "://" in p else os.path.abspath(p) for p in paths])
    return [os.path.relpath(url, maps) for url in urls]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("sources", "paths", "expected"),
    [
        (["in"], ["in/x/a.png"], ["x/a.tif"]),
        (["in/a.b.png"], ["in/a.b.png"], ["a.b.tif"]),
        (["x", "y"], ["x/a.png", "y/a.png"], ["x/a.tif", "y/a.tif"]),
        (["in"], ["in/a.png", "in/A.jpg", "in/b.tif"], ["a.png.tif", "A.jpg.tif", "b.tif"]),
        (["in"], ["in/scene_{1|2}.tif", "in/x/{r|g}.tif"], ["scene.tif", "x/image.tif"]),
        (["list.csv"], ["memory://user:key@host/x/../a.png?token=1"], ["a.tif"]),
    ],
)
def test_map_paths(sources, paths, expected):
    assert plan_maps(sources, paths) == expected


def test_force_replaces_a_foreign_file_but_no_input(tmp_path):
    for name in ("in/a.tif", "maps/a.tif"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("in")
    with pytest.raises(InputError, match="add --force"):
        plan_maps(["in"], ["in/a.tif"])
    assert plan_maps(["in"], ["in/a.tif"], force=True) == ["a.tif"]
    with pytest.raises(InputError, match="would replace an input"):
        plan_maps(["in"], ["in/a.tif"], "link", force=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict model images --out map.TIF", "--maps DIRECTORY"),
        ("predict model images --report report.pdf", "--report writes an HTML page"),
        ("train images --out model.onnx", "--out writes a directory"),
        ("evaluate images --out results.xlsx", "--out writes a CSV file"),
        ("clean images --out labels.json", "--out writes a CSV file"),
        ("features model images --out features.npy", "ends in .zarr"),
    ],
)
def test_output_named_for_another_format_is_refused(arguments, message):
    assert message in " ".join(run_dsc(*arguments.split(), status=2).stderr.split())
