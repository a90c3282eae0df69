"""Expand files, directories and glob patterns into a sorted list of images."""

# Paths are plain strings here: pathlib would take several times longer over 200,000 files.
# ruff: noqa: PTH110, PTH111, PTH112, PTH118, PTH119, PTH120, PTH122, PTH207

import glob
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.exports.destination import MANIFEST_NAME
from masklike.io.images import IMAGE_SUFFIXES, Frame, ReadOptions, count_frames, is_image_file
from masklike.io.volumes.dicom_selection import find_exclusion_reason
from masklike.storage import layout
from masklike.storage.items import ImageItem, create_items

PathLike = str | os.PathLike[str]

_OUTPUT_NAMES = frozenset({*layout.RESULT_NAMES, *layout.TRACK_DIRECTORIES})
SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN"})
# Labels, metadata and documents, which are common beside images.
_SIDECAR_SUFFIXES = frozenset(
    {".json", ".jsonl", ".geojson", ".txt", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".toml", ".md", ".log"}
    | {".xmp", ".aae", ".srt", ".tfw", ".jgw", ".pgw", ".prj", ".ini", ".db", ".cache", ".masklike"}
)


class Listing(NamedTuple):
    """The images in the inputs, the (name, reason) of each skipped file, and the count of sidecars."""

    items: list[ImageItem]
    skipped: list[tuple[str, str]]
    sidecar_count: int


def find_images(
    inputs: Sequence[PathLike], exclude: PathLike | None = None, reading: ReadOptions = ReadOptions()
) -> list[ImageItem]:
    """Return the items of `scan_inputs`."""
    return scan_inputs(inputs, exclude, reading).items


def scan_inputs(inputs: Sequence[PathLike], exclude: PathLike | None, reading: ReadOptions) -> Listing:
    """List the distinct images in files, directories (recursively) and glob patterns, one item per frame.

    Hidden files, the directory `exclude` and the outputs of earlier runs are skipped. An item's name is
    relative to its own input. If two names would collide, all are relative to the inputs' common ancestor.
    """
    roots_by_path: dict[str, str] = {}
    other_files: dict[str, str] = {}
    patterns = [os.fspath(pattern) for pattern in inputs]
    for pattern in patterns:
        scanner = _InputScanner(exclude)
        root, paths = scanner.expand_input(pattern)
        for path in paths:
            roots_by_path[path] = min(roots_by_path.get(path, root), root, key=len)
        other_files |= {path: _get_relative_name(path, root) for path in scanner.other_paths}
    skipped = sorted(
        (name, reason)
        for path, name in other_files.items()
        if path not in roots_by_path and (reason := _get_skip_reason(name))
    )
    sidecar_count = len(other_files) - len(skipped)
    if reading.axis or reading.series:
        reasons = {path: find_exclusion_reason(Path(path), reading) for path in sorted(roots_by_path)}
        skipped[:0] = [
            (_get_relative_name(path, roots_by_path.pop(path)), reason)
            for path, reason in reasons.items()
            if reason
        ]
    if not roots_by_path:
        hint = "Skipped {}: {}.".format(*skipped[0]) if skipped else "Check the path."
        raise InputError(
            f"There are no images in {', '.join(patterns[:3]) or 'the inputs'}. "
            f"{hint} Hidden files and the outputs of a run are skipped."
        )
    names = [_get_relative_name(path, root) for path, root in roots_by_path.items()]
    if len(set(names)) < len(names):
        roots = set(roots_by_path.values())
        common_root = os.path.commonpath(roots) if len({Path(root).anchor for root in roots}) == 1 else ""
        names = [_get_relative_name(path, common_root) for path in roots_by_path]
    named_paths = zip(names, roots_by_path, strict=True)
    items = create_items(
        pair for name, path in named_paths for pair in _list_frames(name, Path(path), reading)
    )
    return Listing(items, skipped, sidecar_count)


