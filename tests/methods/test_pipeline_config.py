import subprocess
import sys

import pytest

import dsc
from dsc.label_noise.repairs import REPAIRS
from dsc.methods.catalog import METHODS
from dsc.methods.pipeline_config import PipelineConfig, get_method_bindings
from dsc.pipeline.evaluation.grid import LabelNoise, build_variants
from dsc.pipeline.evaluation.splits import SplitSpec
from tests.helpers import run_dsc


@pytest.mark.parametrize("name", [*METHODS, *REPAIRS])
def test_methods_command_describes_every_setting(name):
    bindings = (
        get_method_bindings("aligned", name) if name in REPAIRS else get_method_bindings(name)
    )
    bindings = [
        binding for binding in bindings.values() if name in METHODS or binding.path[0] == "repair"
    ]
    output = " ".join(run_dsc("methods", name).stdout.split())
    assert bindings
    for _, setting, _ in bindings:
        assert len(setting.description) > 10 and setting.description.split()[-1] in output


@pytest.mark.parametrize(
    "method", [name for name in METHODS if "dinov2" not in name and "pretrained" not in name]
)
@pytest.mark.parametrize("repair", ["none", "sipb", "rgc"])
def test_config_round_trips_through_its_settings(method, repair):
    config = PipelineConfig.from_settings(method, repair=repair)
    rebuilt = PipelineConfig.from_settings(method, config.settings, repair)
    assert (rebuilt.features, rebuilt.repair) == (config.features, config.repair)
    assert repr(rebuilt.classifier) == repr(config.classifier)


@pytest.mark.parametrize("name", ["lambda", "lam", "LAMBDA", "coder.lam"])
def test_setting_accepts_field_name_and_alias(name):
    config = PipelineConfig.from_settings("scspm", {name: "0.5"})
    assert config.features.channels[0].coder.lam == config.settings["lambda"] == 0.5


def test_beta_aliases_graph_or_ridge_weight():
    coders = [
        PipelineConfig.from_settings(m, {"beta": 0.7}).features.channels[0].coder
        for m in ("lscspm", "endl")
    ]
    assert [(coder.graph, coder.ridge) for coder in coders] == [(0.7, 0), (0, 0.7)]


def test_repair_settings_are_configurable():
    assert PipelineConfig.from_settings(None, {"passes": "2"}, "trust").repair.passes == 2
    for settings in ({"q": 0.4, "te": 7}, {"share": 0.4, "votes": 7}):
        sipb = PipelineConfig.from_settings(None, settings, "sipb").repair
        assert (sipb.share, sipb.votes) == (0.4, 7)
    rgc = PipelineConfig.from_settings(None, {"neighbours": 3, "reach": 0.5}, "rgc").repair
    assert (rgc.neighbours, rgc.reach) == (3, 0.5)


def test_duplicate_setting_names_do_not_collide():
    config = PipelineConfig.from_settings("llc", {"neighbours": 7, "repair.neighbours": 3}, "rgc")
    assert (config.features.channels[0].coder.neighbours, config.repair.neighbours) == (7, 3)
    config = PipelineConfig.from_settings("rss", {"share": 0.5, "q": 0.4}, "sipb")
    assert (config.classifier.share, config.repair.share) == (0.5, 0.4)


def test_none_keyword_is_preserved_in_settings():
    config = PipelineConfig.from_settings("nllsc", {"neighbours": "all"})
    assert config.settings["neighbours"] == "all"
    assert config.features.channels[0].coder.neighbours is None


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("llc", {"lambda": 1}, "Unknown setting of llc"),
        ("llc", {"neighbours": "all"}, "at most 128 neighbours"),
        ("scspm", {"step": 2, "side": 1000}, "50,000 patches"),
        ("scspm", {"atoms": 8192, "levels": "8+8"}, "1,000,000"),
        ("m-ksr", {"bias": -1}, "slope"),
        ("src", {"atoms": 5}, "Unknown setting"),
        ("grr", {"energy": 2}, "energy must be"),
    ],
)
def test_invalid_settings_are_rejected(method, settings, message):
    with pytest.raises(dsc.InputError, match=message):
        PipelineConfig.from_settings(method, settings)


def test_default_config_does_not_import_sklearn():
    script = (
        "import sys, dsc.methods.pipeline_config as r; r.PipelineConfig.from_settings(); "
        "print('sklearn' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_setting_name_resolves_consistently_across_grid_entries():
    def get_neighbour_counts(settings, grid):
        methods = {name: name for name in ("llc", "scspm")}
        grid_entries = build_variants(methods, settings, grid, ["rgc"], [LabelNoise()], SplitSpec())
        configs = [entry.config for entry in grid_entries]
        return [
            (config.features.channels[0].coder.neighbours, config.repair.neighbours)
            for config in configs
        ]

    assert get_neighbour_counts({"neighbours": 7}, {}) == [(7, 5), (None, 5)]
    assert get_neighbour_counts({}, {"repair.neighbours": [3]}) == [(5, 3), (None, 3)]
