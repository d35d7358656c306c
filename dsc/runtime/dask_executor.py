"""An executor that runs tasks on a Dask cluster.

Every input of a task is itself a task, so Dask can recompute any result that is lost.
"""

import asyncio
import concurrent.futures
import io
import itertools
import pickle
import time
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
from dask.utils import key_split
from distributed import KilledWorker, get_worker
from distributed.client import ClosedClientError

from dsc.parallel import (
    CompletedFuture,
    DeferredCall,
    Executor,
    PlacementHint,
    TaskFuture,
    identity,
)
from dsc.runtime.cluster import ClusterConnection
from dsc.runtime.failures import ClusterError, KilledWorkerError
from dsc.runtime.preferred_workers import PreferredWorkerPlugin
from dsc.runtime.submission import PendingFuture, TaskBatcher, TaskKey
from dsc.runtime.tls_errors import isolate_tls_errors
from dsc.runtime.worker_checks import (
    WorkerRequirements,
    add_library_versions,
    check_component_version,
)
from dsc.thread_limits import limit_to_one_thread

MAX_INLINE_BYTES = 2**16  # up to this size, sending a value with each task beats fetching it
_MAX_SMALL_CLUSTER_SLOTS = 4
_WORKER_POLL_SECONDS = 1.0
_CONNECTION_LOST_MESSAGE = "The connection to the scheduler was lost."


@dataclass(frozen=True, repr=False)
class SerializedCall:
    """A pickled `DeferredCall`.

    Dask neither searches it for keys nor logs the URLs in it, and a worker unpickles it only after
    checking that it runs the same code as the client.
    """

    name: str
    requirements: WorkerRequirements
    payload: bytes  # the call, followed by the classes and versions of its components

    @classmethod
    def from_call(
        cls, name: str, requirements: WorkerRequirements, call: DeferredCall
    ) -> SerializedCall:
        """Pickle `call`, and require the libraries that its components include in cache keys."""
        stream = io.BytesIO()
        pickler = _ComponentTrackingPickler(stream)
        pickler.dump(call)
        components = pickler.components
        cloudpickle.dump([(component, component.version) for component in components], stream)
        if libraries := {
            name for component in components for name in getattr(component, "libraries", ())
        }:
            requirements = add_library_versions(requirements, libraries)
        return cls(name, requirements, stream.getvalue())

    def __call__(self, *inputs: Any) -> Any:
        _check_worker(self.requirements)
        isolate_tls_errors()
        stream = io.BytesIO(self.payload)
        call = pickle.load(stream)
        for component, version in pickle.load(stream):
            check_component_version(_describe_worker(), component, version)
        try:
            with limit_to_one_thread():
                return call(inputs)
        except Exception as error:
            error.add_note(f"in a {self.name} task")
            raise


