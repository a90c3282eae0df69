"""Schedule background prediction: visible images first, and paused while the user edits."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple

from masklike.annotation.status_index import ImageStatus
from masklike.annotation.workspace import Workspace
from masklike.batch.job import Job
from masklike.batch.runner import ThreadExecutor, run_tasks
from masklike.core.cancellation import cancel_on
from masklike.core.errors import MasklikeError

logger = logging.getLogger(__name__)

_FINAL_INFERENCE_SECONDS = 10


class _Task(NamedTuple):
    job: Job | None  # None permits no inference.
    image_index: int
    generation: int
    is_search: bool
    is_refresh: bool


class BackgroundSearch:
    """Keeps every image's result up to date with `job`, by feeding `run_tasks` in priority order.

    An image needs either a search (new scores) or a refresh (a check of its files, or a new threshold).
    Stopping suspends only searches, so existing predictions can still be thresholded and exported.

    Attributes:
        error: The failure that stopped the search, if any.
        finished_count: The number of tasks that may have changed a result or a file.
    """

    def __init__(self, workspace: Workspace, worker_count: int) -> None:
        self.job: Job | None = None
        self.is_stopped, self.error = False, ""
        self.finished_count = self._generation = 0
        self._workspace, self._config_hash = workspace, ""
        self._search_queue: OrderedDict[int, None] = OrderedDict()
        self._refresh_queue: OrderedDict[int, None] = OrderedDict()
        self._active_searches: set[int] = set()
        self._visible_indices: Sequence[int] = ()
        self._active_task_count, self._pause_count, self._paused_until = 0, 0, 0.0
        self._closed = threading.Event()
        self._condition = threading.Condition()
        outputs = run_tasks(ThreadExecutor(self._run_task, worker_count), iter(self._wait_for_task, None))
        # Each task stores its own result, so this thread only drains the runner.
        self._thread = threading.Thread(target=lambda: deque(outputs, maxlen=0), daemon=True)
        self._thread.start()

    @property
    def remaining_count(self) -> int:
        return len(self._search_queue) + len(self._active_searches)

    @property
    def is_busy(self) -> bool:
        has_searches = self._search_queue and not self.is_stopped
        return bool(self._active_task_count or self._refresh_queue or has_searches)

    @property
    def has_visible_tasks(self) -> bool:
        """Whether a visible image is being searched, or will be."""
        queue = {} if self.is_stopped else self._search_queue
        return any(index in queue or index in self._active_searches for index in self._visible_indices)

    @property
    def is_paused(self) -> bool:
        return self._pause_count > 0 or time.monotonic() < self._paused_until

    def set_job(self, job: Job | None, config_hash: str = "", *, refresh_all: bool = False) -> None:
        """Queue every image for `job`, which must have been passed to `RunFolder.start_job`.

        Args:
            job: None permits no inference.
            config_hash: The `ImageStatus.config_hash` of the job's predictions.
            refresh_all: Also refresh the stale predictions, because the threshold or classes have changed.
        """
        with self._lock_and_notify():
            self.job, self._config_hash = job, config_hash
            self._generation += 1
            self._search_queue.clear()
            self._active_searches.clear()
            # Most recently predicted first: many images overflow the feature cache, which is LRU.
            statuses = self._workspace.status_index.statuses
            for status in sorted(statuses, key=lambda each: -each.revision * (each.state == "predicted")):
                needs_search = job is not None and self._is_stale(status)
                if needs_search:
                    self._search_queue[status.id] = None
                if status.state != "pending" and (refresh_all or not needs_search):
                    self._refresh_queue[status.id] = None

    def requeue_image(self, index: int) -> None:
        """Queue an image whose result the user has changed. It is predicted even if the search is stopped."""
        with self._lock_and_notify():
            self._search_queue.pop(index, None)
            self._refresh_queue[index] = None

    def set_visible_images(self, indices: Sequence[int]) -> None:
        """Process these images first, in this order."""
        with self._lock_and_notify():
            self._visible_indices = indices

    def set_stopped(self, is_stopped: bool, error: str = "") -> None:
        with self._lock_and_notify():
            self.is_stopped, self.error = is_stopped, error

    @contextmanager
    def pause(self, cooldown_seconds: float = 0) -> Iterator[None]:
        """Start no task within the block, or for `cooldown_seconds` after it."""
        with self._lock_and_notify():
            self._pause_count += 1
        try:
            yield
        finally:
            with self._lock_and_notify():
                self._pause_count -= 1
                self._paused_until = max(self._paused_until, time.monotonic() + cooldown_seconds)

    def cancel_cooldown(self) -> None:
        with self._lock_and_notify():
            self._paused_until = 0

    def wait_for_refreshes(self) -> None:
        """Block until every existing prediction reflects the job's threshold."""
        with self._condition:
            self._condition.wait_for(lambda: self._closed.is_set() or not self._refresh_queue)
        with self.pause(), self._condition:
            self._condition.wait_for(lambda: not self._active_task_count)

    def close(self) -> None:
        """Cancel the searches and finish the refreshes. Those that need inference get a time limit."""
        with self._lock_and_notify():
            self._closed.set()
        self._thread.join()
        timeout = threading.Event()
        timer = threading.Timer(_FINAL_INFERENCE_SECONDS, timeout.set)
        timer.start()
        try:
            visible = [index for index in self._visible_indices if index in self._refresh_queue]
            for index in dict.fromkeys([*visible, *self._refresh_queue]):
                if self.job and index not in self._search_queue and not timeout.is_set():
                    with suppress(CancelledError), cancel_on(timeout):
                        self._update_result(self.job, index)
                        continue
                self._update_result(None, index)
        finally:
            timer.cancel()

    @contextmanager
    def _lock_and_notify(self) -> Iterator[None]:
        with self._condition:
            yield
            self._condition.notify_all()

    def _is_stale(self, status: ImageStatus) -> bool:
        return status.state in ("pending", "predicted") and status.config_hash != self._config_hash

    def _wait_for_task(self) -> _Task | None:
        """Block until an image may start, then dequeue it. Return None after `close`."""
        with self._condition:
            while not self._closed.is_set():
                if not self.is_paused and (task := self._dequeue_task()):
                    self._active_task_count += 1
                    return task
                self._condition.wait(max(self._paused_until - time.monotonic(), 0) or 1)
        return None

    def _dequeue_task(self) -> _Task | None:
        """Select a visible image, else a refresh, else a search. Refreshing a stale image is no search."""
        searches, refreshes = {} if self.is_stopped else self._search_queue, self._refresh_queue
        visible = next((x for x in self._visible_indices if x in searches or x in refreshes), None)
        if (index := next(chain(refreshes, searches), None) if visible is None else visible) is None:
            return None
        is_refresh = index in refreshes
        is_search = index in searches and (visible is not None or not is_refresh)
        refreshes.pop(index, None)
        if is_search:
            del self._search_queue[index]
            self._active_searches.add(index)
        job = None if index in self._search_queue else self.job
        return _Task(job, index, self._generation, is_search, is_refresh)

    def _run_task(self, task: _Task) -> None:
        index, is_finished = task.image_index, False
        try:
            with suppress(CancelledError), cancel_on(self._closed):
                self._update_result(task.job, index)
                is_finished = True
        except Exception as error:  # Not specific to the image: a full disk or a model failure.
            with self._lock_and_notify():
                self._search_queue.update({index: None, **self._refresh_queue})
                self._refresh_queue.clear()
                self.set_stopped(True, report_error(error))
            task = task._replace(is_refresh=False)
        finally:
            with self._lock_and_notify():
                if task.is_refresh and not (is_finished and task.generation == self._generation):
                    self._refresh_queue[index] = None  # Its result was discarded.
                if task.is_search and not is_finished:
                    self._search_queue[index] = None
                self._active_task_count -= 1
                self._active_searches.discard(index)

    def _update_result(self, job: Job | None, index: int) -> None:
        item, run_folder = self._workspace.items[index], self._workspace.run_folder
        if not run_folder.is_complete(item):
            run_folder.update_result(item, job.process if job else None)
            run_folder.restore_overlay(item)
            self.finished_count += 1
        if not self._refresh_queue and (self.is_stopped or self.is_paused or not self._search_queue):
            run_folder.flush()  # No later result would complete the batch.
        generation = self._generation
        status, _ = self._workspace.status_index.refresh_image(index)
        with self._condition:
            if (
                not job
                and generation == self._generation
                and status.state == "predicted"
                and not self._is_stale(status)
            ):
                self._search_queue.pop(index, None)  # The store had its prediction.


def report_error(error: Exception) -> str:
    """Log an error that stopped background work, and return a one-line message for the user."""
    if isinstance(error, MasklikeError):
        logger.error("%s", error)
        return str(error)
    logger.error("A background task failed.", exc_info=error)
    return f"masklike failed with {type(error).__name__}. The terminal has the details."
