"""Library thread counts are 1 inside a task, and unchanged outside."""

import time

import cv2
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dsc import ImageClassifier
from dsc.runtime.job import Job
from tests.helpers import list_paths_and_labels


def get_thread_counts(_=None):
    blas_thread_counts = {
        pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
    }
    return cv2.getNumThreads(), blas_thread_counts


@pytest.fixture
def host_thread_counts():

    original_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    with threadpool_limits(2):
        yield get_thread_counts()
    cv2.setNumThreads(original_count)


def test_fit_and_predict_restore_thread_counts(host_thread_counts, textures, tmp_path):
    paths, labels = list_paths_and_labels(textures)
    ImageClassifier("pca", store=tmp_path / "store").fit(paths, labels).predict(paths)
    assert get_thread_counts() == host_thread_counts


def test_suspended_map_restores_thread_counts_after_tasks_finish(host_thread_counts):
    with Job() as job:
        results = job.map(get_thread_counts, range(3))
        assert next(results) == (1, {1})
        deadline = time.monotonic() + 30
        while get_thread_counts() != host_thread_counts and time.monotonic() < deadline:
            time.sleep(0.01)
        assert get_thread_counts() == host_thread_counts
        assert list(results) == [(1, {1})] * 2


def test_task_exception_restores_thread_counts(host_thread_counts):
    with pytest.raises(ZeroDivisionError), Job() as job:
        list(job.map(lambda value: 1 / value, range(-5, 50)))
    assert get_thread_counts() == host_thread_counts
