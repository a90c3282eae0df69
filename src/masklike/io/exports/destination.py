"""Replace an export directory atomically, without destroying files that a user added or modified.

A hidden work directory beside the export holds a lock and the file trees. `staging` receives the new
files. It is renamed to `complete`, gets hard links to the user's files, and is exchanged with the export.
A file system without that operation moves the export to `previous` instead. Cleanup deletes only what a
tree's manifest lists, so it is also the recovery after a killed process.

A directory that cannot be renamed, such as a mount point, contains its work directory. There `complete`
is renamed to `committed`, and cleanup moves its files one by one.
"""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, TextIO

from filelock import FileLock, Timeout

from masklike.core.errors import OutputError
from masklike.io.exports.exchange import exchange_directories
from masklike.io.exports.manifest import (
    MANIFEST_HEADER,
    MANIFEST_NAME,
    check_exported_files,
    compute_checksum,
    format_entry,
)

__all__ = ["MANIFEST_NAME", "ExportDestination", "replace_export"]

_WORK_SUFFIX = ".masklike-staging"


class ExportDestination:
    """Receives an export's files, by paths relative to its directory."""

    def __init__(self, directory: Path, staging: Path, manifest: TextIO, previous_paths: set[str]) -> None:
        self.directory = directory
        self.staging = staging
        self._manifest = manifest
        self._previous_paths = previous_paths

    def write(self, path: str, data: bytes) -> None:
        with self._create_file(path) as file:
            file.write(data)
        self._manifest.write(format_entry(path, zlib.crc32(data)))

    @contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        """Open a new file for incremental writing."""
        with self._create_file(path) as file:
            yield file
        self._manifest.write(format_entry(path, compute_checksum(self.staging / path)))

    def _create_file(self, path: str) -> BinaryIO:
        if path not in self._previous_paths and os.path.lexists(f"{self.directory}/{path}"):
            raise _make_conflict_error(self.directory / path)
        staged_path = self.staging / path
        try:
            return staged_path.open("xb")
        except FileNotFoundError:
            staged_path.parent.mkdir(parents=True)
            return staged_path.open("xb")


@contextmanager
def replace_export(directory: Path) -> Iterator[ExportDestination]:
    """Stage an export and, unless that fails, replace the previous one with it."""
    try:
        target = directory.resolve()
        with _lock_work_directory(target) as work:
            _clean_up(work, target)
            target.mkdir(exist_ok=True)
            staging = work / "staging"
            staging.mkdir()
            start_time, is_committed = staging.stat().st_mtime, False
            try:
                previous_paths = _list_unmodified_files(directory)
                with (staging / MANIFEST_NAME).open("w", encoding="ascii") as manifest:
                    manifest.write(MANIFEST_HEADER)
                    yield ExportDestination(directory, staging, manifest, previous_paths)
                _commit_export(work, target, _list_unmodified_files(directory, start_time))
                is_committed = True
            finally:
                _clean_up(work, target, start_time if is_committed else None)
    except Timeout:
        raise OutputError(f"Another export is writing to {directory}. Wait until it ends.") from None
    except OSError as error:
        raise OutputError(
            f"Cannot export to {directory}: {error.strerror}. Free some space or choose a writable directory."
        ) from error


@contextmanager
def _lock_work_directory(target: Path) -> Iterator[Path]:
    """Create and lock the work directory: beside `target`, or inside it if `target` cannot be renamed."""
    is_fixed = target.is_dir() and (target.is_mount() or not os.access(target.parent, os.W_OK))
    name = f".{zlib.crc32(os.fsencode(target.name)):08x}{_WORK_SUFFIX}"  # `target.name` may be too long.
    work = target / _WORK_SUFFIX if is_fixed else target.with_name(name)
    work.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(work / "lock", timeout=0):
            try:
                yield work
            finally:
                with suppress(OSError):  # Windows cannot delete an open file. filelock deletes it there.
                    (work / "lock").unlink()
    finally:
        with suppress(OSError):
            work.rmdir()


def _list_unmodified_files(directory: Path, modified_since: float | None = None) -> set[str]:
    """Return the previous export's existing files. Raise `OutputError` if one was modified."""
    paths = set()
    for path, is_modified in check_exported_files(directory, modified_since):
        if is_modified:
            raise OutputError(
                f"{directory / path} was changed after the last export, and exporting again would lose that. "
                f"Move or delete {directory}, or export to another directory."
            )
        paths.add(path)
    return paths


