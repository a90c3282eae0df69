"""Keep the output names of an export distinct, in constant memory."""

import sqlite3
import unicodedata
from itertools import chain, count


class StemRegistry:
    """The stems in use, compared as macOS and Windows compare file names."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")  # A temporary database that spills to disk.
        self._connection.execute("CREATE TABLE stems (stem TEXT PRIMARY KEY) WITHOUT ROWID")

    def claim(self, stem: str, fallback: str) -> str:
        """Return the first unused of `stem`, `fallback`, `fallback`~2, `fallback`~3 and so on."""
        candidates = chain([stem, fallback], (f"{fallback}~{number}" for number in count(2)))
        return next(filter(self._insert_stem, candidates))

    def close(self) -> None:
        self._connection.close()

    def _insert_stem(self, stem: str) -> bool:
        key = unicodedata.normalize("NFD", stem).casefold()
        return self._connection.execute("INSERT OR IGNORE INTO stems VALUES (?)", [key]).rowcount == 1
