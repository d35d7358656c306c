"""The context of one command: its executor, its store and its progress reporting."""

import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import tee
from typing import Any, Self

from dsc.cache.store import Store
from dsc.parallel import DeferredCall, Executor, PlacementHint, TaskFuture
from dsc.runtime.cluster_config import ClusterConfig, PeakMemory
from dsc.runtime.dashboard import DashboardPublisher
from dsc.runtime.failures import KilledWorkerError
from dsc.runtime.progress import EtaEstimator, JobObserver, JobStatus, PlannedStep, StageProgress
from dsc.runtime.threads import ThreadExecutor, count_usable_cores
from dsc.storage import zarr_io
lazy from dsc.runtime import cluster
lazy from dsc.runtime.dask_executor import DaskExecutor
lazy from dsc.runtime.warmup import ensure_kernels_compiled, start_background_compilation

CLUSTER_START_SECONDS = 5.0  # the time that a local cluster must save to be worth starting
LONG_STAGE_SECONDS = 60.0  # a longer stage always gets one, for its dashboard and worker restarts
_MAX_EFFECTIVE_THREADS = 4  # more would mostly wait for the GIL


class Job:
    """One command's work. As a context manager, it shuts down its threads and cluster on exit.

    Parameters
    ----------
    store : the store's directory or URL, or None for the user's cache.
    cluster_config : where tasks run; by default, on threads.
    observer : receives info messages, warnings and progress; by default, they are ignored.
    seed : the seed of every random choice.
    store_limit : the store's maximum bytes, or infinity. By default only the user's cache has one.
    """

    def __init__(
        self,
        store: str | None = None,
        cluster_config: ClusterConfig | None = None,
        observer: JobObserver | None = None,
        seed: int = 0,
        store_limit: float | None = None,
    ) -> None:
        self.store_limit = store_limit
        self.store_url, self.seed = store, seed
        self.cluster_config, self.observer = (
            cluster_config or ClusterConfig(),
            observer or JobObserver(),
        )
        self.finished_stages: list[StageProgress] = []
        self.warnings: list[str] = []
        self.peak_memory = PeakMemory()  # the maximum over the planned steps
        self._eta_estimator = EtaEstimator()
        self._start_time, self._subject = time.perf_counter(), ""
        self._running_stages: list[StageProgress] = []
        self._background_generators: list[Generator[Any]] = []
        self._input_urls: list[str] = []
        self._needs_cluster = self.cluster_config.is_explicit
        self._thread_executor: ThreadExecutor | None = None
        self._cluster_executor: Executor | None = None
        self._resources = ExitStack()
        self._logged_messages: set[str] = set()
        self._progress_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._close_background_generators()
        self._thread_executor = self._cluster_executor = None
        self._resources.__exit__(*exception_info)

    @cached_property
    def store(self) -> Store:
        return self._resources.enter_context(Store.for_job(self.store_url, self.store_limit))

    @property
    def has_opened_store(self) -> bool:
        return "store" in vars(self)

    def show_info(self, message: str) -> None:
        """Show `message` to the user, unless it has been shown before."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            self.observer.show_info(message)

    def show_warning(self, message: str) -> None:
        """Show `message` as a warning and append it to `warnings`, unless it is a repeat."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            self.warnings.append(message)
            self.observer.show_warning(message)

    def set_plan(self, steps: Sequence[PlannedStep]) -> None:
        """Declare the upcoming `steps`, in order, under the names that `open_stage` will get.

        The plan determines the remaining time, the memory that workers need, and whether a stage is
        long enough to start a local cluster. A later plan replaces an earlier one.
        """
        self._eta_estimator = EtaEstimator(steps)
        self.peak_memory = PeakMemory(
            max((step.client for step in steps), default=0),
            max((step.worker for step in steps), default=0),
        )

    def set_remaining_steps(
        self, current: Sequence[PlannedStep], later: Sequence[PlannedStep]
    ) -> None:
        """Start a pipeline stage: `current` are its steps, and `later` those of later stages."""
        self._eta_estimator.set_remaining_steps(current, later)

    def precompile_kernels(self) -> None:
        """Compile the training kernels on spare cores, if this is their first run on this host."""
        if not self.cluster_config.is_remote:
            start_background_compilation(self._resources)

    def register_inputs(self, urls: Iterable[str]) -> None:
        """Register a sample of input files. A remote worker that cannot access them is rejected."""
        self._input_urls += urls

    def run_with_retries[T](self, work: Callable[[], T]) -> T:
        """Call `work`, retrying after a corrupt block or a `KilledWorkerError`.

        Each retry resumes from the store. A second failure of the same block or task name is fatal.
        """
        removed_urls: set[str] = set()
        failed_task_names: set[str] = set()
        while True:
            try:
                result = work()
                for generator in self._background_generators:
                    list(generator)
                return result
            except zarr_io.CorruptBlockError as corruption_error:
                if corruption_error.url in removed_urls or not corruption_error.url.startswith(
                    self.store.url
                ):
                    raise
                self.show_info(f"{corruption_error}. Computing it again.")
                removed_urls.add(corruption_error.url)
                zarr_io.remove_group(corruption_error.url)
            except KilledWorkerError as worker_error:
                # Dask also blames a task that was only queued on the failed workers.
                if worker_error.task_name in failed_task_names:
                    raise
                self.show_info("Several workers died. Resuming from the results in the store.")
                failed_task_names.add(worker_error.task_name)
            finally:
                self._close_background_generators()

    def add_background_generator(self, generator: Generator[Any]) -> None:
        """Register work that runs concurrently with later stages.

        `run_with_retries` exhausts `generator`, or closes it after a failure.
        """
        self._background_generators.append(generator)

    def _close_background_generators(self) -> None:
        while self._background_generators:
            self._background_generators.pop().close()

    @property
    def map(self) -> Executor:
        """The job's executor: call it like `map`, or build a graph with its methods."""
        return _JobExecutor(self)

    @contextmanager
    def open_stage(
        self, name: str, total_count: int = 0, unit: str = "tasks", uncached_fraction: float = 1.0
    ) -> Iterator[StageProgress]:
        """Track the progress of a stage. Open one only if some of its results are not cached.

        Parameters
        ----------
        name : the progress caption, which also identifies the planned step.
        total_count : the number of units of work, or 0 if it is unknown.
        unit : the plural noun for those units.
        uncached_fraction : the fraction of the planned step that the store is known to lack. A
            stage that discovers this only as it runs passes 0, and so never starts a cluster.
        """
        core_seconds = uncached_fraction * self._eta_estimator.begin_step(name)
        if self.cluster_config.allow_local_cluster and _should_start_local_cluster(core_seconds):
            self._needs_cluster = True
        stage = StageProgress(
            name,
            total_count,
            unit,
            planned_core_seconds=core_seconds,
            eta_estimator=self._eta_estimator,
            subject=self._subject,
        )
        self._running_stages.append(stage)
        self._eta_estimator.running_stages.append(stage)
        self.observer.begin_stage(stage)
        try:
            yield stage
        finally:
            with self._progress_lock:
                stage.duration_seconds = (
                    stage.completion_time or time.perf_counter()
                ) - stage.start_time
            self._running_stages.remove(stage)
            self._eta_estimator.end_stage(stage)
            self.finished_stages.append(stage)
            self.observer.end_stage(stage)

    @contextmanager
    def label_stages(self, subject: str) -> Iterator[None]:
        """Label the stages in the context with `subject`, such as one method of a comparison."""
        previous_subject, self._subject = self._subject, subject
        try:
            yield
        finally:
            self._subject = previous_subject

    def get_status(self) -> JobStatus:
        """Return a snapshot of the job's progress. This is thread-safe."""
        running_stages = self._running_stages[:]
        current_stage = (
            running_stages[-1]
            if running_stages
            else StageProgress("", eta_estimator=self._eta_estimator)
        )
        elapsed_seconds = time.perf_counter() - self._start_time
        return JobStatus(
            self.finished_stages + running_stages,
            self._subject,
            elapsed_seconds,
            current_stage.estimate_remaining_seconds(),
        )

    def advance_stage(
        self, stage: StageProgress, increment: int = 1, detail: str = "", series: Hashable = None
    ) -> None:
        """Add `increment` finished units to `stage`, and set its `detail`. This is thread-safe.

        The dashboard shows the recent details of each `series` on a line of their own.
        """
        with self._progress_lock:
            if not stage.duration_seconds:
                stage.done_count += increment
                if stage.unit == "images" and stage.done_count >= stage.total_count > 0:
                    stage.done_count = stage.total_count  # a retried task is counted again
                    stage.completion_time = (
                        time.perf_counter() if self._background_generators else 0
                    )
                details = stage.recent_details.get(series, [])
                if detail and [detail] != details[-1:]:
                    # A new dict, because the dashboard's thread reads it without the lock.
                    stage.recent_details = stage.recent_details | {series: [*details[-7:], detail]}
                stage.detail = detail
                self.observer.update_stage(stage)

    @contextmanager
    def open_task_stage(self, name: str) -> Iterator[Executor]:
        """Open a stage, and yield an executor whose mapped or summed items count towards it."""
        with self.open_stage(name) as stage:
            yield _JobExecutor(self, stage)
        stage.done_count = stage.total_count  # the last callbacks may not have run yet

    def create_counting_executor(self, stage: StageProgress) -> Executor:
        """Return an executor that advances `stage` by `len(item)` as each mapped task finishes."""
        return _JobExecutor(self, stage)

    def get_executor(self) -> Executor:
        """Return the current thread or cluster executor, starting the cluster if it is needed."""
        if self._needs_cluster and not self._cluster_executor:
            start_time = time.perf_counter()
            self._cluster_executor = self._start_cluster()
            # Exclude the wait for workers from the measured speed of the running stages.
            for stage in self._running_stages:
                stage.start_time += time.perf_counter() - start_time
        if not (executor := self._cluster_executor or self._thread_executor):
            executor = self._thread_executor = ThreadExecutor()
            self._resources.callback(executor.close)
        self._eta_estimator.slot_count = executor.slot_count
        return executor

    def _start_cluster(self) -> Executor:
        cluster_config, stack = self.cluster_config, self._resources
        if not (cluster_config.client or cluster_config.scheduler):
            ensure_kernels_compiled()
        if cluster_config.slurm is not None:
            self.show_info("Waiting for SLURM to start the workers.")
        if cluster_config.is_remote:
            connection = cluster.connect_remote_cluster(
                cluster_config, self.peak_memory, self.store.url, self._input_urls, stack
            )
        else:
            connection = cluster.start_local_cluster(cluster_config, self.peak_memory, stack)
        client = connection.client
        if cluster_config.performance_report:
            stack.enter_context(
                cluster.record_performance_report(client, cluster_config.performance_report)
            )
        dashboard = stack.enter_context(DashboardPublisher(client, self.get_status))
        self.show_info(f"Cluster of {len(client.nthreads())} workers. Dashboard: {dashboard.url}")
        return DaskExecutor(connection)


