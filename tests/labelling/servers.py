"""Labelling servers on loopback, in this process or in a child process."""

import csv
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from dsc.api.label import open_labelling_server
from dsc.api.options import LabelOptions
from tests.helpers import FAST_PCA_OPTIONS
from tests.runtime.trial import handle_signal

FAST_METHOD = {"method": "pca", "settings": {"size": 16}}


@contextmanager
def start_server(images, output_path):
    """Yield the URL of a server whose images are all coded."""
    options = LabelOptions(images=images, out=output_path, **FAST_METHOD)
    with open_labelling_server(options) as server:
        server.code_images()
        yield server.url


@contextmanager
def start_command(images, output_path):
    """Yield the process of `dsc label` and its URL, and kill it on exit."""
    arguments = ["label", images, "--out", output_path, "--no-browser", *FAST_PCA_OPTIONS]
    command = [sys.executable, "-m", "dsc", *arguments]
    with handle_signal(signal.SIGINT, signal.default_int_handler):  # a background job ignores it
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def read_labels(csv_path):
    """Return the `label` cells by path, parsed without dsc."""
    with csv_path.open(encoding="utf-8", newline="") as file:
        return {row["path"]: row["label"] for row in csv.DictReader(file)}


def send_request(url, body=None, **headers):
    """Return the status and body of a GET request, or of a POST request if there is a `body`."""
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=60)
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, f"{parts.path}?{parts.query}", content, headers)
    response = connection.getresponse()
    result = response.status, response.read()
    connection.close()
    return result


def post_json(url, **body):
    status, content = send_request(url, body)
    assert status == 200, content
    return json.loads(content)


def label_screen(url, get_label):
    """Request a screen from the server at `url`, and label each image `get_label(path)`."""
    paths = [card["path"] for card in post_json(f"{url}screen", postponedRows=[])["cards"]]
    changes = [{"path": path, "before": None, "after": get_label(path)} for path in paths]
    post_json(f"{url}changes", changes=changes, existingClasses=[])
