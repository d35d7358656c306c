import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dsc
from dsc.errors import InputError
from dsc.features.descriptors.pretrained import Dinov2, NetworkEmbedding, NetworkLayer
from dsc.features.networks import network as network_module
from dsc.features.networks import sources
from dsc.features.networks.layouts import convert_to_patch_rows
from dsc.features.networks.network import Network
from tests.helpers import (
    SMALL_SETTINGS,
    generate_texture,
    list_paths_and_labels,
    run_dsc,
    write_textures,
)
from tests.networks import write_convolutional_network, write_transformer


@pytest.fixture(scope="module")
def transformer_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transformer")
    write_transformer(directory)
    return str(directory)


@pytest.fixture(scope="module")
def joined_classifier(transformer_directory, textures):
    settings = {"model": transformer_directory, "atoms": 16}
    return dsc.ImageClassifier("residual+pretrained", settings).fit(textures)


@pytest.fixture
def segment_indices(monkeypatch):
    """The index of each segment that any network runs."""
    session_class, indices = pytest.importorskip("dsc.features.networks.runtime").Session, []
    run_segment = session_class.run_segment

    def record_segment(session, tensors):
        indices.append(len(tensors) - 1)
        return run_segment(session, tensors)

    monkeypatch.setattr(session_class, "run_segment", record_segment)
    return indices


def generate_image(seed, size=224):
    return np.random.default_rng(seed).integers(256, size=(size, size, 3), dtype=np.uint8)


def convert_to_tensor(image, mean, std):
    import torch

    return torch.tensor(((image / 255 - mean) / std).transpose(2, 0, 1)[None]).float()


def normalize(values):
    values = values.detach().numpy()
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def clear_sessions(monkeypatch):
    """Simulate a new process."""
    monkeypatch.setattr(network_module, "_idle_sessions", {})


