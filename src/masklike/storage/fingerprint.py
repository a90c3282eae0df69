"""Identify an image file by its content."""

import hashlib
import os
from functools import lru_cache
from typing import NamedTuple

type FilePath = str | os.PathLike[str]


class FileFingerprint(NamedTuple):
    """A file's hash, with the size and timestamps that detect a change without rehashing."""

    sha256: str
    size: int
    modified_ns: int
    changed_ns: int  # Detects a replacement that preserves the size and the mtime.

    @classmethod
    def from_path(cls, path: FilePath, previous: FileFingerprint | None = None) -> FileFingerprint:
        """Fingerprint a file. It is hashed only if its size or timestamps differ from `previous`."""
        stat = _read_stat(path)
        return (
            previous if previous and previous[1:] == stat else cls(_hash_file(os.fspath(path), stat), *stat)
        )

    def matches(self, path: FilePath) -> bool:
        """Return whether the file exists with the same size and timestamps."""
        try:
            return self[1:] == _read_stat(path)
        except OSError:
            return False


def read_fingerprint(path: FilePath, previous: FileFingerprint | None = None) -> FileFingerprint | None:
    """Return `FileFingerprint.from_path`, or None if the file is unreadable."""
    try:
        return FileFingerprint.from_path(path, previous)
    except OSError:
        return None


def _read_stat(path: FilePath) -> tuple[int, int, int]:
    stat = os.stat(path)  # noqa: PTH116
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@lru_cache(maxsize=64)
def _hash_file(path: str, stat: tuple[int, int, int]) -> str:
    """Return the SHA-256, cached by `stat` so that a video is hashed once and not once per frame."""
    if not stat[0]:
        return ""  # Pipes and devices also have size 0, and reading one may block forever.
    with open(path, "rb") as file:  # noqa: PTH123
        return hashlib.file_digest(file, "sha256").hexdigest()
