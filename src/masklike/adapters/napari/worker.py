"""Run one cancellable job at a time outside the viewer's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from masklike.core.cancellation import cancel_on, raise_if_cancelled


class BackgroundJob:
    """Starts `function(report_progress)` in a thread. It touches no Qt object, so the widget polls it.

    Attributes:
        future: The function's value or exception, which is `CancelledError` after `cancel`.
        progress: The latest finished and total counts. A total of 0 is unknown.
    """

    def __init__(self, function: Callable[[Callable[[int, int], None]], Any]) -> None:
        self.progress = 0, 0
        self._cancelled = threading.Event()
        executor = ThreadPoolExecutor(1)
        self.future: Future[Any] = executor.submit(self._run_function, function)
        executor.shutdown(wait=False)

    def request_cancellation(self) -> None:
        """Stop the function at its next network call or progress report."""
        self._cancelled.set()

    def _run_function(self, function: Callable[[Callable[[int, int], None]], Any]) -> Any:
        with cancel_on(self._cancelled):
            return function(self._report_progress)

    def _report_progress(self, finished_count: int, total_count: int) -> None:
        self.progress = finished_count, total_count
        raise_if_cancelled()
