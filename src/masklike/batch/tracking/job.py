"""Prepare one sequence for tracking: its frames, its keyframes, and the configuration of its results."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from masklike.batch.discover import PathLike
from masklike.batch.tracking.inputs import SequenceInput, hash_frames
from masklike.core.classes import ClassDefinition
from masklike.core.concept import Concept
from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS
from masklike.io.keyframe_files import (
    Keyframes,
    match_keyframe_files,
    read_keyframes,
    split_keyframe_argument,
)
from masklike.io.keyframe_shapes import read_shape_keyframes
from masklike.io.masks import MaskLike
from masklike.io.sequences import FrameSequence, VolumeSequence, open_sequence
from masklike.io.volumes import find_drawn_slices, read_label_volume
from masklike.io.volumes.examples import is_volume_example
from masklike.io.volumes.labels import read_label_names
from masklike.storage.track_store import SequenceEntry

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

type KeyframeSources = Sequence[PathLike] | Mapping[int, MaskLike]

_HARDWARE_KEYS = ("device", "runtime", "precision", "note")  # A run may resume on other hardware.


@dataclass(frozen=True, kw_only=True)
class TrackOptions:
    """The arguments of `track_sequences` that apply to every sequence."""

    class_names: Mapping[int, str]
    min_score: float | None
    pixel_size: float | None
    slice_spacing: float | None

    def __post_init__(self) -> None:
        for name in ("pixel_size", "slice_spacing"):
            if (value := getattr(self, name)) is not None and not 0 < value < np.inf:
                raise InputError(f"{name} is {value}. Give a positive number of millimeters.")
        if invalid := [value for value in self.class_names if not isinstance(value, int) or value < 1]:
            raise InputError(f"The label value {invalid[0]} cannot be named. Give track ids, counted from 1.")


@dataclass(frozen=True, eq=False)
class TrackJob:
    """One sequence with either its keyframes or a concept."""

    entry: SequenceEntry
    frames: FrameSequence
    keyframes: Keyframes | None
    concept: Concept | None
    options: TrackOptions


def create_job(
    source: SequenceInput,
    output_directory: Path,
    segmenter: Segmenter,
    target: KeyframeSources | Concept,
    options: TrackOptions,
) -> TrackJob:
    """Open a sequence, and read and check its keyframes."""
    concept_axis = target.read_with.get("axis") if isinstance(target, Concept) else None
    reading = replace(segmenter.reading, axis=segmenter.reading.axis or concept_axis)
    frames = open_sequence(source.frame_paths or source.path, reading)
    frames.name = str(source.path)
    if len(frames) < 2:
        raise InputError(f"{source.path} has one frame. Give a video, a volume or a directory of frames.")
    config: dict[str, Any] = {"input": hash_frames(frames)}
    concept, keyframes, class_values = None, None, None
    if isinstance(target, Concept):
        concept, classes = target, target.class_definitions
        config |= {"examples": concept.fingerprint, "min_score": options.min_score}
        class_values = _assign_class_values(classes, options.class_names) if frames.volume else None
    else:
        frames, keyframes, stated_names = _load_keyframes(target, frames, segmenter)
        options = replace(options, class_names={**stated_names, **options.class_names})
        config["keyframes"], track_ids = _hash_keyframes(keyframes, frames)
        names = {track_id: options.class_names.get(track_id, DEFAULT_CLASS) for track_id in sorted(track_ids)}
        config["labels"] = list(names.items())
        classes = tuple(map(ClassDefinition, dict.fromkeys(names.values())))
    frames.set_spacing(options.pixel_size, options.slice_spacing)
    reading = replace(frames.options, axis=frames.axis)
    config |= {"reading": {**reading.display_options, "axis": frames.axis}, "class_values": class_values}
    config["slice_spacing"] = frames.is_volume and (frames.spacing_zyx or True)
    config |= {name: value for name, value in segmenter.describe().items() if name not in _HARDWARE_KEYS}
    paths = [_get_relative_path(path, output_directory) for path in source.frame_paths or [source.path]]
    entry = SequenceEntry(
        name=source.name,
        source=paths if source.frame_paths else paths[0],
        frame_count=len(frames),
        reading=asdict(reading),
        pixel_size=options.pixel_size,
        slice_spacing=options.slice_spacing,
        classes=list(map(asdict, classes)),
        class_values=class_values,
        config=json.loads(json.dumps(config)),
    )
    return TrackJob(entry, frames, keyframes, concept, options)


def _load_keyframes(
    sources: KeyframeSources, frames: FrameSequence, segmenter: Segmenter
) -> tuple[FrameSequence, Keyframes, dict[int, str]]:
    """Return the frames (a volume's slices along the drawn axis), the keyframes, and the names in them."""
    if not isinstance(sources, Mapping):
        (index, path), volume = split_keyframe_argument(sources[0]), frames.volume
        if (
            volume
            and len(sources) == 1
            and index is None
            and is_volume_example(volume.path, path, volume.options)
        ):
            drawn = find_drawn_slices(read_label_volume(path, volume), volume)
            return VolumeSequence(drawn.slices, frames.name), drawn, read_label_names(path, volume.options)
        sources = match_keyframe_files(sources, frames)
    if invalid := [index for index in sources if index not in range(len(frames))]:
        raise InputError(
            f"Keyframe {invalid[0]!r} is out of range: {frames.name} has frames 0 to {len(frames) - 1}."
        )
    files = {index: Path(each) for index, each in sources.items() if isinstance(each, str | os.PathLike)}
    for index, path in files.items():
        if path.absolute() == frames.get_source(index):
            raise InputError(f"The keyframe {path} is a frame. Give label images or labelme files.")
    if len(files) < len(sources) or any(path.suffix.lower() != ".json" for path in files.values()):
        return frames, read_keyframes(sources, frames.size_hw, frames.options), {}
    return frames, *read_shape_keyframes(
        files, frames, lambda prompt: segmenter.prompt(prompt.image, box=prompt.box, clicks=prompt.clicks)
    )


def _hash_keyframes(keyframes: Keyframes, frames: FrameSequence) -> tuple[str, set[int]]:
    """Return a hash of the keyframes' labels, and their track ids."""
    digest, track_ids = hashlib.sha256(), set()
    for index, labels in keyframes.items():
        digest.update(f"{index}:".encode() + labels.astype("<u4").tobytes())
        track_ids.update(np.unique(labels[labels > 0]).tolist())
    if not track_ids:
        raise InputError(f"The keyframes of {frames.name} are empty. Give each object a nonzero value.")
    return digest.hexdigest(), track_ids


def _assign_class_values(
    classes: Sequence[ClassDefinition], class_names: Mapping[int, str]
) -> dict[str, int]:
    """Give each class the value that it has in the examples' labels if that is known, else a free number."""
    given = {name: value for value, name in reversed(list(class_names.items()))}
    values: dict[str, int] = {}
    for each in classes:
        value = given.get(each.name) or each.source_id or (int(each.name) if each.name.isdecimal() else 0)
        values[each.name] = value if 0 < value < 2**32 and value not in values.values() else 0
    free_values = iter(sorted(set(range(1, len(values) + 1)) - set(values.values())))
    return {name: value or next(free_values) for name, value in values.items()}


def _get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, so that both can move together, if it is on that drive."""
    try:
        return os.path.relpath(path, directory.resolve())
    except ValueError:
        return str(path)