class _ComponentTrackingPickler(cloudpickle.Pickler):
    """A pickler that records the classes of the versioned dataclasses that it serializes."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.components: set[Any] = set()

    def reducer_override(self, value: Any) -> Any:
        if is_dataclass(cls := type(value)) and isinstance(getattr(cls, "version", None), int):
            self.components.add(cls)
        return super().reducer_override(value)


@cache
def _check_worker(requirements: WorkerRequirements) -> None:
    requirements.check_host(_describe_worker())


def _describe_worker() -> str:
    return f"The worker {get_worker().address}"


class DaskExecutor(Executor):
    """An executor that runs tasks on the workers of `connection`."""

    def __init__(self, connection: ClusterConnection) -> None:
        self.client, self.worker_timeout_seconds = (
            connection.client,
            connection.worker_timeout_seconds,
        )
        self.requirements = connection.requirements
        self.client.register_plugin(PreferredWorkerPlugin())
        self._slot_addresses: list[str] = []  # a worker's address for each of its threads
        self._last_poll_time = -_WORKER_POLL_SECONDS
        self._round_robin_counter, self._sequence_numbers = itertools.count(), itertools.count()
        self._token, self.batcher = uuid.uuid4().hex, TaskBatcher(self.client)
        self._group_sizes: Counter[str] = Counter()
        self._scattered_futures: WeakKeyDictionary[TaskFuture[Any], _DaskFuture | None] = (
            WeakKeyDictionary()
        )

    @property
    def slot_count(self) -> int:
        return max(len(self._poll_slot_addresses()), 1)

    @property
    def is_large_cluster(self) -> bool:
        return self.slot_count > _MAX_SMALL_CLUSTER_SLOTS

    def submit_call(
        self, name: str, call: DeferredCall, inputs: list[TaskFuture[Any]], placement: PlacementHint
    ) -> _DaskFuture:
        remote_inputs = {
            future: remote_future
            for future in inputs
            if (remote_future := self._get_remote_future(future))
        }
        serialized_call = SerializedCall.from_call(
            name, self.requirements, call.inline_results(inputs, remote_inputs.__contains__)
        )
        return self._submit_serialized(
            serialized_call,
            [remote_inputs[future].pending for future in inputs if future in remote_inputs],
            placement,
        )

    def _get_remote_future(self, future: TaskFuture[Any]) -> _DaskFuture | None:
        """Return the cluster's future for `future`, or None if its result should be inlined.

        A large local result, such as one from before the cluster started, is scattered once.
        """
        if isinstance(future, _DaskFuture) and not future.is_prefetched:
            return future
        if future not in self._scattered_futures:
            scattered = self.scatter_value(future.result())
            self._scattered_futures[future] = (
                scattered if isinstance(scattered, _DaskFuture) else None
            )
        return self._scattered_futures[future]

    def scatter_value[T](self, value: T) -> TaskFuture[T]:
        serialized_call = SerializedCall.from_call(
            "shared", self.requirements, DeferredCall(identity, (value,))
        )
        return (
            CompletedFuture(value)
            if len(serialized_call.payload) <= MAX_INLINE_BYTES
            else self._submit_serialized(serialized_call, [], "near")
        )

    def _submit_serialized(
        self, serialized_call: SerializedCall, inputs: list[PendingFuture], placement: PlacementHint
    ) -> _DaskFuture:
        slot_addresses, sequence_number = self._poll_slot_addresses(), next(self._sequence_numbers)
        key: TaskKey = f"{serialized_call.name}-{sequence_number:012}{self._token}"
        is_round_robin = placement == "next"
        if placement == "free":
            # Dask queues a group of keys for whichever worker is free, once it has two tasks for
            # each. It would assign all those first tasks to the worker with their shared input.
            inputs_hash = uuid.uuid5(
                uuid.UUID(self._token), repr([dependency.key for dependency in inputs])
            ).hex
            key = group, _ = f"{serialized_call.name}-{inputs_hash}", sequence_number
            self._group_sizes[group] += 1
            is_round_robin = self._group_sizes[group] <= 2 * len(slot_addresses)
        slot_index = next(self._round_robin_counter) if is_round_robin else placement
        worker_address = (
            slot_addresses[slot_index % len(slot_addresses)]
            if isinstance(slot_index, int) and slot_addresses
            else None
        )
        is_pinned = isinstance(placement, int)
        return _DaskFuture(
            self, self.batcher.add_task(key, serialized_call, inputs, worker_address, is_pinned)
        )

    def wait_for_result[T](self, future: concurrent.futures.Future[T]) -> T:
        """Return the result of `future`, or raise ClusterError if there is no worker for too long.

        Dask would wait forever on a cluster that has lost all its workers.
        """
        last_worker_time = time.monotonic()
        while not concurrent.futures.wait([future], _WORKER_POLL_SECONDS).done:
            if self._poll_slot_addresses():
                last_worker_time = time.monotonic()
            elif time.monotonic() - last_worker_time > self.worker_timeout_seconds:
                raise ClusterError(
                    f"The cluster has had no worker for {self.worker_timeout_seconds:.0f} s."
                )
        return future.result()

    def _poll_slot_addresses(self) -> list[str]:
        if self.client.status != "running":
            raise ClusterError(_CONNECTION_LOST_MESSAGE)
        if time.monotonic() - self._last_poll_time >= _WORKER_POLL_SECONDS:
            with suppress(OSError):  # the client's status will show this shortly
                thread_counts = self.client.nthreads()
                self._slot_addresses = [
                    address
                    for address, thread_count in thread_counts.items()
                    for _ in range(thread_count)
                ]
            self._last_poll_time = time.monotonic()
        return self._slot_addresses


class _DaskFuture(TaskFuture[Any]):
    def __init__(self, executor: DaskExecutor, pending: PendingFuture) -> None:
        self.executor, self.pending, self.is_prefetched = executor, pending, False
        self._fetch_future: concurrent.futures.Future[Any] | None = None

    def prefetch_result(self) -> None:
        self.is_prefetched = True
        self._start_fetch().add_done_callback(partial(_release_future, self.pending))

    def _start_fetch(self) -> concurrent.futures.Future[Any]:
        if self._fetch_future is None:
            self._fetch_future = self._run_on_loop(
                _gather_result(self.executor.batcher, self.pending)
            )
        return self._fetch_future

    def _run_on_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.executor.batcher.loop)

    def result(self) -> Any:
        try:
            if not self.is_prefetched:
                self.executor.batcher.submit_now(self.pending)
            return self.executor.wait_for_result(self._start_fetch())
        except KilledWorker as error:
            raise KilledWorkerError(key_split(error.task)) from error
        except (concurrent.futures.CancelledError, ClosedClientError) as error:
            raise ClusterError(_CONNECTION_LOST_MESSAGE) from error

    def wait(self) -> None:
        completion: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.add_done_callback(partial(completion.set_result, None))
        self.executor.wait_for_result(completion)
        if self.executor.batcher.submit_now(self.pending).status in ("error", "cancelled"):
            self.result()  # raises the task's exception

    def cancel(self) -> None:
        with suppress(ClosedClientError):
            future = self.executor.batcher.submit_now(self.pending)
            # Let a fetch finish: Dask shares one request among fetches, and cancelling it
            # can fail every later fetch of the client.
            if not (self._fetch_future and future.done()):
                future.release()

    def add_done_callback(self, callback: Callable[[], None]) -> None:
        self._run_on_loop(_register_callback(self.executor.batcher, self.pending, callback))


async def _gather_result(batcher: TaskBatcher, pending: PendingFuture) -> Any:
    future = await batcher.await_submission(pending)
    return await future.client.gather(future, asynchronous=True)


async def _register_callback(
    batcher: TaskBatcher, pending: PendingFuture, callback: Callable[[], None]
) -> None:
    (await batcher.await_submission(pending)).add_done_callback(lambda _: callback())


def _release_future(pending: PendingFuture, _: object) -> None:
    if pending.future:
        pending.future.release()
