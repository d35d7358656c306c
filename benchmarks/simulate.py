"""Simulate a job on many workers, on Dask's own scheduler. scaling/README.md has the method.

    python benchmarks/simulate.py caltech256 PHOTOS --work traces --method nllsc-ci
    python benchmarks/simulate.py million PHOTOS --work traces

PHOTOS has class directories of real photographs. The job's trace is saved in --work, and reused
if it exists. Record and replay it on an idle machine.
"""

import argparse
import pickle
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scaling.replay import replay_trace
from scaling.stubs import SOLVER_TASKS, TaskStubs, patch_solver_convergence
from scaling.trace import BETWEEN_STAGES, TraceEvent, TraceRecorder

import dsc
from dsc.api.options import TrainOptions
from dsc.api.train import train_model
from dsc.datasets.listing import list_labelled_images
from dsc.runtime.gc_tuning import tune_gc
from dsc.runtime.job import Job
from dsc.runtime.warmup import ensure_kernels_compiled
from dsc.thread_limits import limit_to_one_thread

SAMPLE_SIZE = 256


class Case(NamedTuple):
    image_count: int
    class_count: int
    worker_count: int
    train_per_class: int | None = None  # of `evaluate`; None runs `train`


CASES = {
    "caltech256": Case(30_607, 257, 64, 60),
    "100k": Case(100_000, 10, 64),
    "million": Case(1_000_000, 10, 256),
}


def record_trace(case: Case, method: str, directory: str, work_directory: Path) -> list[TraceEvent]:
    ensure_kernels_compiled()
    photos = list_labelled_images(directory).paths
    sample = photos[:: max(len(photos) // SAMPLE_SIZE, 1)][:SAMPLE_SIZE]
    # Sorted, because the stubs number the images in the order of the scan.
    indices = np.random.default_rng(0).integers(len(sample), size=case.image_count)
    paths = sorted(sample[index] for index in indices)
    labels = [index % case.class_count for index in range(case.image_count)]
    with (
        TemporaryDirectory(dir=work_directory) as store,
        limit_to_one_thread(),
        patch.object(Job, "get_executor", lambda job: recorder),
        TaskStubs(sample, case.class_count).patch_tasks(),
    ):
        recorder = TraceRecorder(case.worker_count, () if case.train_per_class else SOLVER_TASKS)
        options = {"method": method, "store": store, "observer": recorder}
        if case.train_per_class:
            dsc.evaluate(paths, labels, train_per_class=case.train_per_class, repeats=1, **options)
        else:
            with patch_solver_convergence():
                train_model(TrainOptions(images=paths, labels=labels, **options))
        recorder.record_event("stage", BETWEEN_STAGES)
    return list(recorder.events)


def print_stage_table(
    events: list[TraceEvent], simulated_seconds: dict[str, float], worker_count: int
) -> None:
    rows, stage = defaultdict(lambda: np.zeros(4)), BETWEEN_STAGES
    for seconds, event_type, payload in events:
        rows[stage][3] += seconds
        if event_type == "start":
            rows[stage][:2] += 1, payload.seconds
            rows[stage][2] = max(rows[stage][2], payload.seconds)
        stage = payload if event_type == "stage" else stage
    print("| Stage | Tasks | In tasks, s | The longest | On the client, s | Simulated, s |")
    print("|---|---|---|---|---|---|")
    for name, (task_count, total_seconds, max_seconds, client_seconds) in rows.items():
        elapsed = f"{simulated_seconds[name]:.1f}" if simulated_seconds else ""
        print(
            f"| {name} | {task_count:,.0f} | {total_seconds:,.1f} | {max_seconds:.2f} | "
            f"{client_seconds:.1f} | {elapsed} |"
        )
    if simulated_seconds:
        task_seconds, elapsed = (
            sum(row[1] for row in rows.values()),
            sum(simulated_seconds.values()),
        )
        print(
            f"\n{task_seconds:,.0f} s of tasks in {elapsed:.1f} s on {worker_count} workers: "
            f"{task_seconds / elapsed:.1f}×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("case", choices=CASES)
    parser.add_argument("directory")
    parser.add_argument("--work", type=Path, required=True, help="for traces and a store")
    parser.add_argument("--method", default="residual")
    parser.add_argument("--processes", type=int, default=2, help="processes hosting the workers")
    parser.add_argument("--record-only", action="store_true")
    options = parser.parse_args()
    case = CASES[options.case]
    tune_gc()
    options.work.mkdir(parents=True, exist_ok=True)
    trace_path = options.work / f"{options.case}-{options.method}.pickle"
    if not trace_path.exists():
        events = record_trace(case, options.method, options.directory, options.work)
        trace_path.write_bytes(pickle.dumps(events))
    events, worker_count = pickle.loads(trace_path.read_bytes()), case.worker_count
    print_stage_table(
        events,
        {} if options.record_only else replay_trace(events, worker_count, options.processes),
        worker_count,
    )


if __name__ == "__main__":
    main()
