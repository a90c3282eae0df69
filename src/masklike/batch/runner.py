"""The one loop that runs tasks concurrently. The command, the app and evaluation all use it."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from queue import Queue, ShutDown
from typing import Protocol

from masklike.core.cancellation import cancel_on


class Executor[Task, Output](Protocol):
    """Where tasks run: in the runner's threads, in child processes or on Ray."""

    @property
    def concurrency(self) -> int:
        """The number of threads that call `process` at once."""

    def process(self, task: Task, /) -> Output:
        """Run one task, blocking until its output is ready."""


@dataclass(frozen=True)
class ThreadExecutor[Task, Output]:
    """Calls `function` directly in the runner's threads."""

    function: Callable[[Task], Output]
    concurrency: int

    def process(self, task: Task, /) -> Output:
        return self.function(task)


@dataclass(frozen=True)
class _WorkerExit:
    error: BaseException | None = None


def get_max_tasks_in_flight(concurrency: int) -> int:
    """Return the most tasks that `run_tasks` has started and its caller has not finished handling."""
    return 2 * concurrency + 1


def run_tasks[Task, Output](executor: Executor[Task, Output], tasks: Iterable[Task]) -> Generator[Output]:
    """Run tasks concurrently and yield their outputs in order of completion.

    Closing the generator starts no further task, and cancels the running ones at their next network call.

    Args:
        executor: Runs each task.
        tasks: Advanced by one worker thread at a time, and only when that thread is idle, so the caller can
            choose each task as late as possible. It may block, but must end before the generator is closed.

    Raises:
        Exception: The first one that `tasks` or `executor.process` raises.
    """
    iterator, iterator_lock, stopped = iter(tasks), threading.Lock(), threading.Event()
    closed = threading.Event()
    # Bounded, so that outputs do not accumulate behind a slow caller.
    messages: Queue[tuple[Output] | _WorkerExit] = Queue(executor.concurrency)

    def claim_task() -> list[Task]:
        with iterator_lock:
            return [] if stopped.is_set() else list(islice(iterator, 1))

    def run_worker() -> None:
        worker_exit = _WorkerExit()
        try:
            with cancel_on(closed):
                while claimed := claim_task():
                    messages.put((executor.process(claimed.pop()),))
        except BaseException as error:
            stopped.set()  # The caller may be slow to see the error, and no task must start meanwhile.
            worker_exit = _WorkerExit(error)
        with suppress(ShutDown):
            messages.put(worker_exit)

    with ThreadPoolExecutor(executor.concurrency) as pool:
        try:
            workers = [pool.submit(run_worker) for _ in range(executor.concurrency)]
            for _ in workers:
                while not isinstance(message := messages.get(), _WorkerExit):
                    yield message[0]
                if message.error is not None:
                    raise message.error
        finally:
            stopped.set()
            closed.set()
            messages.shutdown(immediate=True)