def _commit_export(work: Path, target: Path, previous_paths: set[str]) -> None:
    """Make the staged files the content of `target`."""
    complete = (work / "staging").rename(work / "complete")
    user_paths = _list_user_files(target, previous_paths, complete)
    if work.parent == target:
        complete.rename(work / "committed")
        return
    for path in user_paths:
        with suppress(OSError):  # Without hard links, cleanup moves the file.
            (complete / path).parent.mkdir(parents=True, exist_ok=True)
            os.link(target / path, complete / path, follow_symlinks=False)
    with suppress(OSError):
        shutil.copymode(target, complete)
    with _restore_current_directory(target):
        if not exchange_directories(complete, target):
            target.rename(work / "previous")
            complete.rename(target)


@contextmanager
def _restore_current_directory(target: Path) -> Iterator[None]:
    """Move the process into the new `target` if its current directory is in the replaced one."""
    try:
        current = Path.cwd()
    except OSError:
        current = Path()
    yield
    if current.is_relative_to(target):
        os.chdir(current if current.is_dir() else target)


def _list_user_files(target: Path, previous_paths: set[str], new_tree: Path) -> list[Path]:
    """Return the relative paths of the files that no export wrote. Raise if `new_tree` needs one."""

    def raise_error(error: OSError) -> None:
        raise error

    user_paths = []
    for parent, directories, names in target.walk(on_error=raise_error):
        directories[:] = [name for name in directories if name != _WORK_SUFFIX or parent != target]
        relative_parent = parent.relative_to(target)
        for path in (relative_parent / name for name in names):
            if path.as_posix() not in previous_paths and path != Path(MANIFEST_NAME):
                if os.path.lexists(new_tree / path) or any((new_tree / p).is_file() for p in path.parents):
                    raise _make_conflict_error(target / path)
                user_paths.append(path)
    return user_paths


def _clean_up(work: Path, target: Path, modified_since: float | None = None) -> None:
    """Remove the trees in `work`, and move any file that their manifests do not cover to `target`."""
    if (work / "previous").exists() and not os.path.lexists(target):
        (work / "previous").rename(target)
    if (work / "staging").exists():
        shutil.rmtree(work / "staging")
    if (work / "committed" / MANIFEST_NAME).exists():
        # In this order the manifest covers every exported file, wherever the process is killed.
        _remove_unmodified_files(target, modified_since)
        (work / "committed" / MANIFEST_NAME).replace(target / MANIFEST_NAME)
    for tree in (work / "previous", work / "complete", work / "committed"):
        if tree.exists():
            _remove_unmodified_files(tree, modified_since)
            (tree / MANIFEST_NAME).unlink(missing_ok=True)
            _merge_directory(tree, target)


def _remove_unmodified_files(directory: Path, modified_since: float | None) -> None:
    """Delete the unmodified files of an export, and the directories that become empty."""
    paths = [path for path, is_modified in check_exported_files(directory, modified_since) if not is_modified]
    for path in paths:
        (directory / path).unlink(missing_ok=True)
    for parent in {path.rpartition("/")[0] for path in paths}:
        with suppress(OSError):
            while parent:
                (directory / parent).rmdir()
                parent = parent.rpartition("/")[0]


def _merge_directory(source: Path, target: Path) -> None:
    """Move the content of `source` into `target`. A conflicting entry gets a numbered name."""
    target.mkdir(exist_ok=True)
    for entry in list(source.iterdir()):
        target_path = target / entry.name
        if not os.path.lexists(target_path):
            entry.rename(target_path)
        elif all(path.is_dir(follow_symlinks=False) for path in (entry, target_path)):
            _merge_directory(entry, target_path)
        elif os.path.samestat(entry.lstat(), target_path.lstat()):
            entry.unlink()
        else:
            candidates = (target / f"{entry.name}~{number}" for number in count(1))
            entry.rename(next(path for path in candidates if not os.path.lexists(path)))
    source.rmdir()


def _make_conflict_error(path: Path) -> OutputError:
    return OutputError(f"{path} exists and no export wrote it. Move it, or export to another directory.")
