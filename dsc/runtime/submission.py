"""Batched submission to Dask's scheduler, which accepts one graph faster than separate tasks."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import dask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, Future

from dsc.runtime.preferred_workers import PINNED_ANNOTATION

TaskKey = str | tuple[str, int]

_BATCH_WINDOW_SECONDS = 0.004


@dataclass(eq=False)
class PendingFuture:
    """A reference that keeps a task's result on the cluster. `future` is set on submission."""

    key: TaskKey
    future: Future | None = None


class TaskBatcher:
    """A buffer that collects tasks for a few milliseconds, and submits them as one graph."""

    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self.loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._reset_batch()

    def _reset_batch(self) -> None:
        self._tasks: dict[TaskKey, Task] = {}
        self._workers: dict[TaskKey, str] = {}
        self._pinned_keys: set[TaskKey] = set()
        # The client needs no notifications about tasks that it no longer references.
        self._referenced_futures: WeakSet[PendingFuture] = WeakSet()
        self._input_futures: list[Future] = []  # kept alive until their dependents are submitted

    def add_task(
        self,
        key: TaskKey,
        function: Callable[..., Any],
        inputs: list[PendingFuture],
        worker_address: str | None,
        is_pinned: bool = False,
    ) -> PendingFuture:
        """Add the task `function(*inputs)` to the batch.

        Dask may move it away from `worker_address`, unless `is_pinned` is true.
        """
        pending = PendingFuture(key)
        with self._lock:
            if not self._tasks:
                self.loop.call_soon_threadsafe(self._schedule_flush)
            self._tasks[key] = Task(
                key, function, *(TaskRef(dependency.key) for dependency in inputs)
            )
            self._input_futures += [dependency.future for dependency in inputs if dependency.future]
            self._referenced_futures.add(pending)
            if worker_address:
                self._workers[key] = worker_address
            if is_pinned:
                self._pinned_keys.add(key)
        return pending

    def submit_now(self, pending: PendingFuture) -> Future:
        """Return the task's Dask future, flushing the batch if the task is still in it."""
        with self._lock:
            if not pending.future:
                self._flush_batch()
        assert pending.future
        return pending.future

    async def await_submission(self, pending: PendingFuture) -> Future:
        """Return the task's Dask future on the client's event loop, after the batch window."""
        if not pending.future:
            await asyncio.sleep(_BATCH_WINDOW_SECONDS)
        return self.submit_now(pending)

    def _schedule_flush(self) -> None:
        def flush_if_current() -> None:
            # A caller that waits for one of these tasks gets the same exception.
            with self._lock, suppress(Exception):
                if self._tasks is scheduled_batch:
                    self._flush_batch()

        scheduled_batch = self._tasks
        self.loop.call_later(_BATCH_WINDOW_SECONDS, flush_if_current)

    def _flush_batch(self) -> None:
        if referenced_futures := list(self._referenced_futures):
            annotations = {
                "workers": self._workers.get,
                "allow_other_workers": True,
                PINNED_ANNOTATION: self._pinned_keys.__contains__,
            }
            graph = HighLevelGraph(
                {"dsc": MaterializedLayer(self._tasks, annotations)}, {"dsc": set()}
            )
            # Dask advises scattering a large value, but cannot recover one that was scattered.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
                # The oldest graph runs first, so that sums free their terms early.
                keys = [pending.key for pending in referenced_futures]
                futures = self._client.get(graph, keys, sync=False, fifo_timeout="0ms")
            for pending, future in zip(referenced_futures, futures, strict=True):
                pending.future = future
        self._reset_batch()
