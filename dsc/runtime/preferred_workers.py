"""A scheduler plugin for tasks that prefer a specific worker."""

from typing import Any

from distributed import Scheduler, SchedulerPlugin

PINNED_ANNOTATION = "dsc-stays"  # the annotation of a task that no idle worker may steal


class PreferredWorkerPlugin(SchedulerPlugin):
    """A plugin that protects pinned tasks from work stealing, but reassigns them if a worker dies.

    Dask itself has only strict restrictions, which a worker's death makes unsatisfiable, and loose
    ones, which any idle worker overrides. A stolen shard would then share a worker in every pass.
    """

    name, idempotent = "dsc-preferred-workers", True

    async def start(self, scheduler: Scheduler) -> None:
        self._tasks = scheduler.tasks

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if not (task := self._tasks.get(key)):
            return
        if task.annotations and task.annotations.get(PINNED_ANNOTATION):
            task.loose_restrictions = finish != "processing"
        # After an interval with no worker, Dask would keep waiting for the lost one.
        if finish == "no-worker" and task.loose_restrictions:
            task.worker_restrictions = None
