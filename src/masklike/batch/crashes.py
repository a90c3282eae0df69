"""Skip images whose decoder terminates the process, by a native crash or by exhausting memory.

The next run cannot distinguish that from `kill -9`. After either, it decodes the images that were in flight
in a child process, and records an error only for those that also terminate the child.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from masklike.batch.folder import MAX_UNCOMMITTED_RESULTS, RunFolder
from masklike.batch.job import Job, Outcome, Task
from masklike.batch.runner import get_max_tasks_in_flight
from masklike.core.atomic import write_atomic
from masklike.core.errors import InputError
from masklike.io.images import ReadOptions, describe_source, read_image
from masklike.storage.entry import ResultEntry
from masklike.storage.items import ImageItem

# Stored errors are recognized by this suffix.
_CRASH_MESSAGE = (
    "its decoder crashed or ran out of memory. Save it again from its source, or give a smaller copy."
)
_START_BYTE = b"\0"  # The child writes it before decoding each image.


@contextmanager
def skip_crashing_images(run_folder: RunFolder, job: Job, names: Sequence[str]) -> Iterator[list[str]]:
    """Store an error for each crashing image and yield the other names. A marker file exists meanwhile."""
    marker_path, errors = run_folder.state_directory / "running", run_folder.store.get_errors()
    if marker_path.exists():
        lost_count = MAX_UNCOMMITTED_RESULTS + get_max_tasks_in_flight(job.segmenter.workers)
        candidates = [*errors, *[name for name in names if name not in errors][:lost_count]]
    else:
        candidates = [name for name, error in errors.items() if error.endswith(_CRASH_MESSAGE)]
    crashing_names = set()
    for item in _find_crashing_images(
        list(map(run_folder.store.get_item, candidates)), job.segmenter.reading
    ):
        run_folder.update_result(item, partial(create_crash_outcome, job))
        crashing_names.add(item.name)
    try:
        write_atomic(marker_path, b"")
        yield [name for name in names if name not in crashing_names]
    finally:
        marker_path.unlink(missing_ok=True)


def create_crash_outcome(job: Job, task: Task) -> Outcome:
    error = f"Cannot read {describe_source(task.item.source)}: {_CRASH_MESSAGE}"
    return Outcome(ResultEntry(job=job.digest, error=error), {})


def _find_crashing_images(items: Sequence[ImageItem], read_options: ReadOptions) -> Iterator[ImageItem]:
    while items:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps(([item.source for item in items], read_options)),
            capture_output=True,
        )
        started_count = child.stdout.count(_START_BYTE)
        if child.returncode == 0 or not started_count:
            return
        yield items[started_count - 1]
        items = items[started_count:]


def _decode_images() -> None:
    sources, read_options = pickle.load(sys.stdin.buffer)
    for source in sources:
        os.write(sys.stdout.fileno(), _START_BYTE)
        with suppress(InputError):
            read_image(source, read_options)


if __name__ == "__main__":
    _decode_images()
