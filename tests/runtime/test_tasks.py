"""Task graphs give bit-identical results serially, on threads and on a cluster."""

import itertools
import threading
import time
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from distributed import get_worker

from dsc.errors import InputError
from dsc.parallel import (
    FAN_IN,
    PENDING_TASKS_PER_SLOT,
    SERIAL_EXECUTOR,
    CompletedFuture,
    Executor,
    gather_results,
)
from dsc.runtime.failures import KilledWorkerError
from dsc.runtime.images import map_images
from dsc.runtime.job import ClusterConfig, Job
from dsc.runtime.preferred_workers import PreferredWorkerPlugin
from dsc.runtime.submission import TaskBatcher
from tests.runtime.trial import start_in_process_cluster, wait_until


@pytest.fixture(scope="module")
def client():
    with start_in_process_cluster(3) as client:
        yield client


@pytest.fixture(params=["serial", "threads", "cluster"])
def executor(request, tmp_path):
    client = request.getfixturevalue("client") if request.param == "cluster" else None
    with Job(str(tmp_path), ClusterConfig(client)) as job:
        yield SERIAL_EXECUTOR if request.param == "serial" else job.map


def generate_noise(scale, seed):
    return scale * np.random.default_rng(seed).standard_normal(50, np.float32)


def sum_as_tree(terms):
    """Add adjacent terms level by level, as a reference for the tree reduction."""
    while len(terms) > 1:
        terms = [sum(terms[i : i + FAN_IN]) for i in range(0, len(terms), FAN_IN)]
    return terms[0]


@pytest.mark.parametrize("term_count", [1, 2, FAN_IN, FAN_IN + 1, FAN_IN**2, FAN_IN**2 + 11])
def test_map_sum_uses_fixed_tree_shape(executor, term_count):
    expected = sum_as_tree([generate_noise(3, seed) for seed in range(term_count)])
    assert np.array_equal(
        executor.map_sum(
            partial(generate_noise, executor.scatter_value(3)), range(term_count)
        ).result(),
        expected,
    )


def test_map_sum_adds_tuple_fields_and_concatenates_lists():
    class PartialSum(NamedTuple):
        count: int
        items: list

    assert SERIAL_EXECUTOR.map_sum(
        lambda value: PartialSum(value, [value]), range(9)
    ).result() == PartialSum(36, [*range(9)])


def test_futures_are_accepted_as_arguments_and_items(executor):
    squares = list(executor.map_futures(lambda value: value * value, range(4)))
    total = executor.submit(sum, squares)
    pairs = executor(
        partial(lambda offset, pair: offset + pair[0] - pair[1], total),
        [(square, 1) for square in squares],
    )
    assert list(pairs) == [13, 14, 17, 22]


def test_large_arguments_are_broadcast_in_binomial_tree(executor, monkeypatch):
    monkeypatch.setattr("dsc.runtime.dask_executor._MAX_SMALL_CLUSTER_SLOTS", 0)
    add_ten = partial(np.add, executor.scatter_value(10))
    assert list(executor(add_ten, range(7), has_large_arguments=True)) == [*range(10, 17)]

    class HopCountingExecutor(Executor):
        slot_count, is_large_cluster = 16, True

        def submit_call(self, name, call, inputs, placement):
            future = super().submit_call(name, call, inputs, placement)
            future.hop_count = max(getattr(dependency, "hop_count", 0) for dependency in inputs) + (
                name == "relay"
            )
            return future

    hop_counts = [
        future.hop_count
        for future in HopCountingExecutor().map_futures(abs, range(32), has_large_arguments=True)
    ]
    assert hop_counts == 2 * [1 + index.bit_count() for index in range(16)]


@pytest.mark.parametrize("max_small_cluster_slots", [0, 4])
def test_replication_gives_every_reader_complete_value(
    executor, monkeypatch, max_small_cluster_slots
):
    monkeypatch.setattr(
        "dsc.runtime.dask_executor._MAX_SMALL_CLUSTER_SLOTS", max_small_cluster_slots
    )
    pieces = list(executor.map_futures(np.arange, range(1, 12)))
    expected = np.concatenate([np.arange(size) for size in range(1, 12)])
    readers = list(executor.join_and_replicate(np.concatenate, pieces, 5))
    assert len(readers) == 5
    assert all(np.array_equal(reader.result(), expected) for reader in readers)


def test_background_map_submits_all_tasks(executor):
    items = iter(range(100))
    results = executor(abs, items, background=True)
    assert next(items, None) is None
    assert executor.submit(abs, -1).result() == 1
    assert list(results) == [*range(100)]


def test_wait_raises_task_exception(executor):
    executor.submit(abs, 1).wait()
    with pytest.raises(ZeroDivisionError):
        executor.submit(divmod, 1, 0).wait()


