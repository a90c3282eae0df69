"""File operations that preserve the user's modifications and raise `OutputError` on failure."""

import hashlib
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from masklike.core.atomic import PARTIAL_SUFFIX
from masklike.core.errors import MasklikeWarning, OutputError
from masklike.storage import layout


@contextmanager
def convert_os_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `OutputError`. `path` is reported if the error names no file."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot access {error.filename or path}: {error.strerror}. "
            "Free disk space or choose a writable output directory."
        ) from error


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of an output directory, or raise `OutputError` if another process has it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / layout.STATE / "lock", timeout=0, thread_local=False))
        except Timeout:
            raise OutputError(
                f"Another masklike command is using {directory}. Wait, or choose another directory."
            ) from None
        yield


def hash_bytes(data: bytes) -> str:
    """Return the first 128 bits of the SHA-256 in hexadecimal, or "" for no data."""
    return hashlib.sha256(data).hexdigest()[:32] if data else ""


def read_bytes_or_none(path: str | Path) -> bytes | None:
    """Read a file, or return None if it does not exist."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except FileNotFoundError:
        return None
    except OSError:
        with convert_os_errors(Path(path)):
            raise


def back_up_file(path: Path) -> None:
    """Rename a file that the user has modified to STEM.edited-N, and warn."""
    with convert_os_errors(path):
        suffix = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
        stem = path.name.removesuffix(suffix)
        candidates = (path.with_name(f"{stem}.edited-{index}{suffix}") for index in count(1))
        backup = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    warnings.warn(f"{path} was edited manually. Renamed it to {backup.name}.", MasklikeWarning, stacklevel=1)


def remove_partial_files(directory: Path, subdirectories: Collection[str]) -> None:
    """Delete the temporary files of interrupted atomic writes in `directory` and under `subdirectories`."""
    with convert_os_errors(directory):
        for parent, children, file_names in os.walk(directory):
            if Path(parent) == directory:
                children[:] = set(children) & set(subdirectories)
            for file_name in file_names:
                if file_name.endswith(PARTIAL_SUFFIX):
                    Path(parent, file_name).unlink()
