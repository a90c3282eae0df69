"""Executors for `run_tasks` that process images outside the calling process."""

from collections.abc import Callable, Sequence
from queue import LifoQueue


class PoolExecutor[Task, Output]:
    """Passes each task to an idle worker. A worker is a blocking function that runs one task at a time."""

    def __init__(self, workers: Sequence[Callable[[Task], Output]]) -> None:
        self.concurrency = len(workers)
        self._idle_workers: LifoQueue[Callable[[Task], Output]] = LifoQueue()  # Reuses started workers first.
        for worker in workers:
            self._idle_workers.put(worker)

    def process(self, task: Task, /) -> Output:
        worker = self._idle_workers.get()
        try:
            return worker(task)
        finally:
            self._idle_workers.put(worker)
