"""Faults on a local cluster."""

import os
import shutil
import signal
import sys
from ipaddress import ip_address

import pytest

from tests.runtime.trial import handle_signal, list_feature_blocks, wait_until


def test_training_survives_worker_kill_during_learning_and_coding(harness):
    """test_lost_workers.py covers every task type, without the cost of processes."""
    for task_name in ("run_round", "code_images"):
        harness.inject_fault(f"kill-{task_name}")
    harness.start_training("--workers", 1).wait_for_exit()
    assert len([*harness.fault_directory.glob("killed-*")]) == 2
    harness.assert_matches_baseline()


def test_training_survives_loss_of_all_workers_and_scattered_data(harness):
    run = harness.train_until_paused("--workers", 2, "--dask-report", "dask.html")
    listening_ips = [
        connection.laddr.ip
        for process in run.list_session_processes()
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert len(listening_ips) >= 6 and all(ip_address(ip).is_loopback for ip in listening_ips)
    for marker_file in harness.fault_directory.glob("paused-*"):
        os.kill(int(marker_file.name.removeprefix("paused-")), signal.SIGKILL)
    harness.resume_workers()
    run.wait_for_exit()
    harness.assert_matches_baseline()
    harness.assert_coded_once()
    page = (harness.directory / "dask.html").read_text()
    assert "code_images" in page and '<script src="http' not in page


@pytest.mark.parametrize("stop_method", ["Ctrl-C", "SIGKILL"])
def test_stopped_client_leaves_no_process_and_resumes(harness, stop_method):
    run = harness.train_until_paused("--workers", 2)
    if stop_method == "Ctrl-C":
        os.killpg(run.popen.pid, signal.SIGINT)
        assert run.wait_for_exit(130, timeout_seconds=10).stderr.count("Interrupted") == 1
    else:
        run.popen.kill()
    wait_until(lambda: not run.list_session_processes(), timeout_seconds=10)
    # The scheduler decides which two blocks finish first.
    stored_count = harness.count_coded_images()
    assert (
        f"Features of {stored_count} images are already in the store"
        in harness.train_in_process().stderr
    )
    harness.assert_matches_baseline()
    harness.assert_coded_once()


@pytest.mark.parametrize("suite_handler", [signal.default_int_handler, signal.SIG_IGN])
def test_ctrl_c_does_not_wait_for_native_call(harness, suite_handler):
    script = (
        "import hashlib, multiprocessing\n"
        "from dsc.cli import status\n"
        "status._INTERRUPT_GRACE_SECONDS = 0.2\n"
        "with status.exit_on_error():\n"
        "    lock = multiprocessing.get_context('spawn').Lock()\n"  # as a local cluster holds
        "    print('inside', flush=True)\n"
        "    hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)\n"
    )
    with handle_signal(signal.SIGINT, suite_handler):
        run = harness.start_process(sys.executable, "-c", script, PYTHONWARNINGS="")
    wait_until(lambda: "inside" in run.log_text)
    initial_cpu_seconds = run.list_session_processes()[0].cpu_times().user
    wait_until(
        lambda: run.list_session_processes()[0].cpu_times().user > initial_cpu_seconds + 0.05
    )
    run.popen.send_signal(signal.SIGINT)
    assert "Interrupted" in run.wait_for_exit(130, timeout_seconds=10).stderr
    wait_until(lambda: not run.list_session_processes(), timeout_seconds=10)
    assert "leaked" not in run.log_text


def test_error_names_image_that_kills_workers(harness, tmp_path):
    harness.images = shutil.copytree(harness.images, tmp_path / "images")
    crashing_image = (harness.images / "down" / "0-07.png").rename(
        harness.images / "down" / "odd.png"
    )
    harness.inject_fault("poison-odd")
    harness.environment["DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES"] = "0"  # fewer restarts
    assert (
        f"{crashing_image} kills every worker"
        in harness.start_training("--workers", 2).wait_for_exit(2).stderr
    )


def test_task_exception_is_reported_in_one_line(harness):
    harness.inject_fault("raise-check_images")
    lines = harness.start_training("--workers", 1).wait_for_exit(1).stderr.splitlines()
    assert [line for line in lines if "injected fault" in line] == lines[-1:]
    assert lines[-1].startswith("Error: ZeroDivisionError in a check_images task: injected fault.")


def test_concurrent_runs_share_new_store(harness):
    runs = [harness.start_training("--out", name) for name in ("first", "second")]
    for run, name in zip(runs, ("first", "second"), strict=True):
        run.wait_for_exit()
        harness.assert_matches_baseline(harness.directory / name)
    blocks = list_feature_blocks(harness.store)
    harness.train_in_process()
    assert list_feature_blocks(harness.store) == blocks
