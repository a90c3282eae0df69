"""Process images in child processes, each with its own networks and a share of the cores."""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import cv2
import numpy as np

from masklike.batch.crashes import create_crash_outcome
from masklike.batch.executors import PoolExecutor
from masklike.batch.executors.worker_warnings import WarningRecorder, WorkerOutput
from masklike.batch.job import Job, Outcome, Task
from masklike.batch.runner import Executor, ThreadExecutor
from masklike.core.cancellation import wait_for_result
from masklike.core.errors import InputError, MasklikeError, ModelError
from masklike.io.decoders import ANIMATION_SUFFIXES, VIDEO_SUFFIXES
from masklike.io.images import read_image
from masklike.models.threads import get_thread_limit

_MAX_ATTEMPTS = 2  # The first out-of-memory kill may be caused by an image in another process.
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_BROKEN_PIPE_ERRORS = (EOFError, OSError, pickle.UnpicklingError)

logger = logging.getLogger(__name__)


@contextmanager
def open_local_executor(job: Job, process_count: int | None) -> Iterator[Executor[Task, Outcome]]:
    """Open a pool of `process_count` processes, or threads if it is 0 or None."""
    thread_count = max(1, get_thread_limit() // (process_count or 1))
    workers = [_WorkerProcess(job, thread_count) for _ in range(process_count or 0)]
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.kill)
        pool = PoolExecutor([worker.process for worker in workers])
        yield pool if workers else ThreadExecutor(job.process, job.segmenter.workers)


class _WorkerProcess:
    """A child process, started on first use and replaced if it dies."""

    def __init__(self, job: Job, thread_count: int) -> None:
        self._job, self._thread_limits = job, dict.fromkeys(_THREAD_LIMIT_VARIABLES, str(thread_count))
        self._child: subprocess.Popen[bytes] | None = None

    def process(self, task: Task) -> Outcome:
        suffix = task.item.path.suffix.lower()
        if suffix in VIDEO_SUFFIXES or (suffix in ANIMATION_SUFFIXES and task.item.frame is not None):
            # A frame depends on the preceding frames, so each child would decode the whole file.
            with suppress(InputError):  # The child then gets the same error, and reports it.
                task = task._replace(image=read_image(task.item.source, self._job.segmenter.reading))
        for _ in range(_MAX_ATTEMPTS):
            if not self._child:
                self._start_child()
            try:
                output: WorkerOutput = self._call_child(task)
                return output.emit_warnings()
            except _BROKEN_PIPE_ERRORS:
                logger.info("A worker process died while processing %s.", task.item.name)
                self.kill()
        return create_crash_outcome(self._job, task)

    def kill(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(OSError), child:
                child.kill()

    def _call_child(self, request: object) -> Any:
        """Return the child's response. Cancellation kills the child, which ends the blocking call."""
        with ThreadPoolExecutor(1) as pool:
            try:
                return wait_for_result(pool.submit(self._channel.send_request, request))
            except CancelledError:
                self.kill()
                raise

    def _start_child(self) -> None:
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | self._thread_limits | {"PYTHONPATH": python_path},
                # Keep Ctrl-C from the child, on POSIX and on Windows. It exits at EOF on its pipe.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            assert child.stdout and child.stdin
            self._channel = _Channel(child.stdout, child.stdin)
            self._call_child(self._job.create_factory(self._job.segmenter.cache_directory))
        except _BROKEN_PIPE_ERRORS as error:
            self.kill()
            raise ModelError("Cannot start a worker process. Free memory or lower --processes.") from error


class _Channel:
    """Sends and receives pickled values over a pair of pipes."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    def send(self, value: object) -> None:
        pickle.dump(value, self._writer)
        self._writer.flush()

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def send_request(self, request: object) -> Any:
        """Send `request` and return the response, or raise it if it is an exception."""
        self.send(request)
        if isinstance(response := self.receive(), Exception):
            raise response
        return response


def _run_child() -> None:
    channel = _Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # Text that a decoder prints to stdout must not corrupt the channel.
    cv2.setNumThreads(get_thread_limit())
    recorder = WarningRecorder()
    try:
        job = channel.receive()()
        # Load the networks now, so that running out of memory for them is not attributed to an image.
        job.segment_image(np.zeros((64, 64, 3), np.uint8), min_score=0, pixel_size=None, object_size=None)
        channel.send("ready")
        while True:
            channel.send(recorder.run_task(job.process, channel.receive()))
    except MasklikeError as error:  # It ends the run, because `Job.process` handles an image's errors.
        channel.send(error)


if __name__ == "__main__":
    try:
        _run_child()
    except _BROKEN_PIPE_ERRORS:
        os._exit(0)  # Exit before the writer's finalizer flushes the broken pipe and prints a traceback.
