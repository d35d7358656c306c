"""Starting or connecting to a Dask cluster."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import distributed
from distributed import Client, LocalCluster, Security, comm
from distributed.utils import LoopRunner

from dsc.errors import InputError
from dsc.runtime import gc_tuning
from dsc.runtime.cluster_config import ClusterConfig, PeakMemory, get_usable_memory
from dsc.runtime.slurm import SlurmConfig
from dsc.runtime.tls_errors import isolate_tls_errors
from dsc.runtime.worker_checks import (
    WorkerRequirements,
    create_base_requirements,
    create_remote_requirements,
    validate_workers,
    wait_for_worker,
)
from dsc.storage.outputs import save_bytes
from dsc.storage.urls import redact_url

# For a scheduler in this process. deploy/with-tls sets the equivalent for other schedulers.
SCHEDULER_CONFIG = {
    # It would drop the workers' replicas of shared arrays, which later tasks would fetch again.
    "distributed.scheduler.active-memory-manager.start": False,
    # By default Dask assumes that unseen tasks are long, and moves them away from large inputs.
    "distributed.scheduler.unknown-task-duration": "10ms",
    # A worker with a second block queued would start it while a more urgent task is in transit.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.dashboard.link": "http://127.0.0.1:{port}/status",
    "distributed.admin.tick.limit": "1h",  # no warning when the client keeps the process busy
}
# For every worker that dsc starts. deploy/with-tls sets the same for other workers.
WORKER_CONFIG = {
    "distributed.worker.memory.pause": False,  # it would wait for memory that nothing will free
    # When a peer already serves this many transfers, a worker waits 150 ms and retries.
    "distributed.worker.connections.incoming": 256,
}
_LOCAL_CLUSTER_CONFIG = WORKER_CONFIG | {
    # The scheduler shares the client's process, and may be slow to assign the next block.
    "distributed.scheduler.worker-saturation": 1.1,
    "distributed.scheduler.worker-ttl": None,  # a laptop may sleep
    # Some time after a worker dies, Dask closes its nanny if the worker is absent then. It would
    # do so to one that had reconnected and was restarting a second time.
    "distributed.deploy.lost-worker-timeout": "1000h",
    # Returning large allocations to the system after every array costs a page fault for each page.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
}


@dataclass(frozen=True)
class ClusterConnection:
    """A Dask client, and the requirements that its workers must meet."""

    client: Client
    worker_timeout_seconds: float  # how long to wait while there is no worker
    requirements: WorkerRequirements


def start_local_cluster(
    config: ClusterConfig, peak_memory: PeakMemory, stack: ExitStack
) -> ClusterConnection:
    """Start single-threaded worker processes, with every port on loopback. `stack` closes them."""
    worker_count = config.get_local_worker_count(peak_memory)
    profile_config = {"distributed.worker.profile.enabled": bool(config.performance_report)}
    stack.enter_context(dask.config.set(SCHEDULER_CONFIG | _LOCAL_CLUSTER_CONFIG | profile_config))
    with _suppress_port_warning():
        cluster = LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            memory_limit=max(get_usable_memory() // worker_count, 2 * peak_memory.worker, 2**31),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:8787",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        )
    stack.enter_context(cluster)
    # The scheduler is in this process: a result relayed by it would be held here twice.
    client = stack.enter_context(Client(cluster, set_as_default=False, direct_to_workers=True))
    client.run(gc_tuning.tune_gc, on_error="ignore")
    return ClusterConnection(client, config.worker_timeout_seconds, create_base_requirements())


def connect_remote_cluster(
    config: ClusterConfig,
    peak_memory: PeakMemory,
    store_url: str,
    input_urls: list[str],
    stack: ExitStack,
) -> ClusterConnection:
    """Connect to a scheduler or start SLURM jobs, wait for a worker, and validate the workers.

    Each needs the client's code, `peak_memory.worker` bytes, and access to `store_url` and
    `input_urls`. `stack` closes the connection.
    """
    worker_timeout_seconds, remedy = config.worker_timeout_seconds, "Start `dask worker`."
    isolate_tls_errors()
    if config.client and config.client.asynchronous:
        raise InputError(
            "`client` was created with asynchronous=True, and dsc needs a blocking client. "
            "Pass Client(address), or scheduler=address."
        )
    if not config.client:
        stack.enter_context(_silence_dask_logs())
    if config.client or config.scheduler:
        client = config.client or connect_scheduler(str(config.scheduler), stack)
    else:
        slurm_config = SlurmConfig.from_table(config.slurm or {})
        stack.enter_context(dask.config.set(SCHEDULER_CONFIG))
        with _suppress_port_warning():
            client, worker_timeout_seconds = (
                slurm_config.start_cluster(stack, WORKER_CONFIG),
                slurm_config.wait,
            )
        remedy = f"See `squeue` and the logs in {slurm_config.folder}, or raise `wait` in [slurm]."
    wait_for_worker(client, worker_timeout_seconds, remedy)
    requirements = stack.enter_context(create_remote_requirements(store_url, input_urls))
    validate_workers(client, requirements, peak_memory.worker)
    client.run_on_scheduler(isolate_tls_errors)
    return ClusterConnection(client, worker_timeout_seconds, requirements)


def connect_scheduler(address: str, stack: ExitStack) -> Client:
    async def probe_scheduler() -> None:
        """Check the address and the certificate first, since a failed Client is slow to close."""
        await (await comm.connect(address, 10, **Security().get_connection_args("client"))).close()

    try:
        # On its own thread: the caller's may already run an event loop, as in Jupyter.
        LoopRunner().run_sync(probe_scheduler)
        return stack.enter_context(Client(address, timeout=10, set_as_default=False))
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = redact_url(str(error)).rstrip(".")
        message = f"Cannot reach a scheduler at {redact_url(address)}: {cause}."
        if address.startswith("tls:"):
            message += (
                " A TLS scheduler needs a certificate from its own CA: run dsc through "
                "deploy/with-tls, or set Dask's distributed.comm.tls options."
            )
        raise InputError(message) from error


@contextmanager
def _suppress_port_warning() -> Iterator[None]:
    """Suppress Dask's warning that the default port is in use: the printed link is correct."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Port 8787 is already in use")
        yield


@contextmanager
def record_performance_report(client: Client, url: str) -> Iterator[None]:
    """Record Dask's performance report for the context, and write it atomically to `url`."""
    with TemporaryDirectory() as directory:
        report_path = Path(directory, "report.html")
        report = distributed.performance_report(str(report_path), mode="inline")
        with client.as_current():
            report.__enter__()
        yield  # after a failure the scheduler may be gone, so no report is requested
        with client.as_current():
            report.__exit__(None, None, None)
        save_bytes(url, report_path.read_bytes(), "--dask-report")


@contextmanager
def _silence_dask_logs() -> Iterator[None]:
    """Silence Dask, which logs tracebacks for failures that the job reports in one line."""
    # The client's logger has a level of its own.
    loggers = map(logging.getLogger, ("distributed", "distributed.client"))
    original_levels = {logger: logger.level for logger in loggers}
    for logger in original_levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in original_levels.items():
            logger.setLevel(level)
