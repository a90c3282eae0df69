"""Find the videos, volumes and frame directories in the inputs, and identify their content."""

import glob
import hashlib
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from masklike.batch.discover import SYSTEM_DIRECTORIES, PathLike
from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.decoders import VIDEO_SUFFIXES, is_dicom, translate_read_errors
from masklike.io.images import Frame, count_frames, is_image_file
from masklike.io.sequences import FrameSequence, get_natural_key, list_frame_files
from masklike.io.volumes import is_volume
from masklike.storage import layout
from masklike.storage.fingerprint import FileFingerprint


class SequenceInput(NamedTuple):
    """A sequence's name in the output directory, its file or directory, and its frames if they are files."""

    name: str
    path: Path
    frame_paths: list[Path] | None = None


def find_sequences(inputs: Sequence[PathLike], excluded: Collection[Path] = ()) -> list[SequenceInput]:
    """List the sequences in files, directories and glob patterns.

    A video or volume is one sequence, and so are the single images in one directory. A directory without
    any is searched recursively. The files and directories in `excluded` and earlier outputs are skipped.
    """
    excluded = {path.resolve() for path in excluded}
    roots: dict[Path, Path] = {}  # The directory that each sequence's name is relative to.
    frame_paths: dict[Path, set[Path]] = defaultdict(set)
    for path in (path for pattern in inputs for path in _expand_pattern(os.fspath(pattern))):
        for found, is_frame in _walk_input(path, excluded, set()):
            sequence = found.parent if is_frame else found
            roots.setdefault(sequence, path if path in sequence.parents else sequence.parent)
            if is_frame:
                frame_paths[sequence].add(found)
    if not roots:
        raise InputError(
            f"There is no video, volume or frame in {', '.join(map(str, inputs[:3]))}. Check the path."
        )
    for directory, paths in list(frame_paths.items()):
        if _is_dicom_volume(directory, paths):  # Its slices are ordered by position, and not by name.
            _check_all_slices_given(directory, paths, excluded)
            del frame_paths[directory]
    names = {path: path.relative_to(root).as_posix() for path, root in roots.items()}
    if len({name.casefold() for name in names.values()}) < len(names):
        root = os.path.commonpath([path.parent for path in roots])
        names = {path: path.relative_to(root).as_posix() for path in roots}
    return [
        SequenceInput(name, path, _sort_frames(frame_paths[path]) if path in frame_paths else None)
        for path, name in sorted(names.items(), key=lambda pair: pair[1])
    ]


def hash_frames(frames: FrameSequence) -> str:
    """Return a hash of a sequence's content that does not depend on where its files are."""
    digest = hashlib.sha256()
    if frames.volume is not None:
        digest.update(repr((frames.volume.shape, frames.volume.axis_spacings_mm)).encode())
        digest.update(b"" if frames.volume.affine is None else frames.volume.affine.round(4).tobytes())
        for plane in np.ndindex(frames.volume.shape[:2]):
            digest.update(frames.volume.values[plane].tobytes())
        return digest.hexdigest()
    for index in range(len(frames)):
        source = frames.get_source(index)
        path = source.path if isinstance(source, Frame) else str(source)
        with translate_read_errors(str(path)):
            digest.update(FileFingerprint.from_path(path).sha256.encode())
        if isinstance(source, Frame):
            break
        digest.update(os.fsencode(frames.get_name(index)))
    return digest.hexdigest()


def _expand_pattern(pattern: str) -> list[Path]:
    pattern = pattern if os.path.lexists(pattern) else os.path.expanduser(pattern)  # noqa: PTH111
    matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(f"No file or directory matches {pattern}. Check the path and working directory.")
    return [Path(os.path.abspath(match)) for match in sorted(matches)]  # noqa: PTH100


def _walk_input(path: Path, excluded: Collection[Path], visited: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield each video, volume and image at `path`, and whether it is one frame of its directory."""
    if not path.is_dir():
        if path.resolve() not in excluded:
            yield path, is_image_file(path) and not _is_sequence_file(path)
        return
    visited.add(path.resolve())
    files = [file for file in list_frame_files(path) if file.resolve() not in excluded]
    if len(files) > 1 and _is_dicom_volume(path, files):
        yield path, False
    elif sequence_files := [file for file in files if _is_sequence_file(file)]:
        if image_count := len(files) - len(sequence_files):
            message = f"Skipped {image_count:,} single image(s) beside the videos or volumes in {path}."
            warnings.warn(message, MasklikeWarning, stacklevel=1)
        yield from ((file, False) for file in sequence_files)
    elif len(files) > 1:
        yield from ((file, True) for file in files)
        return  # Its subdirectories typically hold labels.
    with translate_read_errors(str(path)):
        directories = sorted(child for child in path.iterdir() if child.is_dir() and child.name[0] != ".")
    for directory in directories:
        is_skipped = directory.name in SYSTEM_DIRECTORIES or directory.resolve() in {*excluded, *visited}
        is_output = (directory / layout.STATE).is_dir() or (
            directory.name in layout.TRACK_DIRECTORIES and (path / layout.STATE).is_dir()
        )
        if not is_skipped and not is_output:
            yield from _walk_input(directory, excluded, visited)


def _is_dicom_volume(directory: Path, files: Collection[Path]) -> bool:
    return any(map(is_dicom, files)) and is_volume(directory)


def _check_all_slices_given(directory: Path, paths: Collection[Path], excluded: Collection[Path]) -> None:
    for file in list_frame_files(directory):
        if file not in paths and file.resolve() not in excluded and is_dicom(file):
            raise InputError(
                f"The inputs have only some DICOM files of {directory}, and lack {file.name}. "
                "Give the directory, and choose a series with --series."
            )


def _is_sequence_file(path: Path) -> bool:
    try:
        return path.suffix.lower() in VIDEO_SUFFIXES or is_volume(path) or count_frames(path) > 1
    except InputError:  # Reading it as a frame reports the error.
        return False


def _sort_frames(paths: Collection[Path]) -> list[Path]:
    by_stem: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: get_natural_key(path.name)):
        if (other := by_stem.setdefault(path.stem.casefold(), path)) != path:
            raise InputError(
                f"{other} and {path.name} have the same frame name. Move labels and copies to another "
                f"directory, or select the frames as in '{path.parent}/*{other.suffix}'."
            )
    return list(by_stem.values())
