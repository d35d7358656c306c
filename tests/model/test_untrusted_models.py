"""A model file holds no training path, and causes no read outside the user's inputs."""

import shutil
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest

import dsc
from dsc.errors import InputError
from dsc.features.descriptors.pretrained import Dinov2
from dsc.features.networks import network as network_module
from dsc.model.extractor import FeatureExtractor, FeatureSpec
from dsc.model.file import read_current_group_name, read_model, write_model
from dsc.model.model import Model
from dsc.storage import zarr_io
from tests.helpers import list_paths_and_labels, run_dsc
from tests.networks import write_transformer


@pytest.fixture
def server(textures):
    """An HTTP server for `textures` that records the requested paths."""
    requests = []

    class RecordingHandler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    handler = partial(RecordingHandler, directory=textures)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        Thread(target=http_server.serve_forever).start()
        yield SimpleNamespace(host=f"127.0.0.1:{http_server.server_port}", requests=requests)
        http_server.shutdown()


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_model_holds_no_training_path(textures, tmp_path):
    dsc.ImageClassifier("pca").fit(textures).save(tmp_path / "model")
    content = read_all_bytes(tmp_path / "model")
    assert str(textures).encode() not in content and b".png" not in content


def test_models_and_reports_hold_no_query_and_predict_makes_no_request(textures, server, tmp_path):
    paths, labels = list_paths_and_labels(textures)
    root = f"http://me:secret@{server.host}"
    urls = [f"{root}/{path.parent.name}/{path.name}?patient=secret" for path in paths]
    outputs = tmp_path / "outputs"
    outputs.mkdir()
    dsc.ImageClassifier("pca").fit(urls, labels, report=outputs / "train.html").save(
        outputs / "model"
    )
    assert server.host.encode() not in read_all_bytes(outputs / "model")
    server.requests.clear()
    run_dsc("predict", outputs / "model", paths[0], "--report", outputs / "local.html")
    assert not server.requests
    assert (outputs / "local.html").read_text().count(
        "data:image/"
    ) == 2 + 4  # input, heat map, similar

    run_dsc(
        "predict",
        outputs / "model",
        urls[0],
        f"{urls[1].partition('?')[0]}?secret",
        "--report",
        outputs / "remote.html",
    )
    assert "dsc predict" in (outputs / "remote.html").read_text()
    assert b"secret" not in read_all_bytes(outputs)


def test_report_does_not_read_the_landmark_paths_of_a_format_2_model(textures, server, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)
    paths, _ = list_paths_and_labels(textures)
    arrays, record = read_model(str(tmp_path / "models" / "residual"))
    url = f"http://{server.host}/{paths[0].parent.name}/{paths[0].name}"
    for index, source in enumerate((url, str(paths[1]))):
        fields = record["familiarity"]["fields"]["landmarks"]["fields"]
        fields |= {"paths": [source] * len(fields["paths"]), "keys": [""] * len(fields["keys"])}
        model_path = str(tmp_path / f"foreign-{index}")
        write_model(model_path, arrays, record)
        options = "--store", tmp_path / "empty-store", "--report", tmp_path / "report.html"
        run_dsc("predict", model_path, paths[0], *options)
        assert (tmp_path / "report.html").read_text().count("data:image/") == 2  # input, heat map
    assert not server.requests


def test_array_name_cannot_leave_the_model_directory(textures, tmp_path):
    dsc.ImageClassifier("pca").fit(textures).save(tmp_path / "own")
    shutil.copytree(tmp_path / "own", tmp_path / "foreign")
    group = read_current_group_name(str(tmp_path / "own"))
    record = zarr_io.read_record(f"{tmp_path}/foreign/{group}")
    record["arrays"][f"../../own/{group}/trained_on"] = record["arrays"]["trained_on"]
    zarr_io.write_record(f"{tmp_path}/foreign/{group}", record)
    with pytest.raises(InputError, match="damaged"):
        Model.load(tmp_path / "foreign")


def test_model_cannot_name_a_network_directory(textures, tmp_path, monkeypatch):
    network = tmp_path / "network"
    write_transformer(network)
    model = dsc.ImageClassifier("dinov2", {"model": str(network)}).fit(textures).model_
    (descriptor,) = model.extractor.spec.global_descriptors
    # Format 2 saved the absolute directory and 16 digits of the digest.
    descriptor = Dinov2(str(network), descriptor.network.digest[:16], width=32)
    extractor = FeatureExtractor(FeatureSpec(global_descriptors=(descriptor,)))
    scorer = replace(model.scorer, weights=model.scorer.weights[-descriptor.length :])
    replace(model, extractor=extractor, scorer=scorer, ood_detector=None).save(tmp_path / "model")
    paths, _ = list_paths_and_labels(textures)
    expected = run_dsc("predict", tmp_path / "model", paths[0]).rows

    monkeypatch.setattr(network_module, "_idle_sessions", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-user"))
    for arguments in (
        ("predict", tmp_path / "model", paths[0]),
        ("train", textures, "--dictionary", tmp_path / "model", "--out", tmp_path / "new"),
    ):
        assert "DSC_NETWORK" in run_dsc(*arguments, status=2).stderr
    with pytest.raises(InputError, match="DSC_NETWORK"):
        dsc.load(tmp_path / "model").fit(textures)

    monkeypatch.setenv("DSC_DINOV2", str(network))
    assert run_dsc("predict", tmp_path / "model", paths[0]).rows == expected


def test_default_network_is_pinned_by_revision_and_digest(tmp_path, monkeypatch):
    shadowing_directory = tmp_path / "facebook" / "dinov2-small"
    write_transformer(shadowing_directory)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    downloads = []

    def download_snapshot(repository, revision, **_options):
        downloads.append((repository, revision))
        return str(shadowing_directory)

    monkeypatch.setattr("dsc.features.networks.sources.snapshot_download", download_snapshot)
    with pytest.raises(InputError, match="not the pinned"):
        network_module.Network.from_source("facebook/dinov2-small")
    assert downloads[0] == ("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
