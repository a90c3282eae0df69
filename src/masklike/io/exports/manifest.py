"""The manifest of an export: the path and checksum of each file, which tells them from a user's files."""

import json
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from masklike.core.errors import OutputError

MANIFEST_NAME = ".masklike-export"
MANIFEST_HEADER = "masklike export 1\n"


def format_entry(path: str, checksum: int) -> str:
    return json.dumps([path, checksum]) + "\n"


def compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 16):
            checksum = zlib.crc32(block, checksum)
    return checksum


def check_exported_files(directory: Path, modified_since: float | None = None) -> Iterator[tuple[str, bool]]:
    """Yield (path, is_modified) for each existing file of the export in `directory`.

    Files with an mtime before `modified_since` have been verified already, and are not read.
    """
    root = directory.resolve()

    @lru_cache(maxsize=64)
    def is_inside(parent: Path) -> bool:  # False through a link or "..": those are not exported files.
        return parent.resolve() == parent and parent.is_relative_to(root)

    for path, checksum in _read_entries(directory / MANIFEST_NAME):
        file = root / path
        try:
            mtime = file.lstat().st_mtime
        except FileNotFoundError, NotADirectoryError:
            continue
        if not is_inside(file.parent) or file.is_symlink() or not file.is_file():
            yield path, True
        else:
            is_verified = modified_since is not None and mtime < modified_since
            yield path, not is_verified and compute_checksum(file) != checksum


def _read_entries(manifest: Path) -> Iterator[tuple[str, int]]:
    if not manifest.exists():
        return
    try:
        with manifest.open(encoding="ascii") as lines:
            if lines.readline() != MANIFEST_HEADER:
                raise ValueError("unknown version")
            for path, checksum in map(json.loads, lines):
                yield str(path), checksum
    except (ValueError, TypeError) as error:
        raise OutputError(
            f"{manifest} is damaged or from another version of masklike. "
            f"Move or delete {manifest.parent}, or export to another directory."
        ) from error