class _InputScanner:
    """Lists the images of one input. Visits each resolved directory once, so symlink cycles terminate."""

    def __init__(self, exclude: PathLike | None) -> None:
        self._exclude = os.path.realpath(exclude) if exclude else None
        self._visited: set[str] = set()
        self.other_paths: list[str] = []  # The files that are not images.
        self._is_output = cache(self._is_output_uncached)

    def expand_input(self, pattern: str) -> tuple[str, list[str]]:
        """Return the directory that names are relative to, and the absolute paths of the images."""
        pattern = pattern if os.path.lexists(pattern) else os.path.expanduser(pattern)
        if os.path.isdir(pattern):
            root = os.path.realpath(pattern)
            return root, list(self._list_images(root))
        if os.path.lexists(pattern):
            root, name = os.path.realpath(os.path.dirname(pattern)), os.path.basename(pattern)
            path = os.path.join(root, name)
            return root, [] if name.startswith("._") or self._is_output(path) else [path]
        parts = Path(pattern).parts
        prefix = list(takewhile(lambda part: not glob.has_magic(part), parts))
        while len(prefix) < len(parts) and os.path.isdir(Path(*parts[: len(prefix) + 1])):
            prefix.append(parts[len(prefix)])  # A directory name may contain wildcards: "scans [2024]".
        root = os.path.realpath(Path(*prefix))
        matches = sorted(self._match_glob(root, parts[len(prefix) :])) if len(prefix) < len(parts) else []
        if not matches:
            raise InputError(f"No file or directory matches {pattern}. Check the path and working directory.")
        paths: list[str] = []
        for match in matches:
            if os.path.isdir(match):
                paths.extend(self._list_images(match))
            elif not self._is_output(match):
                (paths if _is_image(match) else self.other_paths).append(match)
        return root, paths

    def _match_glob(self, root: str, parts: Sequence[str]) -> Iterable[str]:
        """Match like `glob.glob`, except that ** does not follow symlink cycles."""
        if "**" not in parts:
            matches = glob.iglob(os.path.join(*parts), root_dir=root) if parts else ["."]
            return [os.path.normpath(os.path.join(root, match)) for match in matches]
        split_index = parts.index("**")
        return {
            match
            for start in self._match_glob(root, parts[:split_index])
            if os.path.isdir(start)
            for directory, _ in self._walk_tree(start, set())
            for match in self._match_glob(directory, parts[split_index + 1 :])
        }

    def _list_images(self, root: str) -> Iterator[str]:
        for _, files in self._walk_tree(root, self._visited):
            for path in files:
                if _is_image(path):
                    yield path
                else:
                    self.other_paths.append(path)

    def _walk_tree(self, root: str, visited: set[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield each directory and its visible files. Symlinks come last, so real names take precedence."""
        directories, real_root = [root], os.path.realpath(root)
        symlinks: list[str] = []
        while directories or symlinks:
            directory = directories.pop() if directories else symlinks.pop(0)
            real_path = os.path.realpath(directory)
            is_excluded = directory != root and (
                real_path == self._exclude
                or Path(real_root).is_relative_to(real_path)  # A symlink to an ancestor.
                or os.path.exists(os.path.join(real_path, MANIFEST_NAME))  # An export.
            )
            if real_path in visited or is_excluded or self._is_output(real_path):
                continue
            visited.add(real_path)
            files: list[str] = []
            for entry in _list_visible_entries(directory):
                if entry.is_symlink():
                    (symlinks if os.path.isdir(entry) else files).append(entry.path)
                elif entry.is_dir():
                    directories.append(entry.path)
                elif entry.is_file() and not (entry.name in _OUTPUT_NAMES and self._is_output(entry.path)):
                    files.append(entry.path)
            yield directory, files

    def _is_output_uncached(self, path: str) -> bool:
        """Return whether `path` or one of its ancestors was written by a run."""
        parent, name = os.path.split(path)
        if name in _OUTPUT_NAMES and os.path.isdir(os.path.join(parent, layout.STATE)):
            return True
        return parent != path and self._is_output(parent)


def _list_visible_entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted(
                (entry for entry in entries if entry.name[0] != "." and entry.name not in SYSTEM_DIRECTORIES),
                key=lambda entry: entry.name,
            )
    except OSError as error:
        warnings.warn(f"Skipped the directory {directory}: {error.strerror}.", MasklikeWarning, stacklevel=1)
        return []


def _is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES or is_image_file(path)  # Cheap check first.


def _get_skip_reason(name: str) -> str | None:
    """Return why a file that is not an image is skipped, or None for a sidecar file."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix in _SIDECAR_SUFFIXES:
        return None
    suffix = os.path.splitext(stem)[1] + suffix if suffix == ".gz" else suffix
    has_suffix = suffix and not suffix[1:].isdigit()
    return f"{suffix} is not a supported image format" if has_suffix else "it has no image file extension"


def _get_relative_name(path: str, root: str) -> str:
    """Return `path` relative to `root`. An empty `root` (inputs on two drives) keeps the drive letter."""
    relative_path = path[len(root) :] if root else path.replace(":", "")
    return relative_path.replace(os.sep, "/").lstrip("/")


def _list_frames(name: str, path: Path, read_options: ReadOptions) -> Iterable[tuple[str, Path | Frame]]:
    try:
        frame_count = count_frames(path, read_options)
    except InputError:
        frame_count = 1  # Decoding will also fail, and record the error in results.csv.
    if frame_count <= 1:
        return [(name, path)]
    return ((f"{name}/{index:06d}", Frame(path, index)) for index in range(frame_count))
