"""Match label images to the frames of a sequence, and read them with their values as track ids."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from masklike.core.errors import InputError
from masklike.io.exports.voc import PALETTE
from masklike.io.imagej_rois import is_roi_file
from masklike.io.images import ReadOptions, read_raw_image
from masklike.io.keyframes import read_keyframe_labels
from masklike.io.masks import MaskLike, is_binary_drawing
from masklike.io.sequences import FrameSequence, list_frame_files

type Keyframes = Mapping[int, np.ndarray]

_ASSIGNMENT = re.compile(r"([0-9]{1,9})=(.+)", re.DOTALL)
# A number alone, after "frame" or "slice", or padded with zeros. That of "mask2" may be a version.
_FRAME_NUMBER = re.compile(r"[\W_]*([0-9]+)|\D*(?:frame|slice)[\W_]?([0-9]+)\D*|\D*(0[0-9]{2,})\D*")
_LAST_NUMBER = re.compile(r"([0-9]+)\D*$")
_DAVIS_COLORS = {int.from_bytes(PALETTE[3 * index : 3 * index + 3]): index for index in range(1, 255)}


class LazyKeyframes[Source](Mapping[int, np.ndarray]):
    """The (H, W) labels of some frames, which `load` reads from their sources on each access."""

    def __init__(self, sources: Mapping[int, Source], load: Callable[[Source], np.ndarray]) -> None:
        self._sources, self._load = sources, load

    def __getitem__(self, index: int) -> np.ndarray:
        return self._load(self._sources[index])

    def __contains__(self, index: object) -> bool:
        return index in self._sources

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._sources))

    def __len__(self) -> int:
        return len(self._sources)


def split_keyframe_argument(argument: str | os.PathLike[str]) -> tuple[int | None, Path]:
    """Split INDEX=PATH. The index of a plain path is None."""
    match = None if os.path.lexists(argument) else _ASSIGNMENT.fullmatch(os.fspath(argument))
    return (int(match[1]), Path(match[2]).expanduser()) if match else (None, Path(argument))


def match_keyframe_files(
    arguments: Sequence[str | os.PathLike[str]], frames: FrameSequence
) -> dict[int, Path]:
    """Return the label image of each keyframe, by frame index.

    Args:
        arguments: Label images or labelme files, directories of them, or INDEX=PATH. A file has its frame's
            name or number. A single file without a number in its name labels the first frame.
        frames: The sequence that they label.

    Raises:
        InputError: A file's name matches no frame, or two files match the same one.
    """
    files: list[tuple[int | None, Path]] = []
    for index, path in map(split_keyframe_argument, arguments):
        if not path.exists():
            raise InputError(f"The keyframes {path} do not exist. Check the path.")
        files += [(None, each) for each in _list_label_files(path)] if path.is_dir() else [(index, path)]
    if not files:
        raise InputError(f"There are no label images in {', '.join(map(str, arguments))}. Check the path.")
    matcher = _FrameMatcher(frames)
    matched: dict[int, Path] = {}
    for index, path in files:
        index = matcher.find_frame(path, is_only_file=len(files) == 1) if index is None else index
        if matched.setdefault(index, path) != path:
            raise InputError(
                f"{matched[index]} and {path} both label frame {index}. Merge them into one file."
            )
    return matched


def read_keyframes(
    sources: Mapping[int, MaskLike], size_hw: tuple[int, int], options: ReadOptions
) -> Keyframes:
    """Check label images, and return their (H, W) track ids, which are read again on each access.

    A gray value or palette index is its own id. An RGB color has one id in all the images: its index in the
    DAVIS palette, or else the lowest unused number.
    """
    numbers: set[int] = set()
    color_ids: dict[int, int] = {}
    color_indices = set()
    for index in sorted(sources):
        values = np.unique(read_keyframe_labels(sources[index], size_hw, options)).tolist()
        if _has_colors(sources[index], options):
            color_indices.add(index)
            color_ids |= {color: _DAVIS_COLORS.get(color, 0) for color in values if color}
        else:
            numbers.update(values)
    used_ids = numbers | set(color_ids.values())
    free_ids = (number for number in count(1) if number not in used_ids)
    color_ids = {color: track_id or next(free_ids) for color, track_id in color_ids.items()}

    def load_labels(index: int) -> np.ndarray:
        labels = read_keyframe_labels(sources[index], size_hw, options)
        if index not in color_indices:
            return labels
        colors, inverse = np.unique(labels, return_inverse=True)
        return np.array([color_ids.get(color, 0) for color in colors.tolist()])[inverse]

    return LazyKeyframes({index: index for index in sources}, load_labels)


def _list_label_files(directory: Path) -> list[Path]:
    """Return a directory's images, or its labelme files, which lie alone or beside their images."""
    images, documents = list_frame_files(directory), sorted(directory.glob("[!.]*.json"))
    stems = {path.stem for path in images}
    return [path for path in documents if not images or path.stem in stems] or images


def _has_colors(source: MaskLike, options: ReadOptions) -> bool:
    """Return whether `read_keyframe_labels` returns the colors of a readable source as 0xRRGGBB."""
    if isinstance(source, np.ndarray) or is_roi_file(source) or is_binary_drawing(source, options):
        return False
    values = read_raw_image(source, replace(options, channel=None)).values
    return bool((values != values[..., :1]).any())


class _FrameMatcher:
    """Finds the frame that a label image's name refers to."""

    def __init__(self, frames: FrameSequence) -> None:
        self._frames = frames
        self._indices: dict[str | int, list[int]] = defaultdict(list)  # By file name, and by its last number.
        if isinstance(frames.get_source(0), str | os.PathLike):
            for index in range(len(frames)):
                self._indices[name := frames.get_name(index).casefold()].append(index)
                if number := _LAST_NUMBER.search(name):
                    self._indices[int(number[1])].append(index)

    def find_frame(self, path: Path, *, is_only_file: bool) -> int:
        name = path.stem.casefold()
        sequence_name = Path(self._frames.name).name.casefold()
        remainder = name.removeprefix(sequence_name).removeprefix(sequence_name.partition(".")[0] or ".")
        # Annotation tools append "_mask" or the like to the frame's name.
        prefixes = [name, *(name[: match.start()] for match in reversed(list(re.finditer(r"[\W_]", name))))]
        candidates = next((self._indices[each] for each in prefixes if each in self._indices), None)
        if candidates is None and (match := _FRAME_NUMBER.fullmatch(remainder)):
            number = int(match[match.lastindex or 1])
            candidates = self._indices.get(number) if self._indices else [number]
        elif candidates is None and is_only_file and not _LAST_NUMBER.search(remainder):
            candidates = [0]
        if candidates is None or len(candidates) > 1:
            raise InputError(
                f"The name of {path} identifies no frame of {self._frames.name}. Name it like its frame, "
                f"as in {self._frames.get_name(0)}.png, or give it as INDEX={path}, counting from 0."
            )
        return candidates[0]
