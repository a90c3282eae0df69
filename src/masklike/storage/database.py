"""The SQLite database of an output directory: its schema, transactions and key-value settings."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from masklike.core.errors import OutputError
from masklike.storage import files, layout

FORMAT_VERSION = 2

ARTIFACT_SCHEMA = """
CREATE TABLE artifacts (
    path BLOB PRIMARY KEY, digest TEXT NOT NULL, inputs TEXT, previous_digest TEXT
) WITHOUT ROWID;
CREATE INDEX pending_artifacts ON artifacts (digest) WHERE previous_digest IS NOT NULL
"""
# Names and paths are BLOBs, because file names need not be valid Unicode. An `entry` is a `ResultEntry`.
_SCHEMA = """
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE classes (
    id INTEGER PRIMARY KEY, name BLOB NOT NULL, source_id TEXT, color TEXT, position INTEGER
);
CREATE TABLE sources (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB UNIQUE, stem BLOB, path BLOB NOT NULL, frame INTEGER,
    sha256 TEXT, size INTEGER, modified_ns INTEGER, changed_ns INTEGER,
    is_missing INTEGER NOT NULL DEFAULT 0, error TEXT NOT NULL DEFAULT '', entry TEXT, previous_entry TEXT
);
CREATE TABLE predictions (
    sha256 TEXT, frame INTEGER, config TEXT, min_score REAL, entry TEXT NOT NULL,
    PRIMARY KEY (sha256, frame, config, min_score)
);
CREATE TABLE annotations (
    source_id INTEGER, is_edit INTEGER, entry TEXT NOT NULL, mask_file BLOB, PRIMARY KEY (source_id, is_edit)
);
"""


class Database:
    """A thread-safe connection. Changes accumulate in one transaction until `commit`.

    It uses a rollback journal, because WAL mode does not work on network file systems. If `is_read_only`,
    all changes go to a temporary copy.

    Attributes:
        lock: Held by every operation. Hold it to make several reads consistent.
        rollback_callbacks: Called after a rollback, to reload cached rows.
    """

    def __init__(self, path: Path, *, is_read_only: bool = False) -> None:
        self.path, self.is_read_only = path, is_read_only
        self.lock = threading.RLock()
        self.rollback_callbacks: list[Callable[[], None]] = []
        try:
            self._connection = sqlite3.connect(
                "" if is_read_only else path, autocommit=True, check_same_thread=False
            )
            if is_read_only and path.exists():
                with closing(sqlite3.connect(path)) as original:
                    original.backup(self._connection)
        except sqlite3.Error as error:
            raise self._convert_error(error) from error

    def close(self) -> None:
        """Close the connection, discarding uncommitted changes."""
        with self.lock:
            self._connection.close()

    def execute(self, statement: str, *parameters: object) -> list[Any]:
        """Run one SQL statement and return its rows."""
        with self.lock:
            try:
                return self._connection.execute(statement, parameters).fetchall()
            except sqlite3.Error as error:
                raise self._convert_error(error) from error

    def read_version(self) -> int:
        """Return the format version, which is 0 until the schema has been committed."""
        self.execute("PRAGMA locking_mode = EXCLUSIVE")  # Saves a file lock per statement.
        return int(self.execute("PRAGMA user_version")[0][0])

    def create_schema(self, schema: str = _SCHEMA + ARTIFACT_SCHEMA, version: int = FORMAT_VERSION) -> None:
        for statement in (*schema.split(";"), f"PRAGMA user_version = {version}"):
            self.execute(statement)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Apply all of the block's changes or none. Blocks can nest. `commit` makes them durable."""
        with self.lock:
            if not self._connection.in_transaction:
                self.execute("BEGIN")
            self.execute("SAVEPOINT block")
            try:
                yield
            except BaseException:
                self._roll_back("ROLLBACK TO block", "RELEASE block")
                raise
            self.execute("RELEASE block")

    def commit(self) -> None:
        with self.lock:
            try:
                if self._connection.in_transaction:
                    self.execute("COMMIT")
            except OutputError:
                self._roll_back("ROLLBACK")
                raise

    def get_setting(self, key: str, default: Any = None) -> Any:
        rows = self.execute("SELECT value FROM settings WHERE key = ?", key)
        try:
            return json.loads(rows[0][0]) if rows else default
        except ValueError as error:
            raise OutputError(f"The setting {key!r} in {self.path} is corrupt. Restore the file.") from error

    def set_setting(self, key: str, value: object) -> None:
        if (text := json.dumps(value)) != json.dumps(self.get_setting(key)):
            self.execute("REPLACE INTO settings VALUES (?, ?)", key, text)

    def _roll_back(self, *statements: str) -> None:
        if self._connection.in_transaction:  # SQLite rolls back by itself after some errors.
            for statement in statements:
                self.execute(statement)
        for callback in self.rollback_callbacks:
            callback()

    def _convert_error(self, error: sqlite3.Error) -> OutputError:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return OutputError(
                f"{self.path} is corrupt ({error}). Restore it, or choose another output directory."
            )
        return OutputError(
            f"Cannot access {self.path}: {error}. Free disk space or choose a writable output directory."
        )


def encode_text(text: str) -> bytes:
    """Encode a name as a BLOB that sorts as the string does."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


@contextmanager
def open_locked_database(
    output_directory: Path, file_name: str, subdirectories: Collection[str], *, create: bool
) -> Iterator[Database]:
    """Lock an output directory, remove the partial files in its `subdirectories`, and open its database.

    Unless `create`, a directory that is not writable is opened read-only and left as it is.
    """
    state_directory = output_directory / layout.STATE
    is_read_only = not create and not os.access(state_directory, os.W_OK)
    with ExitStack() as stack:
        if not is_read_only:
            stack.enter_context(files.lock_output_directory(output_directory))
            files.remove_partial_files(output_directory, subdirectories)
        yield stack.enter_context(closing(Database(state_directory / file_name, is_read_only=is_read_only)))