def test_worker_index_maps_to_stable_address(client, tmp_path):
    from distributed import get_worker

    with Job(str(tmp_path), ClusterConfig(client)) as job:
        addresses = [
            job.map.submit_to_worker(index, lambda: get_worker().address).result()
            for index in range(6)
        ]
    assert addresses[:3] == addresses[3:] and len(set(addresses)) == 3


def test_task_for_lost_worker_runs_on_new_worker():
    with start_in_process_cluster(1) as client:
        client.register_plugin(PreferredWorkerPlugin())
        scheduler = client.cluster.scheduler
        lost_address = next(iter(scheduler.workers))
        client.cluster.scale(0)
        wait_until(lambda: not scheduler.workers)
        batcher = TaskBatcher(client)
        future = batcher.submit_now(batcher.add_task("late", partial(abs, -2), [], lost_address))
        wait_until(lambda: scheduler.unrunnable)
        client.cluster.scale(1)
        assert future.result(timeout=30) == 2


def sleep_and_get_address():
    time.sleep(0.3)
    return get_worker().address


def test_idle_workers_do_not_steal_pinned_tasks(client, tmp_path):
    with Job(str(tmp_path), ClusterConfig(client)) as job:
        assert (
            len(
                set(
                    gather_results(
                        [job.map.submit_to_worker(1, sleep_and_get_address) for _ in range(8)]
                    )
                )
            )
            == 1
        )


def test_job_retries_until_same_task_name_fails_twice(tmp_path):
    task_names = ["add", "measure", "add", "advance"]

    def raise_worker_error():
        raise KilledWorkerError(task_names.pop(0))

    with Job(str(tmp_path)) as job, pytest.raises(KilledWorkerError, match="add task"):
        job.run_with_retries(raise_worker_error)
    assert task_names == ["advance"]


def test_only_large_values_are_scattered_and_only_once(client, tmp_path, monkeypatch):
    task_names, original_add = [], TaskBatcher.add_task
    monkeypatch.setattr(
        TaskBatcher,
        "add_task",
        lambda *arguments: task_names.append(arguments[2].name) or original_add(*arguments),
    )
    small_future, large_future = CompletedFuture(np.ones(10)), CompletedFuture(np.ones(100_000))
    with Job(str(tmp_path), ClusterConfig(client)) as job:
        lengths = [
            job.map.submit(len, value).result() for value in (small_future, large_future) * 3
        ]
    assert lengths == [10, 100_000] * 3
    assert task_names.count("shared") == 1


def test_exception_propagates_to_dependent_task(executor):
    with pytest.raises(ZeroDivisionError):
        executor.submit(abs, executor.map_sum(lambda value: 1 / value, range(9))).result()


def test_map_consumes_bounded_window_of_infinite_iterator(executor):
    items = itertools.count()
    assert list(itertools.islice(executor(abs, items), 20)) == [*range(20)]
    assert next(items) <= 20 + PENDING_TASKS_PER_SLOT * executor.slot_count


def test_abandoned_maps_leave_client_usable(client, tmp_path):
    with Job(str(tmp_path), ClusterConfig(client)) as job:
        for index in range(30):
            assert next(job.map(abs, itertools.count(index))) == index


def test_threaded_sum_frees_terms_incrementally():
    live_references, live_counts, lock = [], [], threading.Lock()

    def create_term(_):
        array = np.ones(3)
        with lock:
            live_references[:] = [
                reference for reference in live_references if reference() is not None
            ] + [weakref.ref(array)]
            live_counts.append(len(live_references))
        return array

    with Job() as job:
        assert job.map.map_sum(create_term, range(1000)).result()[0] == 1000
        assert max(live_counts) <= FAN_IN * (job.map.slot_count + 2)


def test_cluster_results_stay_distributed_across_workers(client, tmp_path):
    from distributed import get_worker

    with (
        Job(str(tmp_path), ClusterConfig(client)) as job,
        job.open_task_stage("Summing") as executor,
    ):
        initial_keys = {key for keys in client.has_what().values() for key in keys}
        futures = list(executor.map_futures(lambda _: [get_worker().address], range(6)))
        assert len(set(executor.map_sum(list, futures).result())) == 3
        new_keys = {key for keys in client.has_what().values() for key in keys} - initial_keys
        assert sum(key.startswith("<lambda>") for key in new_keys) == 6
    assert job.finished_stages[-1].done_count == 12


class CrashingExecutor(Executor):
    """An executor that fails on its first block, and on any with the image "poison"."""

    has_failed = False

    def __call__(self, function, items, background=False):
        for block in list(items):
            if "poison" in block or not self.has_failed:
                self.has_failed = True
                raise KilledWorkerError("read")
            yield function(block)


def test_map_images_retries_valid_block_and_names_crashing_image(monkeypatch):
    monkeypatch.setattr(Job, "map", CrashingExecutor())
    results = map_images(Job(), list, [["a", "b"], ["c"], ["d", "poison"]])
    assert [next(results), next(results)] == [["a", "b"], ["c"]]
    with pytest.raises(InputError, match="poison kills every worker"):
        next(results)
