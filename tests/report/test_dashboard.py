"""The page that a job adds to Dask's dashboard."""

import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import cloudpickle
import pytest
from distributed import Client, LocalCluster

import dsc
from dsc.pipeline.stages.dictionary import LEARNING_CAPTION
from dsc.pipeline.stages.estimate import ResourceEstimate
from dsc.runtime.dashboard import EVENT_TOPIC, DashboardPublisher
from dsc.runtime.job import ClusterConfig, Job
from dsc.runtime.progress import JobObserver


@pytest.fixture(scope="module")
def client():
    network_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "protocol": "tcp://",
    }
    with (
        LocalCluster(n_workers=1, processes=False, **network_options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_printed_url_shows_running_job(visit, client, tmp_path):
    messages, observer = [], JobObserver()
    observer.show_info = messages.append
    with Job(str(tmp_path / "store"), ClusterConfig(client=client), observer) as job:
        job.set_plan(
            [
                ResourceEstimate("Coding <images>", 0, 0, 0, 0.0),
                ResourceEstimate("Later", 0, 0, 0, 1e6),
            ]
        )
        job.get_executor()
        page = visit(messages[-1].split()[-1])
        with job.label_stages("<llc>"), job.open_stage("Coding <images>", 2000, "images") as stage:
            job.advance_stage(stage, 1000, "objective 0.5")
            job.advance_stage(stage, 0, "colour 0.9", series="colour")
            job.advance_stage(stage, 200, "objective 0.4")
            page.wait_until(lambda: "1,200 of 2,000 images, running for" in page.get_text("main"))
            assert page.get_texts(".running b") == ["Coding <images>"]
            assert page.get_texts(".running small") == [
                "objective 0.5 → objective 0.4",
                "colour 0.9",
            ]
            assert page.get_texts("dt")[:3] == ["Time so far", "Time left", "Now running"]
            assert (
                page.get_text(".left").startswith("about ") and page.get_text(".subject") == "<llc>"
            )
            assert page.fits_viewport_width()
            initial_clock = page.get_text(".clock")
            # The clock advances although no task has finished.
            page.wait_until(lambda: page.get_text(".clock") != initial_clock)
    page.wait_until(lambda: page.get_text(".state") == "finished")
    assert not page.count_visible("progress")

    page.evaluate("void (window.fetch = () => Promise.reject())")  # as when the cluster closes
    page.wait_until(lambda: page.count_visible("#closed"))
    assert "1,200 of 2,000 images, took" in page.get_text("section")


def test_comparison_events_name_each_method(client, textures, tmp_path):
    dsc.evaluate(textures, method="pca,src", train_per_class=4, client=client, store=tmp_path)
    _, event = client.get_events(EVENT_TOPIC)[-1]
    assert {stage["subject"] for stage in event["stages"]} >= {"pca (1 of 2)", "src (2 of 2)"}


def test_events_have_a_series_per_dictionary_and_a_report_stage(client, textures, tmp_path):
    options = {
        "train_per_class": 4,
        "repeats": 1,
        "settings": {"atoms": 4},
        "store": tmp_path / "s",
    }
    dsc.evaluate(textures, client=client, report=tmp_path / "report.html", **options)
    stages = {stage["name"]: stage for stage in client.get_events(EVENT_TOPIC)[-1][1]["stages"]}
    assert "Writing the report" in stages
    series = stages[LEARNING_CAPTION]["details"]
    assert len(series) > 1
    assert all(len({text.rpartition(" ")[0] for text in details}) == 1 for details in series)


def test_failed_job_has_state_stopped(client):
    with suppress(ValueError), DashboardPublisher(client, Job().get_status):
        raise ValueError
    assert client.get_events(EVENT_TOPIC)[-1][1]["state"] == "stopped"


@pytest.mark.parametrize(
    ("client_methods", "expected_route"), [({}, "status"), ({"run_on_scheduler": id}, "progress")]
)
def test_scheduler_failure_does_not_fail_job(client_methods, expected_route):
    client = SimpleNamespace(dashboard_link="/status", **client_methods)
    with DashboardPublisher(client, Job().get_status) as dashboard:
        assert dashboard.url == f"/{expected_route}"


def test_scheduler_function_unpickles_without_dsc():
    sent_functions = []
    with DashboardPublisher(
        SimpleNamespace(dashboard_link="", run_on_scheduler=sent_functions.append), Job().get_status
    ):
        pass
    unpickle_script = "import pickle, sys; sys.modules['dsc'] = None; pickle.load(sys.stdin.buffer)"
    subprocess.run(
        [sys.executable, "-c", unpickle_script],
        input=cloudpickle.dumps(sent_functions[0]),
        check=True,
    )
