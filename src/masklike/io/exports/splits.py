"""Divide a dataset into training and validation lists, keeping near-duplicate frames on one side."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

from masklike.io.exports.job import ExportJob
from masklike.io.exports.record import Record

_VALIDATION_INTERVAL = 10


class SplitLists:
    """Holds out every tenth sequence, empty image and non-empty image, each counted separately.

    Attributes:
        can_validate: Whether the validation list has an image with objects.
    """

    def __init__(self, entries: IO[str]) -> None:
        self.can_validate = False
        self._entries = entries
        self._image_counts: Counter[bool] = Counter()
        self._sequence_numbers: dict[str, int] = {}
        self._positive_frame_counts: Counter[int] = Counter()

    def add_line(self, record: Record, line: str) -> None:
        """Assign a record, which `line` names, to one of the lists."""
        has_objects, sequence = bool(record.result.instances), None
        if record.sequence_name is None:
            self._image_counts[has_objects] += 1
            is_validation = self._image_counts[has_objects] % _VALIDATION_INTERVAL == 2
        else:
            sequence = self._sequence_numbers.setdefault(record.sequence_name, len(self._sequence_numbers))
            self._positive_frame_counts[sequence] += has_objects
            is_validation = sequence % _VALIDATION_INTERVAL == 1
        self.can_validate |= is_validation and has_objects
        self._entries.write(json.dumps([line, is_validation, sequence, has_objects]) + "\n")

    def write_lists(self, job: ExportJob, directory: str) -> None:
        """Write both lists. If no held-out image has objects, hold out the end of the longest sequence."""
        divided, positive_count = (self._positive_frame_counts.most_common(1) or [(-1, 0)])[0]
        if self.can_validate or positive_count < 2:
            divided = -1
        else:
            self.can_validate = True
            job.record_note(
                "The validation split is the end of a video or stack that is also used for training, so "
                "validation scores will be optimistic. Add another one to hold it out whole."
            )
        remaining_count = positive_count - max(1, positive_count // _VALIDATION_INTERVAL)
        self._entries.seek(0)
        with job.output.open(f"{directory}train.txt") as train, job.output.open(f"{directory}val.txt") as val:
            for line, is_validation, sequence, has_objects in map(json.loads, self._entries):
                if sequence == divided:
                    remaining_count -= has_objects
                    is_validation = remaining_count < 0
                (val if is_validation else train).write(f"{line}\n".encode())


@contextmanager
def open_split_lists(job: ExportJob, directory: str = "") -> Iterator[SplitLists]:
    """Collect lines, and write them to `train.txt` and `val.txt` in `directory` when the block ends."""
    with TemporaryFile("w+", encoding="ascii", dir=job.output.staging) as entries:
        yield (lists := SplitLists(entries))
        lists.write_lists(job, directory)
