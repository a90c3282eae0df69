"""Write derived files so that, after any crash, a file with an unknown digest is the user's edit.

A file's new digest is committed, beside the digest of the file on disk, before the file is replaced.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from masklike.core.atomic import write_atomic
from masklike.storage import files, layout
from masklike.storage.database import Database, decode_text, encode_text


class FileState(NamedTuple):
    """A derived file, compared with its row in `artifacts`.

    Attributes:
        data: Its contents; empty if it does not exist.
        digest: The hash of `data`.
        inputs: The hash of what it was rendered from; "" if it must be rendered again; None if it is absent.
        is_modified: masklike did not write these contents.
        is_deleted: masklike wrote the file, and did not remove it.
        is_pending: New contents were committed, and may not have replaced the file.
    """

    data: bytes
    digest: str
    inputs: str | None
    is_modified: bool
    is_deleted: bool
    is_pending: bool


class ArtifactTable:
    """Stages files in memory until `flush`. A `name` is a path relative to the output directory.

    Attributes:
        staged_bytes: The size of the contents that await `flush`.
    """

    def __init__(self, database: Database, directory: Path) -> None:
        self._database, self._directory = database, directory
        self._staged: dict[str, tuple[bytes, bool]] = {}  # The contents and `durable` flag, by digest.
        self.staged_bytes = 0

    def inspect_file(self, name: str) -> FileState:
        data = files.read_bytes_or_none(f"{self._directory}/{name}")
        digest = files.hash_bytes(data or b"")
        expected, inputs, previous = self._get_row(name)
        is_deleted = data is None and bool(expected) and previous is None
        if is_deleted:
            inputs = None
        elif inputs and digest != expected and (previous is None or expected not in self._staged):
            inputs = ""
        is_modified = digest not in ("", expected, previous)
        is_pending = previous is not None and digest != expected
        return FileState(data or b"", digest, inputs, is_modified, is_deleted, is_pending)

    def register_file(self, name: str, digest: str, inputs: str | None) -> None:
        """Record that a file with `digest` has been written."""
        if self._get_row(name) != (digest, inputs, None):
            self._set_row(name, digest, inputs, None)

    def stage_file(self, name: str, data: bytes, inputs: str | None = "", *, durable: bool = False) -> None:
        """Stage new contents. A file that the user has modified is backed up.

        Empty `data` removes the file and, if `inputs` is None, its row.
        """
        state, digest = self.inspect_file(name), files.hash_bytes(data)
        if data and digest == state.digest:
            self.register_file(name, digest, inputs)
            return
        if state.is_modified:
            self.back_up_file(name)
        self._set_row(name, digest, inputs, "" if state.is_modified else state.digest)
        self._staged[digest] = data, durable
        self.staged_bytes += len(data)

    def get_inputs(self, name: str) -> str | None:
        """Return `FileState.inputs`, without opening a file that masklike has never written."""
        return self._get_row(name)[1] and self.inspect_file(name).inputs

    def get_digest(self, name: str) -> str:
        """Return the digest of the file as masklike last wrote it, or "" if there is none."""
        return self._get_row(name)[0]

    def find_files(self, inputs: str) -> list[str]:
        """Return the names of the files that were rendered from `inputs`."""
        rows = self._database.execute("SELECT path FROM artifacts WHERE inputs = ?", inputs)
        return [decode_text(path) for (path,) in rows]

    def back_up_file(self, name: str) -> None:
        files.back_up_file(self._directory / name)

    def flush(self) -> None:
        """Commit the database, then bring the files into agreement with it."""
        with self._database.lock:
            self._database.commit()
            if self._database.is_read_only:
                return
            rows = self._database.execute(
                "SELECT path, digest, inputs, previous_digest FROM artifacts "
                "WHERE previous_digest IS NOT NULL ORDER BY digest"  # Removals come first.
            )
            rows = [(decode_text(path), *row) for path, *row in rows]
            with self._database.transaction():
                if any(
                    name.startswith(f"{layout.MASKS}/") for name, digest, *_ in rows if digest in self._staged
                ):
                    self._remove_file(layout.RESULTS_CSV)  # It would contradict the new masks.
                for row in rows:
                    self._apply_change(*row)
            self._database.commit()
            self._staged, self.staged_bytes = {}, 0

    def _apply_change(self, name: str, digest: str, inputs: str | None, previous_digest: str) -> None:
        if digest:
            path = self._directory / name
            if (current := files.hash_bytes(files.read_bytes_or_none(path) or b"")) != digest:
                if digest not in self._staged or current not in ("", previous_digest):
                    return  # A crash has lost the contents, or the user has just saved the file.
                data, durable = self._staged[digest]
                write_atomic(path, data, durable=durable)
        else:
            self._remove_file(name)
        if inputs is None:
            self._database.execute("DELETE FROM artifacts WHERE path = ?", encode_text(name))
        else:
            self._set_row(name, digest, inputs, None)

    def _remove_file(self, name: str) -> None:
        path = self._directory / name
        if self.inspect_file(name).is_modified:
            self.back_up_file(name)
        with files.convert_os_errors(path):
            path.unlink(missing_ok=True)
        with suppress(OSError):  # Stops at the first directory that is not empty.
            for directory in path.parents[: max(0, name.count("/") - 1)]:
                directory.rmdir()

    def _get_row(self, name: str) -> tuple[str, str | None, str | None]:
        rows = self._database.execute(
            "SELECT digest, inputs, previous_digest FROM artifacts WHERE path = ?", encode_text(name)
        )
        return rows[0] if rows else ("", None, None)

    def _set_row(self, name: str, digest: str, inputs: str | None, previous_digest: str | None) -> None:
        self._database.execute(
            "REPLACE INTO artifacts VALUES (?, ?, ?, ?)", encode_text(name), digest, inputs, previous_digest
        )
