"""Store the outputs and checkpoints of passes over the frames, for resuming and for reversing their order."""

import io
import pickle
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from masklike.core.cancellation import raise_if_cancelled
from masklike.core.errors import OutputError
from masklike.models.runtime.base import inference_context

JOURNAL_NAME = "tracking.sqlite3"
CHECKPOINT_INTERVAL = 8  # In frames.
_CHECKPOINT_INDEX = -1  # The row of a pass that holds its checkpoint.
_STORED_CLASSES = {
    ("masklike.core.result", "Instance"),
    ("masklike.core.result", "Result"),
    ("masklike.inference.tracking.linking", "LinkedTracks"),
    ("masklike.inference.tracking.tracks", "Observation"),
    ("masklike.inference.tracking.tracks", "Track"),
    ("masklike.models.video_decoder", "Memory"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
}


class Journal:
    """The rows of passes, each identified by a key. Create it with `open_journal`."""

    def __init__(self, connection: sqlite3.Connection, on_progress: Callable[[int], None] | None) -> None:
        self._connection, self._on_progress = connection, on_progress

    def run_pass[S, T](
        self,
        key: str,
        indices: Sequence[int],
        create_state: Callable[[], S],
        advance_state: Callable[[S, int], T],
    ) -> Iterator[T]:
        """Yield the output of each frame in `indices`: stored ones up to the checkpoint, then new ones.

        Args:
            key: Identifies everything that the outputs depend on.
            indices: The frames, in the order of processing.
            create_state: Returns the state before the first frame.
            advance_state: Updates the state with one frame, and returns that frame's output.
        """
        finished_count, state = self.read_row(key, _CHECKPOINT_INDEX) or (0, None)
        for count, index in enumerate(indices, 1):
            raise_if_cancelled()
            if count <= finished_count:
                yield self.read_row(key, index)
                continue
            with inference_context():
                state = create_state() if state is None else state
                output = advance_state(state, index)
            self._write_row(key, index, output)
            if count % CHECKPOINT_INTERVAL == 0 or count == len(indices):
                self._write_row(key, _CHECKPOINT_INDEX, (count, None if count == len(indices) else state))
                self._connection.commit()
            if self._on_progress:
                self._on_progress(index)
            yield output

    def read_row(self, key: str, index: int) -> Any:
        """Return the stored value of a frame, or None."""
        query = "SELECT data FROM frames WHERE key = ? AND frame_index = ?"
        row = self._connection.execute(query, (key, index)).fetchone()
        return row and _RestrictedUnpickler(io.BytesIO(zlib.decompress(row[0]))).load()

    def _write_row(self, key: str, index: int, value: object) -> None:
        data = zlib.compress(pickle.dumps(value, protocol=4), 0 if index == _CHECKPOINT_INDEX else 1)
        self._connection.execute("REPLACE INTO frames VALUES (?, ?, ?)", (key, index, data))


@contextmanager
def open_journal(directory: Path | None, on_progress: Callable[[int], None] | None) -> Iterator[Journal]:
    """Open the journal in `directory`, or else a temporary one that the system deletes even after a kill."""
    try:
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot create {directory} ({error.strerror}). Give another state_directory."
        ) from error
    path = directory / JOURNAL_NAME if directory else ""
    try:
        with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS frames "
                "(key TEXT, frame_index INTEGER, data BLOB NOT NULL, PRIMARY KEY (key, frame_index))"
            )
            yield Journal(connection, on_progress)
    except (sqlite3.Error, pickle.UnpicklingError, zlib.error) as error:
        raise OutputError(
            f"Cannot use the tracking state in {path or 'the temporary directory'} ({error}). "
            "Free disk space, or delete that file if no other run is using it."
        ) from error


class _RestrictedUnpickler(pickle.Unpickler):
    """Constructs only arrays and the tracker's plain data classes, so that a journal cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STORED_CLASSES:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)
