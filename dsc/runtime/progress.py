"""Progress of a job's stages, estimates of the remaining time, and the observer interface."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

_PRIOR_SECONDS = 10.0  # the plan's estimate has the weight of this much measured time


class PlannedStep(Protocol):
    """The resource estimate that a job needs for an upcoming step."""

    @property
    def name(self) -> str: ...

    @property
    def seconds(self) -> float:
        """The time on one core for the work that is not cached yet."""

    @property
    def client(self) -> int:
        """Peak bytes of memory in this process."""

    @property
    def worker(self) -> int:
        """Peak bytes of memory in each worker."""


class EtaEstimator:
    """An estimator of a job's remaining time, which scales the plan by the measured speed."""

    def __init__(self, steps: Sequence[PlannedStep] = ()) -> None:
        self.slot_count = 1  # tasks that run concurrently
        self.running_stages: list[StageProgress] = []
        self._core_seconds_by_name: dict[str, float] = {}
        self._measured_seconds = self._planned_seconds = _PRIOR_SECONDS
        self.set_remaining_steps(steps, ())

    def set_remaining_steps(
        self, current: Sequence[PlannedStep], later: Sequence[PlannedStep]
    ) -> None:
        """Move to a pipeline stage: `current` are its steps, and `later` those of later stages."""
        self._current_steps, self._later_steps = list(current), list(later)
        self._core_seconds_by_name |= {
            step.name: step.seconds for step in reversed([*current, *later])
        }

    def begin_step(self, name: str) -> float:
        """Return the core-seconds planned for a step.

        Only a step of the current pipeline stage advances the plan; those before it were cached.
        """
        names = [step.name for step in self._current_steps]
        if name in names:
            del self._current_steps[: names.index(name) + 1]
        return self._core_seconds_by_name.get(name, 0.0)

    def end_stage(self, stage: StageProgress) -> None:
        self.running_stages = [other for other in self.running_stages if other is not stage]
        if stage.planned_core_seconds:
            self._measured_seconds += stage.duration_seconds
            self._planned_seconds += stage.planned_core_seconds / self.slot_count

    def estimate_remaining_seconds(self, stage: StageProgress) -> float:
        """Estimate the time until the job ends, from `stage` and any concurrent stages."""
        return max(map(self._estimate_from_stage, [stage, *self.running_stages]))

    def _estimate_from_stage(self, stage: StageProgress) -> float:
        elapsed_seconds = time.perf_counter() - stage.start_time
        stage_planned_seconds = stage.planned_core_seconds / self.slot_count
        measured_seconds, expected_seconds = self._measured_seconds, self._planned_seconds
        planned_remaining_seconds = max(
            stage_planned_seconds * measured_seconds / expected_seconds - elapsed_seconds, 0
        )
        done_fraction = min(stage.done_count / stage.total_count, 1) if stage.total_count else 0
        stage_remaining_seconds = (
            elapsed_seconds * (1 - done_fraction) / done_fraction
            if done_fraction
            else planned_remaining_seconds
        )
        if stage.is_open_ended:  # more tasks will be submitted than have been counted
            stage_remaining_seconds = max(stage_remaining_seconds, planned_remaining_seconds)
        elif stage_planned_seconds:
            measured_seconds, expected_seconds = (
                measured_seconds + elapsed_seconds,
                expected_seconds + stage_planned_seconds * done_fraction,
            )
        later_core_seconds = sum(step.seconds for step in self._current_steps + self._later_steps)
        return (
            stage_remaining_seconds
            + later_core_seconds / self.slot_count * measured_seconds / expected_seconds
        )


@dataclass(eq=False)
class StageProgress:
    """The progress of one stage: `done_count` of `total_count` units."""

    name: str
    total_count: int = 0
    unit: str = "tasks"
    done_count: int = 0
    detail: str = ""  # such as the latest objective value
    duration_seconds: float = 0.0  # set when it ends
    start_time: float = field(default_factory=time.perf_counter)
    completion_time: float = 0.0  # when its last task ended, if that was in the background
    planned_core_seconds: float = 0.0
    eta_estimator: EtaEstimator = field(default_factory=EtaEstimator, repr=False)
    subject: str = ""  # what the stage belongs to, such as one method of a comparison
    # The latest values of `detail` in each series, such as each dictionary's objectives.
    recent_details: dict[Hashable, list[str]] = field(default_factory=dict)

    @property
    def is_open_ended(self) -> bool:
        return self.unit == "tasks" or not self.done_count

    def estimate_remaining_seconds(self) -> float:
        """Estimate the time until the job ends: this stage and those planned after it."""
        return self.eta_estimator.estimate_remaining_seconds(self)


class JobStatus(NamedTuple):
    """A snapshot of a job's progress."""

    stages: list[StageProgress]  # the finished stages, then the running ones
    subject: str
    elapsed_seconds: float
    remaining_seconds: float  # 0 if the plan gives no estimate


class JobObserver:
    """A receiver of a job's messages and progress. This base class ignores them."""

    def show_info(self, message: str) -> None:
        """Show a one-line info message."""

    def show_warning(self, message: str) -> None:
        """Show a one-line warning; by default, as an info message."""
        self.show_info(message)

    def begin_stage(self, stage: StageProgress) -> None: ...

    def update_stage(self, stage: StageProgress) -> None: ...

    def end_stage(self, stage: StageProgress) -> None: ...
