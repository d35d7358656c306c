"""The server answers only its own page, and serves only the listed images."""

import errno
from io import BytesIO
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

from dsc.api.label import open_labelling_server
from dsc.api.options import LabelOptions
from dsc.pipeline.stages.pool import embed_pool_rows
from tests.helpers import list_paths_and_labels, run_dsc
from tests.labelling.servers import FAST_METHOD, post_json, read_labels, send_request, start_server


def test_requests_need_the_token_the_host_and_the_origin(textures, tmp_path):
    path = str(list_paths_and_labels(textures)[0][0])
    body = {"changes": [{"path": path, "before": None, "after": "a"}], "existingClasses": []}
    with start_server(textures, tmp_path / "labels.csv") as url:
        origin = f"http://{urlsplit(url).netloc}"
        assert origin.startswith("http://127.0.0.1:")
        for endpoint, content in (("", None), ("images/0", None), ("changes", body)):
            assert send_request(f"{origin}/{endpoint}", content)[0] == 403
            assert send_request(f"{origin}/wrong/{endpoint}", content)[0] == 403
            assert send_request(url + endpoint, content, Host="other.invalid")[0] == 403
            assert send_request(url + endpoint, content, Origin="http://127.0.0.1:1")[0] == 403
        assert not (tmp_path / "labels.csv").exists()
        assert send_request(f"{url}changes", body, Origin=origin)[0] == 200
        result = run_dsc(
            "label", textures, "--out", tmp_path / "b.csv", "--port", urlsplit(url).port, status=2
        )
        assert "Cannot listen on --port" in result.stderr
    assert read_labels(tmp_path / "labels.csv") == {path: "a"}


def test_only_listed_images_are_served_or_labelled(textures, tmp_path):
    csv_path, unlisted = tmp_path / "labels.csv", sorted((textures / "down").iterdir())
    csv_path.write_text(f"path,label\n{unlisted[0]},down\n")
    with start_server(textures / "across", csv_path) as url:
        cards = post_json(f"{url}screen", postponedRows=[])["cards"]
        assert {card["path"] for card in cards} == set(map(str, (textures / "across").iterdir()))
        _, content = send_request(f"{url}images/{cards[0]['row']}")
        np.testing.assert_array_equal(Image.open(BytesIO(content)), Image.open(cards[0]["path"]))
        assert Image.open(BytesIO(send_request(f"{url}images/0?size=32")[1])).size == (32, 32)
        assert [send_request(f"{url}images/{row}")[0] for row in (12, -1, "x")] == [404, 404, 400]
        changes = [{"path": str(unlisted[1]), "before": None, "after": "a"}]
        for body in ({"changes": changes, "existingClasses": []}, {"changes": 1}, []):
            assert send_request(f"{url}changes", body)[0] == 400
    assert read_labels(csv_path) == {str(unlisted[0]): "down"}


@pytest.mark.filterwarnings("ignore:Coding stopped")
def test_coded_images_are_shown_while_others_are_pending_or_fail(textures, tmp_path, monkeypatch):
    observed = []

    def fail_after_first_stage(job, embedder, image_pool, rows, caption):
        if not image_pool.count_ready_images():
            return embed_pool_rows(job, embedder, image_pool, rows, caption)
        observed.extend(
            [
                post_json(f"{server.url}status", paths=[]),
                post_json(f"{server.url}screen", postponedRows=[]),
            ]
        )
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("dsc.pipeline.active_learning.SAMPLE_SIZE", 30)
    monkeypatch.setattr("dsc.pipeline.active_learning.embed_pool_rows", fail_after_first_stage)
    options = LabelOptions(images=textures, out=tmp_path / "labels.csv", **FAST_METHOD)
    with open_labelling_server(options) as server:
        assert post_json(f"{server.url}screen", postponedRows=[]) == {"cards": []}
        server.code_images()
        status, screen = observed
        assert (status["readyCount"], status["imageCount"], status["isCoding"]) == (30, 36, True)
        assert len(screen["cards"]) == 24
        assert "stopped at 30 images" in post_json(f"{server.url}status", paths=[])["warning"]
        assert post_json(f"{server.url}screen", postponedRows=[]) == screen


def test_postponed_images_return_last(textures, tmp_path):
    with start_server(textures, tmp_path / "a.csv") as url:

        def select_rows(postponed_rows):
            return [
                card["row"]
                for card in post_json(f"{url}screen", postponedRows=postponed_rows)["cards"]
            ]

        first_rows = select_rows([])
        second_rows = select_rows(first_rows)
        assert sorted(first_rows + second_rows) == list(range(36))
        assert select_rows(first_rows + second_rows) == first_rows
