import threading
from collections import deque

from masklike.batch.runner import ThreadExecutor, run_tasks
from masklike.evaluation.measurement import _schedule_by_thread


def run_in_lockstep(group_sizes):
    """Run (group, index) tasks on two threads that advance together; return each task's thread."""
    barrier = threading.Barrier(2, timeout=60)

    def get_thread(task):
        barrier.wait()
        return task, threading.get_ident()

    groups = (deque((group, index) for index in range(size)) for group, size in enumerate(group_sizes))
    return dict(run_tasks(ThreadExecutor(get_thread, 2), _schedule_by_thread(groups)))


def test_tasks_of_one_group_run_on_one_thread():
    threads = run_in_lockstep([3, 3, 3, 3])
    assert len(threads) == 12
    assert all(thread == threads[group, 0] for (group, _), thread in threads.items())


def test_idle_thread_joins_unfinished_group():
    threads = run_in_lockstep([1, 5])
    assert len(threads) == 6
    assert len({threads[1, index] for index in range(5)}) == 2
