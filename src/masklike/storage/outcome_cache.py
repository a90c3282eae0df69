"""The SQLite cache of episode outcomes and predicted masks, from which an evaluation resumes."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from masklike.core.errors import OutputError

CACHE_FILE_NAME = "outcomes-v1.sqlite"  # A new schema takes a new name, so versions never mix.
_SCHEMA = "(key TEXT PRIMARY KEY, outcome TEXT, height INTEGER, width INTEGER, mask BLOB)"


@dataclass(frozen=True)
class OutcomeCache:
    """Maps keys to a JSON object and an (H, W) mask. Processes may share the file; writes commit at once."""

    connection: sqlite3.Connection

    def get_outcome(self, key: str) -> dict[str, Any] | None:
        row = self.connection.execute("SELECT outcome FROM outcomes WHERE key = ?", [key]).fetchone()
        return row and json.loads(row[0])

    def get_mask(self, key: str) -> NDArray[np.bool_]:
        query = "SELECT height, width, mask FROM outcomes WHERE key = ?"
        height, width, compressed = self.connection.execute(query, [key]).fetchone()
        bits = np.unpackbits(np.frombuffer(zlib.decompress(compressed), np.uint8), count=height * width)
        return bits.reshape(height, width).view(np.bool_)

    def put_outcome(self, key: str, outcome: dict[str, Any], mask: NDArray[np.bool_]) -> None:
        row = [key, json.dumps(outcome), *mask.shape, zlib.compress(np.packbits(mask).tobytes())]
        self.connection.execute("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?)", row)

    def delete_outcomes(self, keys: Iterable[str]) -> None:
        """Delete the keys in one transaction."""
        with self.connection:
            self.connection.execute("BEGIN")
            self.connection.executemany("DELETE FROM outcomes WHERE key = ?", ([key] for key in keys))


@contextmanager
def open_outcome_cache(directory: Path) -> Iterator[OutcomeCache]:
    """Open or create the cache for use by this thread. SQLite errors in the block become `OutputError`."""
    path = directory / CACHE_FILE_NAME
    message = "Cannot store outcomes in {}: {}. Free some disk space or choose another -o."
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(message.format(path, error)) from error
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as connection:
            connection.execute(f"CREATE TABLE IF NOT EXISTS outcomes {_SCHEMA}")
            yield OutcomeCache(connection)
    except sqlite3.Error as error:
        raise OutputError(message.format(path, error)) from error
