"""Read keyframes from labelme files, in which a label and a group id identify an object across frames."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.example import Example
from masklike.core.result import Instance, Result
from masklike.io.annotations import read_dataset
from masklike.io.exports.rasters import rasterize_tracks
from masklike.io.keyframe_files import Keyframes, LazyKeyframes
from masklike.io.sequences import FrameSequence

type _ObjectKey = tuple[str, Hashable]  # The label, and the group id or None.


def read_shape_keyframes(
    files: Mapping[int, Path], frames: FrameSequence, predict_mask: Callable[[Example], np.ndarray]
) -> tuple[Keyframes, dict[int, str]]:
    """Read one annotation file per keyframe.

    Args:
        files: The file of each frame index.
        frames: The sequence that they label.
        predict_mask: Returns the (H, W) bool mask of a box or of points.

    Returns:
        The (H, W) track ids by frame index, and the label of each id. Distinct group ids are the track ids.

    Raises:
        InputError: A file is unreadable, covers several images, or has objects that it does not tell apart.
    """
    objects = {index: _read_objects(files[index], frames, index, predict_mask) for index in sorted(files)}
    keys = list(dict.fromkeys(key for each in objects.values() for key in each))
    groups = [int(str(group)) if str(group).isdecimal() else 0 for _, group in keys]
    has_ids = len(set(groups)) == len(keys) and all(0 < group < 2**32 for group in groups)
    track_ids = dict(zip(keys, groups if has_ids else range(1, len(keys) + 1), strict=True))

    def rasterize_objects(instances: dict[_ObjectKey, Instance]) -> np.ndarray:
        tracked = tuple(replace(instance, track_id=track_ids[key]) for key, instance in instances.items())
        return rasterize_tracks(Result(frames.size_hw, {}, tracked))

    return LazyKeyframes(objects, rasterize_objects), {track_ids[key]: key[0] for key in keys}


def _read_objects(
    path: Path, frames: FrameSequence, index: int, predict_mask: Callable[[Example], np.ndarray]
) -> dict[_ObjectKey, Instance]:
    dataset = read_dataset(path, options=frames.options)
    if len(dataset) != 1:
        raise InputError(f"{path} annotates {len(dataset)} images. Give one labelme file for each keyframe.")
    annotation, frame = dataset.annotations[0], frames[index]
    shapes = dataset.parse_shapes(annotation)
    numbers_by_key: dict[_ObjectKey, set[int]] = defaultdict(set)
    for number, shape in enumerate(shapes):
        if not shape.is_background:
            numbers_by_key[shape.class_name, shape.group].add(number)
    objects = {}
    for key, numbers in numbers_by_key.items():
        if key[1] is None and len(numbers) > 1:
            raise InputError(
                f"{path} has {len(numbers)} shapes labeled {key[0]!r} without a group id. "
                "Give each object a group id, the same in every keyframe."
            )
        selected = [shape for number, shape in enumerate(shapes) if number in numbers or shape.is_background]
        if labeled := dataset.decode_image(annotation, selected, frame):
            masks = [*(instance.mask for instance in labeled.instances), *map(predict_mask, labeled.prompts)]
            if np.any(masks):
                objects[key] = Instance.from_mask(np.logical_or.reduce(masks), key[0], 1.0)
    for message in dataset.describe_skipped():
        warnings.warn(message, MasklikeWarning, stacklevel=2)
    return objects
