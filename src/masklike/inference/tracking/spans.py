"""Split a sequence at its keyframes into spans, which are tracked independently."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from masklike.inference.tracking.keyframes import find_neighbors, get_track_ids


@dataclass(frozen=True)
class Span:
    """The unlabeled frames between two keyframes, or between a keyframe and an end of the sequence."""

    frames: range
    previous_keyframe: int | None
    next_keyframe: int | None


def split_into_spans(keyframe_indices: list[int], frame_count: int) -> Iterator[Span]:
    """Yield the span before each of the sorted keyframes, and the one after the last. Some may be empty."""
    for first, last in pairwise([None, *keyframe_indices, None]):
        yield Span(
            range(0 if first is None else first + 1, frame_count if last is None else last), first, last
        )


def get_affected_range(keyframes: Mapping[int, np.ndarray], index: int, frame_count: int) -> range:
    """Return the frames whose results depend on one keyframe.

    Args:
        keyframes: (H, W) labels by frame index, including those of `index`.
        index: The keyframe that was added or changed.
        frame_count: The length of the sequence.

    Returns:
        The frames between the neighboring keyframes. The range extends by one more span past a neighbor that
        lacks an object, because the object may return after it.
    """
    indices = sorted(keyframes)
    neighbors = list(find_neighbors(indices, index))
    track_ids = {each: get_track_ids(keyframes[each]) for each in (index, *neighbors) if each is not None}
    all_ids = frozenset().union(*track_ids.values())
    first, last = (
        find_neighbors(indices, each)[side] if each is not None and track_ids[each] < all_ids else each
        for side, each in enumerate(neighbors)
    )
    return range(0 if first is None else first + 1, frame_count if last is None else last)