def test_transformer_outputs_match_pytorch(tmp_path):
    module, image = write_transformer(tmp_path), generate_image(0)
    pixels = convert_to_tensor(image, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    output = module(pixels, output_hidden_states=True)
    tokens = output.last_hidden_state[0]
    expected = np.ravel([normalize(tokens[0]), normalize(tokens[1:].mean(0))])
    network = Network.from_source(str(tmp_path))
    assert network.layer_shapes == ((256, 32), (256, 32))
    np.testing.assert_allclose(NetworkEmbedding(network)(image), expected, atol=0.01)
    format_1 = Dinov2(network.name, network.digest[:16], width=32)
    np.testing.assert_allclose(format_1(image), expected, atol=1e-5)
    for index, hidden_state in enumerate(output.hidden_states[1:]):
        values = NetworkLayer(replace(network, bfloat16=False), index)(image).values
        np.testing.assert_allclose(values, normalize(hidden_state[0, 1:]), atol=1e-5)


def test_timm_outputs_match_pytorch(tmp_path):
    module, image = write_convolutional_network(tmp_path), generate_image(0, 64)
    pixels = convert_to_tensor(image, module.pretrained_cfg["mean"], module.pretrained_cfg["std"])
    feature_map, stages = module.forward_intermediates(pixels)
    network = Network.from_source(str(tmp_path), 64)
    expected = np.tile(normalize(feature_map[0].mean((1, 2))), 2)
    np.testing.assert_allclose(NetworkEmbedding(network)(image), expected, atol=1e-4)
    for index, stage in enumerate(stages[-4:]):
        values, positions = NetworkLayer(network, index)(image)
        y, x = (positions * stage.shape[-1]).astype(int).T
        assert len(values) == (16 >> index) ** 2
        np.testing.assert_allclose(values, normalize(stage[0][:, y, x].T), atol=1e-4)


def test_all_layouts_give_the_same_patch_rows():
    channels_last = np.arange(48).reshape(1, 4, 4, 3)
    expected = channels_last.reshape(16, 3)
    tokens = np.vstack([np.zeros((5, 3)), expected])[None]  # a class token and four registers
    for feature_map in (channels_last, channels_last.transpose(0, 3, 1, 2), tokens):
        np.testing.assert_array_equal(convert_to_patch_rows(feature_map), expected)


def test_outputs_do_not_depend_on_threads(transformer_directory):
    embedding = NetworkEmbedding(Network.from_source(transformer_directory))
    images = [generate_image(seed) for seed in range(12)]
    with ThreadPoolExecutor(3) as executor:
        np.testing.assert_array_equal(
            list(executor.map(embedding, images)), embedding.batch(images)
        )


def test_joined_model_round_trips_with_one_pass_per_image(
    joined_classifier, textures, tmp_path, segment_indices
):
    joined_classifier.save(tmp_path / "model")
    loaded = dsc.load(tmp_path / "model")
    images = [generate_image(seed, 50) for seed in range(100, 120)]
    features = loaded.model_.extractor.extract_batch(images)
    assert sorted(segment_indices) == [0] * 20 + [1] * 20 + [2] * 20
    np.testing.assert_array_equal(
        features, joined_classifier.model_.extractor.extract_batch(images)
    )
    paths, labels = list_paths_and_labels(textures)
    assert list(loaded.predict(paths)) == labels
    output = run_dsc("inspect", tmp_path / "model").stdout
    assert "pooled output" in output and "layer 2" in output and "texture means" in output


def test_layers_after_the_last_weighted_one_are_not_computed(joined_classifier, segment_indices):
    model = joined_classifier.model_
    blocks = model.extractor.spec.parts
    is_weighted = [block.name.startswith("pretrained layer 1") for block in blocks]
    weights = np.repeat(is_weighted, [block.length for block in blocks])[:, None] * np.ones(3)
    model = replace(model, scorer=replace(model.scorer, weights=weights), ood_detector=None)
    model.extract_features([generate_image(200)])
    assert segment_indices == [0]


def test_training_samples_descriptors_from_few_images(
    transformer_directory, tmp_path, segment_indices
):
    images = write_textures(tmp_path / "images", images_per_class=20, seed=1)
    dsc.ImageClassifier("pretrained", {"model": transformer_directory}).fit(images)
    assert 60 <= segment_indices.count(0) <= 60 + 32 + 3  # the estimates describe blank images


@pytest.mark.parametrize("method", ["llc", "eh-nlsc"])
def test_papers_coders_pool_a_layer(method, transformer_directory, textures, tmp_path):
    settings = SMALL_SETTINGS | {"model": transformer_directory, "layer": 1}
    dsc.ImageClassifier(method, settings).fit(textures).save(tmp_path / "model")
    classifier = dsc.load(tmp_path / "model")
    assert classifier.model_.extractor.fitted_channels[0].codebook.atoms.shape == (32, 2 * 32)
    test_images = write_textures(tmp_path / "test", seed=1)
    assert classifier.score(*list_paths_and_labels(test_images)) > 0.9


def test_converted_network_needs_no_pytorch_and_sends_no_telemetry(transformer_directory):
    Network.from_source(transformer_directory)
    script = """
import sys, numpy
from dsc.features.networks.network import Network
Network.from_source(sys.argv[1]).compute_embeddings(numpy.zeros((9, 9), numpy.uint8))
print([name for name in ("openvino", "openvino_telemetry", "torch") if sys.modules.get(name)])
"""
    command = [sys.executable, "-c", script, transformer_directory]
    assert subprocess.check_output(command, text=True) == "['openvino']\n"


def test_changed_weights_are_rejected(tmp_path, monkeypatch):
    write_transformer(tmp_path / "network")
    network = Network.from_source(str(tmp_path / "network"))
    write_transformer(tmp_path / "network", seed=1)
    clear_sessions(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with pytest.raises(InputError, match="not those that were trained with"):
        network.compute_embeddings(generate_image(300))


def test_repository_is_recorded_with_its_commit(transformer_directory, tmp_path, monkeypatch):
    snapshot, revisions = shutil.copytree(transformer_directory, tmp_path / "0a1b"), []

    def download_snapshot(repository, revision, **_options):
        revisions.append((repository, revision))
        return str(snapshot)

    monkeypatch.setattr(sources, "snapshot_download", download_snapshot)
    network = Network.from_source("owner/name@v2")
    assert revisions == [("owner/name", "v2")]
    assert sources.find_source(network.digest) == "owner/name@0a1b"


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    write_transformer(tmp_path, seed=2)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    classes = '{"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}'
    (tmp_path / "config.json").write_text(f'{{"model_type": "custom", "auto_map": {classes}}}')
    with pytest.raises(InputError, match=r"Cannot convert the network .* custom code"):
        Network.from_source(str(tmp_path))
    assert not (tmp_path / "executed").exists()


def test_invalid_settings_name_their_cause(transformer_directory, textures, tmp_path):
    arguments = "train", textures, "--out", tmp_path / "model", "--method", "llc", "--set"
    result = run_dsc(*arguments, f"model={transformer_directory}", "--set", "layer=3", status=2)
    assert "only 2" in result.stderr
    assert "model.safetensors" in run_dsc(*arguments, f"model={textures}", status=2).stderr


def test_missing_extra_error_gives_install_command(textures, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "find_spec", lambda name: None)
    result = run_dsc("train", textures, "--out", tmp_path / "model", "--method", "dinov2", status=2)
    assert 'pip install ".[pretrained]"' in result.stderr


def test_window_averages_neighbouring_positions():
    activations = np.random.default_rng(0).normal(size=(5, 5, 3)).astype(np.float32)
    layer = NetworkLayer(Network("", "0" * 16), 0, window=3)
    mean = activations[0:3, 1:4].mean(axis=(0, 1))
    values = layer.create_patches(activations.reshape(25, 3)).values
    np.testing.assert_allclose(values[5 * 1 + 2], mean / np.linalg.norm(mean), atol=1e-6)


def test_anomaly_detector_round_trips_and_runs_only_its_layer(
    transformer_directory, tmp_path, segment_indices
):
    rng = np.random.default_rng(0)
    images = [generate_texture(0, rng) for _ in range(10)]
    settings = {"model": transformer_directory, "size": 224, "layer": 1, "atoms": 32}
    detector = dsc.AnomalyDetector("anomaly+pretrained", settings, false_positive_rate=0.2)
    detector.fit(images[:8]).save(tmp_path / "model")
    images[9][20:44, 20:44] = generate_texture(1, rng, size=24)
    loaded = dsc.load(tmp_path / "model")
    assert loaded.model_.spec.channels[-1].descriptor.network.source == transformer_directory
    scores = loaded.predict_table(images[8:]).anomaly_score.tolist()
    assert scores == detector.predict_table(images[8:]).anomaly_score.tolist()
    assert scores[1] > max(scores[0], loaded.model_.threshold)
    assert set(segment_indices) == {0}


def test_manual_commands_run(transformer_directory, textures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(textures, "eurosat")
    page = (Path(__file__).parents[3] / "docs" / "pretrained.md").read_text()
    for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines():
        line = re.sub(r"--set model=\S+ --set layer=3", "--set layer=2", line)
        stand_ins = ["--set", f"model={transformer_directory}", "--set", "atoms=16"]
        run_dsc(*shlex.split(line)[1:], *(stand_ins if "--method" in line else []))
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 36
    assert dsc.load("llc-model").model_.extractor.spec.channels[0].name == "layer 2"
