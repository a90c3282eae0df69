"""List the files of a dataset, excluding masklike's own output."""

import logging
import os
from pathlib import Path

from masklike.core.errors import InputError
from masklike.io.exports.manifest import MANIFEST_NAME

logger = logging.getLogger(__name__)

MAX_FILES = 2_000_000
STATE_DIRECTORY = "masklike-state"  # Its presence identifies an output directory.
GENERATED_DIRECTORIES = (STATE_DIRECTORY, "exports", "masks", "overlays")


def list_files(directory: Path, *, enter_output_directories: bool = False) -> list[Path]:
    """List the non-hidden files below `directory` recursively, in sorted order.

    Exports below `directory` and the generated subdirectories of an output directory are excluded.
    So is the rest of an output directory below `directory`, unless `enter_output_directories` is set.
    """
    files: list[Path] = []
    visited: set[str] = set()
    for parent, directories, names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        is_output = STATE_DIRECTORY in directories
        is_generated = MANIFEST_NAME in names or (is_output and not enter_output_directories)
        if real_path in visited or (visited and is_generated):
            logger.debug("Not searching %s: it is a repeated directory or masklike's own output", parent)
            directories.clear()
            continue
        visited.add(real_path)
        excluded = ("__MACOSX", *(GENERATED_DIRECTORIES if is_output else ()))
        directories[:] = sorted(name for name in directories if name[0] != "." and name not in excluded)
        files += [Path(parent, name) for name in sorted(names) if name[0] != "."]
        if len(files) > MAX_FILES:
            raise InputError(f"{directory} holds over {MAX_FILES:,} files. Give the dataset's directory.")
    return files


def is_network_path(path: str) -> bool:
    """Return whether `path` is a UNC path. On Windows, any access to one contacts its host."""
    return path.replace("\\", "/").startswith("//")
