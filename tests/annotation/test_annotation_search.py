"""The scheduling of `BackgroundSearch`, with a mock job and workspace."""

import threading
import time
from contextlib import closing
from unittest.mock import Mock

import pytest

from masklike.annotation.search import BackgroundSearch
from masklike.annotation.status_index import ImageStatus
from masklike.core.cancellation import raise_if_cancelled
from masklike.core.errors import OutputError

IMAGE_COUNT = 4


def wait_until_idle(search):
    deadline = time.monotonic() + 30
    while search.is_busy:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get_processed_items(job):
    return [call.args[0] for call in job.process.call_args_list]


@pytest.fixture
def job():
    return Mock(run_config={"min_score": 0.5}, process=Mock(return_value=()))


@pytest.fixture
def search():
    workspace = Mock(items=range(IMAGE_COUNT))
    statuses = [ImageStatus(id=index, name=f"{index}.png") for index in range(IMAGE_COUNT)]
    workspace.status_index = Mock(statuses=statuses, refresh_image=lambda index: (statuses[index], None))
    workspace.run_folder = Mock(
        is_complete=lambda item: False, update_result=lambda item, process: process(item)
    )
    with closing(BackgroundSearch(workspace, worker_count=1)) as search:
        yield search


def test_priorities_set_during_a_pause_apply_to_the_first_task(search, job):
    with search.pause():
        search.set_job(job, "new")
        search.set_visible_images([3, 1])
    wait_until_idle(search)
    assert get_processed_items(job) == [3, 1, 0, 2]


def test_failure_stops_the_search_and_resume_retries_the_image(search, job):
    job.process.side_effect = OutputError("The disk is full.")
    search.set_job(job, "new")
    wait_until_idle(search)
    assert (search.is_stopped, search.remaining_count) == (True, IMAGE_COUNT)
    assert search.error == "The disk is full."
    job.process.side_effect = None
    search.set_stopped(False)
    wait_until_idle(search)
    assert get_processed_items(job) == [0, 1, 2, 3, 0]


def test_close_cancels_the_active_task(search, job):
    started, finished = threading.Event(), threading.Event()

    def run_until_cancelled(_):
        started.set()
        for _ in range(3000):
            raise_if_cancelled()
            time.sleep(0.01)
        finished.set()

    job.process.side_effect = run_until_cancelled
    search.set_job(job, "new")
    assert started.wait(30)
    search.close()
    assert not finished.is_set() and not search.error
