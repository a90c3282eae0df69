import itertools
import threading
import time
from concurrent.futures import CancelledError
from contextlib import closing

import pytest

from masklike.batch.runner import ThreadExecutor, get_max_tasks_in_flight, run_tasks
from masklike.core.cancellation import raise_if_cancelled

TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def check_no_thread_leaks():
    threads_before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= threads_before


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("tasks", [[], [None, 0, (), ValueError()], list(range(100))])
def test_every_output_is_yielded_once(tasks, concurrency):
    outputs = run_tasks(ThreadExecutor(lambda task: task, concurrency), (task for task in tasks))
    assert sorted(map(repr, outputs)) == sorted(map(repr, tasks))


def test_tasks_run_in_exactly_concurrency_threads():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def get_thread_id(_task):
        barrier.wait()
        return threading.get_ident()

    assert len(set(run_tasks(ThreadExecutor(get_thread_id, 3), range(9)))) == 3


def test_outputs_are_yielded_in_order_of_completion():
    first_output_received = threading.Event()

    def process_task(task):
        assert task == "fast" or first_output_received.wait(TIMEOUT_SECONDS)
        return task

    outputs = run_tasks(ThreadExecutor(process_task, 2), ["slow", "fast"])
    assert next(outputs) == "fast"
    first_output_received.set()
    assert list(outputs) == ["slow"]


def test_a_task_is_requested_only_when_a_thread_is_idle():
    completed_tasks = []
    tasks = (len(completed_tasks) for _ in range(5))
    list(run_tasks(ThreadExecutor(completed_tasks.append, 1), tasks))
    assert completed_tasks == [0, 1, 2, 3, 4]


def test_a_blocked_task_iterator_does_not_delay_outputs():
    first_output_received = threading.Event()

    def generate_tasks():
        yield 1
        assert first_output_received.wait(TIMEOUT_SECONDS)
        yield 2

    outputs = run_tasks(ThreadExecutor(str, 2), generate_tasks())
    assert next(outputs) == "1"
    first_output_received.set()
    assert list(outputs) == ["2"]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_tasks_in_flight_are_bounded_while_the_caller_is_busy(concurrency):
    tasks, started = itertools.count(), threading.Semaphore(0)
    max_in_flight = get_max_tasks_in_flight(concurrency)
    with closing(run_tasks(ThreadExecutor(lambda _: started.release(), concurrency), tasks)) as outputs:
        next(outputs)
        assert all(started.acquire(timeout=TIMEOUT_SECONDS) for _ in range(max_in_flight))
        assert not started.acquire(timeout=0.05)
    assert next(tasks) == max_in_flight


def test_close_waits_for_running_tasks():
    started, may_finish, completed_tasks = threading.Event(), threading.Event(), []

    def process_task(task):
        if task == "slow":
            started.set()
            assert may_finish.wait(TIMEOUT_SECONDS)
        completed_tasks.append(task)

    outputs = run_tasks(ThreadExecutor(process_task, 2), ["fast", "slow"])
    next(outputs)
    assert started.wait(TIMEOUT_SECONDS)
    timer = threading.Timer(0.05, may_finish.set)
    timer.start()
    outputs.close()
    assert completed_tasks == ["fast", "slow"]
    timer.join()


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_a_task_error_is_raised_after_earlier_outputs_and_stops_the_run(error_type):
    def process_task(task):
        if task == 1:
            raise error_type
        return task

    tasks = itertools.count()
    outputs = run_tasks(ThreadExecutor(process_task, 1), tasks)
    assert next(outputs) == 0
    with pytest.raises(error_type):
        next(outputs)
    assert next(tasks) == 2


def test_a_task_iterator_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(run_tasks(ThreadExecutor(str, 3), (1 / divisor for divisor in (2, 1, 0))))


def test_closing_the_generator_cancels_running_tasks():
    started, cancelled_tasks = threading.Event(), []

    def run_until_cancelled(task):
        if task == "short":
            return started.wait(30)
        started.set()
        try:
            for _ in range(3000):
                raise_if_cancelled()
                time.sleep(0.01)
        except CancelledError:
            cancelled_tasks.append(task)
            raise

    outputs = run_tasks(ThreadExecutor(run_until_cancelled, 2), ["long", "short"])
    assert next(outputs)
    outputs.close()
    assert cancelled_tasks == ["long"]