def _should_start_local_cluster(core_seconds: float) -> bool:
    core_count = count_usable_cores()
    threaded_seconds = core_seconds / min(core_count, _MAX_EFFECTIVE_THREADS)
    return threaded_seconds > min(
        core_seconds / core_count + CLUSTER_START_SECONDS, LONG_STAGE_SECONDS
    )


class _JobExecutor(Executor):
    """A proxy for the job's current executor, which counts items towards `stage` if given."""

    def __init__(self, job: Job, stage: StageProgress | None = None) -> None:
        self._job, self._stage = job, stage

    @property
    def slot_count(self) -> int:
        return self._job.get_executor().slot_count

    @property
    def is_large_cluster(self) -> bool:
        return self._job.get_executor().is_large_cluster

    def submit_call(
        self, name: str, call: DeferredCall, inputs: list[TaskFuture[Any]], placement: PlacementHint
    ) -> TaskFuture[Any]:
        return self._job.get_executor().submit_call(name, call, inputs, placement)

    def scatter_value[T](self, value: T) -> TaskFuture[T]:
        return self._job.get_executor().scatter_value(value)

    def map_futures[T](
        self,
        function: Callable[[Any], T],
        items: Iterable[Any],
        has_large_arguments: bool = False,
        placement: PlacementHint = "next",
    ) -> Iterator[TaskFuture[T]]:
        job, stage = self._job, self._stage
        if stage is None:
            yield from super().map_futures(function, items, has_large_arguments, placement)
            return
        if stage.unit != "tasks":
            items, counted_items = tee(items)
            for future, item in zip(
                super().map_futures(function, items, has_large_arguments, placement),
                counted_items,
                strict=True,
            ):
                future.add_done_callback(partial(job.advance_stage, stage, len(item)))
                yield future
            return
        is_unsized = not isinstance(items, Sized)
        if isinstance(items, Sized):
            stage.total_count += len(items)
        for future in super().map_futures(function, items, has_large_arguments, placement):
            if is_unsized:
                stage.total_count += 1
            future.add_done_callback(lambda: job.advance_stage(stage))
            yield future
