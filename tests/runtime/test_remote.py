"""A scheduler and workers in separate processes, with TLS on loopback."""

import shutil
import socket
import ssl

import pytest

from dsc.errors import InputError
from dsc.features.coding.coder import Coder
from dsc.parallel import DeferredCall
from dsc.runtime.dask_executor import SerializedCall
from dsc.runtime.failures import ClusterError
from dsc.runtime.job import ClusterConfig, Job
from dsc.runtime.worker_checks import create_remote_requirements
from tests.runtime.trial import REPOSITORY_ROOT, find_free_port


@pytest.fixture
def scheduler_address(harness):
    harness.create_certificates()
    port = find_free_port()
    harness.start_scheduler("127.0.0.1", port)
    return f"tls://127.0.0.1:{port}"


def create_modified_package(harness):
    package_copy = shutil.copytree(REPOSITORY_ROOT / "dsc", harness.directory / "other" / "dsc")
    with (package_copy / "errors.py").open("a") as file:
        file.write("# Another version.\n")
    return str(package_copy.parent)


def test_scheduler_accepts_only_certificates_from_its_ca(harness, scheduler_address):
    def read_handshake(certificates):
        context = ssl.create_default_context(cafile=harness.directory / "tls/client/ca.crt")
        context.check_hostname = False
        if certificates:
            directory = harness.directory / certificates / "client"
            context.load_cert_chain(directory / "tls.crt", directory / "tls.key")
        tcp_socket = socket.create_connection(
            ("127.0.0.1", int(scheduler_address.rpartition(":")[2])), 10
        )
        with context.wrap_socket(tcp_socket) as connection:
            try:
                return connection.recv(8)
            except ssl.SSLError, ConnectionError:
                return b""

    harness.create_certificates("foreign")
    assert read_handshake("tls") and not read_handshake(None) and not read_handshake("foreign")
    assert (
        "needs a certificate"
        in harness.start_training("--scheduler", scheduler_address).wait_for_exit(2).stderr
    )


def test_worker_with_different_code_is_rejected(harness, scheduler_address):
    harness.start_worker(scheduler_address, PYTHONPATH=create_modified_package(harness))
    run = harness.start_training(
        "--scheduler", scheduler_address, command_prefix=harness.build_tls_prefix("client")
    )
    assert (
        "The worker tls://127.0.0.1:" in run.wait_for_exit(2).stderr
        and "has another dsc" in run.log_text
    )


def test_job_times_out_when_no_worker_joins(tmp_path):
    from distributed import Client, LocalCluster

    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, **loopback_options) as cluster,
        Client(cluster, set_as_default=False) as client,
        Job(str(tmp_path), ClusterConfig(client, worker_timeout_seconds=0.2)) as job,
        pytest.raises(ClusterError, match="No worker joined"),
    ):
        job.get_executor()


def test_different_store_at_same_path_is_rejected(tmp_path):
    (store := tmp_path / "store").mkdir()
    with create_remote_requirements(str(store), []) as requirements:
        requirements.check_host("A worker")
        store.rename(tmp_path / "away")
        store.mkdir()
        with pytest.raises(InputError, match="A worker cannot see"):
            requirements.check_host("A worker")


def test_library_or_component_version_mismatch_is_rejected(tmp_path, monkeypatch):
    with create_remote_requirements(str(tmp_path), []) as requirements:
        with monkeypatch.context() as patch, pytest.raises(InputError, match=r"has cv2 3\.0"):
            patch.setattr("cv2.__version__", "3.0")
            requirements.check_host("A worker")
        serialized_call = SerializedCall.from_call(
            "count", requirements, DeferredCall(len, ([Coder()],))
        )
        monkeypatch.setattr("dsc.runtime.dask_executor._describe_worker", lambda: "A worker")
        assert "numpy" in dict(serialized_call.requirements.libraries) and serialized_call() == 1
        monkeypatch.setattr(Coder, "version", 0)
        with pytest.raises(InputError, match="A worker has version 0 of Coder"):
            serialized_call()


def test_training_continues_on_replacement_worker(harness, scheduler_address):
    first_worker = harness.start_worker(scheduler_address)
    run = harness.train_until_paused(
        "--scheduler",
        scheduler_address,
        command_prefix=harness.build_tls_prefix("client"),
        worker_count=1,
    )
    first_worker.kill()
    harness.resume_workers()
    harness.start_worker(scheduler_address)
    run.wait_for_exit()
    harness.assert_matches_baseline()
    harness.assert_coded_once()


def test_late_joining_worker_is_validated(harness, scheduler_address):
    first_worker = harness.start_worker(scheduler_address)
    run = harness.train_until_paused(
        "--scheduler",
        scheduler_address,
        command_prefix=harness.build_tls_prefix("client"),
        worker_count=1,
    )
    first_worker.kill()
    harness.resume_workers()
    harness.start_worker(scheduler_address, PYTHONPATH=create_modified_package(harness))
    assert "has another dsc" in run.wait_for_exit(2).stderr


def test_training_resumes_after_scheduler_is_killed(harness, scheduler_address):
    scheduler, worker = harness.processes[0], harness.start_worker(scheduler_address)
    run = harness.train_until_paused(
        "--scheduler",
        scheduler_address,
        command_prefix=harness.build_tls_prefix("client"),
        worker_count=1,
    )
    scheduler.kill()
    assert "connection to the scheduler was lost" in run.wait_for_exit(1).stderr
    worker.kill()
    harness.resume_workers()
    harness.start_scheduler("127.0.0.1", scheduler_address.rpartition(":")[2])
    harness.start_worker(scheduler_address)
    harness.start_training(
        "--scheduler", scheduler_address, command_prefix=harness.build_tls_prefix("client")
    ).wait_for_exit()
    harness.assert_matches_baseline()
    harness.assert_coded_once()
