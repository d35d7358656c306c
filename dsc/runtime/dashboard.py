"""A page in Dask's dashboard with a job's remaining time, stages and dictionary objective."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

lazy from distributed import Client

from dsc.runtime.progress import JobStatus, StageProgress
from dsc.units import format_duration

PAGE_NAME = "progress"
EVENT_TOPIC = "dsc-progress"  # of the scheduler's event log
_EVENT_INTERVAL_SECONDS = 1.0
_FINAL_EVENT_TIMEOUT_SECONDS = 5.0
_MAX_STAGES = 30


class DashboardPublisher:
    """A context manager that sends `get_status()` to the scheduler every second.

    A thread sends it, so that the elapsed times advance even while no task finishes. A failure to
    publish never fails the job.
    """

    def __init__(self, client: Client, get_status: Callable[[], JobStatus]) -> None:
        self._client, self._get_status = client, get_status
        self._job_id, self._state = uuid4().hex[:6], "running"
        self._stop_event = threading.Event()
        self._sender_thread = threading.Thread(
            target=self._send_events, name="dsc-dashboard", daemon=True
        )
        self.url = client.dashboard_link  # Dask's page, in case the scheduler rejects ours

    def __enter__(self) -> Self:
        with suppress(Exception):
            _register_page(self._client)
            self.url = f"{self.url.rpartition('/')[0]}/{PAGE_NAME}"
            self._sender_thread.start()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._state = "stopped" if exception_type else "finished"
        self._stop_event.set()
        if self._sender_thread.is_alive():
            self._sender_thread.join(_FINAL_EVENT_TIMEOUT_SECONDS)

    def _send_events(self) -> None:
        with suppress(Exception):  # the job itself reports a lost scheduler
            self._client.log_event(EVENT_TOPIC, self._build_event())
            while not self._stop_event.wait(_EVENT_INTERVAL_SECONDS):
                self._client.log_event(EVENT_TOPIC, self._build_event())
            self._client.log_event(EVENT_TOPIC, self._build_event())

    def _build_event(self) -> dict[str, Any]:
        status = self._get_status()
        # A comparison repeats its stages for each split: show only the latest of each.
        latest_stages = {(stage.subject, stage.name): stage for stage in status.stages}
        stages = sorted(latest_stages.values(), key=lambda stage: stage.start_time)[-_MAX_STAGES:]
        return {
            "job": self._job_id,
            "state": self._state,
            "subject": status.subject,
            "clock": _format_clock(status.elapsed_seconds),
            "left": format_duration(status.remaining_seconds) if status.remaining_seconds else "",
            "stages": list(map(_serialize_stage, stages)),
        }


def _serialize_stage(stage: StageProgress) -> dict[str, Any]:
    seconds = stage.duration_seconds or time.perf_counter() - stage.start_time
    return {
        "name": stage.name,
        "subject": stage.subject,
        "done": int(stage.done_count),
        "total": int(stage.total_count),
        "unit": stage.unit,
        "details": list(stage.recent_details.values()),
        "seconds": seconds,
        "clock": format_duration(seconds) if stage.duration_seconds else _format_clock(seconds),
        "running": not stage.duration_seconds,
    }


def _format_clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def _register_page(client: Client) -> None:
    template_source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")

    # Nested, so that it is pickled by value: a scheduler need not have dsc.
    def install_handler(dask_scheduler: Any) -> None:
        # Imported here: this function is pickled by value, and a lazy import cannot be.
        from jinja2 import Template
        from tornado.web import RequestHandler

        template = Template(template_source, autoescape=True)

        class ProgressHandler(RequestHandler):
            def get(self) -> None:
                jobs = {
                    event["job"]: {**event, "age_seconds": time.time() - timestamp}
                    for timestamp, event in dask_scheduler.get_events(EVENT_TOPIC)
                }
                self.write(template.render(jobs=list(jobs.values())[-5:], nonce=uuid4().hex))

        server = dask_scheduler.http_application
        if getattr(server, "has_dsc_page", False):
            return
        server.add_handlers(".*", [(rf".*/{PAGE_NAME}", ProgressHandler)])  # under any prefix
        server.has_dsc_page = True

    client.run_on_scheduler(install_handler)
