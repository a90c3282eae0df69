"""Merge concurrent calls from several threads into batches."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future


class DynamicBatcher[Input, Output]:
    """One of the calling threads at a time processes the queued inputs, and the others wait."""

    def __init__(self) -> None:
        self._queue: dict[Hashable, tuple[Input, Future[Output]]] = {}
        self._condition = threading.Condition()
        self._leader_id: int | None = None  # The thread that is processing a batch.

    def submit(
        self, key: Hashable, item: Input, process: Callable[[list[Input]], Sequence[Output]]
    ) -> Output:
        """Queue `item` and block until its output is ready.

        Args:
            key: Queued items with equal keys are processed once.
            item: The input.
            process: Maps the queued inputs, oldest first, to the outputs of as many as fit in one batch.
                An exception that it raises fails only the oldest input.
        """
        with self._condition:
            _, future = self._queue.setdefault(key, (item, Future()))
        try:
            while requests := self._acquire_leadership(future):
                self._process_batch(requests, process)
                self._release_leadership()
        finally:
            self._release_leadership()  # A KeyboardInterrupt can arrive anywhere above.
        return future.result()

    def _acquire_leadership(self, future: Future[Output]) -> list[tuple[Input, Future[Output]]]:
        """Wait until no thread is processing and return the queue, or nothing once `future` is done."""
        with self._condition:
            self._condition.wait_for(lambda: future.done() or self._leader_id is None)
            if future.done():
                return []
            self._leader_id = threading.get_ident()
            return list(self._queue.values())

    def _release_leadership(self) -> None:
        with self._condition:
            if self._leader_id == threading.get_ident():
                self._queue = {key: request for key, request in self._queue.items() if not request[1].done()}
                self._condition.notify_all()
                self._leader_id = None

    def _process_batch(
        self, requests: list[tuple[Input, Future[Output]]], process: Callable[[list[Input]], Sequence[Output]]
    ) -> None:
        items, futures = zip(*requests, strict=True)
        try:
            for future, output in zip(futures, process(list(items)), strict=False):
                future.set_result(output)
        except Exception as error:
            futures[0].set_exception(error)
