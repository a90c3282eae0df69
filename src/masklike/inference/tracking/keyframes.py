"""Validate keyframes, and convert their labels to instances on demand."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np

from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS
from masklike.core.result import Instance
from masklike.io.instance_labels import compact_labels, split_instances
from masklike.io.keyframes import read_keyframe_labels
from masklike.io.masks import MaskLike
from masklike.io.sequences import FrameSequence

MAX_OBJECT_COUNT = 10_000  # In one keyframe.


class Keyframes:
    """The labeled frames of a sequence. Only the ids and a digest of each one stay in memory.

    Attributes:
        indices: The frame indices, in ascending order.
        track_ids: The objects of each keyframe.
        digests: Identifies the labels of each keyframe.
        class_names: The class of every track.
    """

    def __init__(
        self, labels: Mapping[int, MaskLike], frames: FrameSequence, class_names: Mapping[int, str]
    ) -> None:
        if not isinstance(labels, Mapping):
            raise InputError(f"keyframes is a {type(labels).__name__}. Give {{frame index: labels}}.")
        for index in labels:
            if not isinstance(index, Integral) or not 0 <= index < len(frames):
                raise InputError(
                    f"keyframes has the index {index!r}. Give integers from 0 to {len(frames) - 1}."
                )
        self._labels, self._frames = labels, frames
        self.indices = sorted(map(int, labels))
        self.track_ids: dict[int, frozenset[int]] = {}
        self.digests: dict[int, str] = {}
        for index in self.indices:
            values = self._read_labels(index)
            self.track_ids[index] = track_ids = get_track_ids(values)
            self.digests[index] = hashlib.sha256(values.astype(np.int64).tobytes()).hexdigest()
            if len(track_ids) > MAX_OBJECT_COUNT:
                raise InputError(
                    f"Keyframe {index} has {len(track_ids):,} values. Give {MAX_OBJECT_COUNT:,} at most."
                )
        if not (all_ids := sorted(frozenset().union(*self.track_ids.values()))):
            raise InputError("The keyframes contain no object. Give each object's pixels a non-zero value.")
        self.class_names = {track_id: class_names.get(track_id, DEFAULT_CLASS) for track_id in all_ids}

    def read_instances(self, index: int) -> list[Instance]:
        """Return the objects of one keyframe, by ascending track id."""
        values, instances = self._read_labels(index), []
        for instance in split_instances(compact_labels(values), DEFAULT_CLASS):
            track_id = int(values[instance.window][instance.crop][0])
            instances.append(replace(instance, class_name=self.class_names[track_id], track_id=track_id))
        return sorted(instances, key=lambda instance: instance.track_id or 0)

    def _read_labels(self, index: int) -> np.ndarray:
        try:
            return read_keyframe_labels(self._labels[index], self._frames.size_hw, self._frames.options)
        except InputError as error:
            raise InputError(f"Keyframe {index}: {error}") from error


def get_track_ids(labels: np.ndarray) -> frozenset[int]:
    """Return the non-zero values of (H, W) labels."""
    return frozenset(np.unique(labels[labels != 0]).tolist())


def find_neighbors(indices: list[int], index: int) -> tuple[int | None, int | None]:
    """Return the last of the sorted `indices` before `index` and the first after it, or None."""
    before, after = bisect_left(indices, index), bisect_right(indices, index)
    return indices[before - 1] if before else None, indices[after] if after < len(indices) else None
