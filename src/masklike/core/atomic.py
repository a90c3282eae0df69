"""Atomic file writes."""

import os
import uuid
from pathlib import Path

from masklike.core.errors import OutputError

PARTIAL_SUFFIX = ".masklike-partial"


def write_atomic(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Replace `path` with `data`, creating its parent directories. With `durable`, call fsync first."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("xb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror}. Free disk space or choose a writable directory."
        ) from error
