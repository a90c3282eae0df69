"""Give the instances of a sequence's keyframes the identities that tracking needs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from masklike.storage.entry import EncodedInstance

Instances = Sequence[EncodedInstance]


def assign_track_ids(keyframes: Mapping[int, Instances]) -> dict[int, list[EncodedInstance]]:
    """Return the keyframes in frame order, with a `track_id` on every instance that is unique in its frame.

    An instance without one continues the nearest track of its class that a neighboring keyframe has and its
    own frame lacks, or else starts a track.
    """
    indices = sorted(keyframes)
    new_ids = count(1 + max((x.track_id or 0 for each in keyframes.values() for x in each), default=0))
    assigned: dict[int, list[EncodedInstance]] = {}
    previous: list[EncodedInstance] = []
    for position, index in enumerate(indices):
        instances = _clear_duplicate_ids(keyframes[index])
        following = keyframes[indices[position + 1]] if position + 1 < len(indices) else ()
        for neighbors in (previous, following):
            _continue_tracks(instances, neighbors)
        previous = assigned[index] = [x._replace(track_id=x.track_id or next(new_ids)) for x in instances]
    return assigned


def _clear_duplicate_ids(instances: Instances) -> list[EncodedInstance]:
    first_indices = {each.track_id: index for index, each in reversed(list(enumerate(instances)))}
    return [
        x if first_indices[x.track_id] == i else x._replace(track_id=None) for i, x in enumerate(instances)
    ]


def _continue_tracks(instances: list[EncodedInstance], neighbors: Instances) -> None:
    """Copy unused track ids from `neighbors` to the `instances` without one, closest pairs first."""
    used_ids = {instance.track_id for instance in instances} | {None}
    candidates = [neighbor for neighbor in neighbors if neighbor.track_id not in used_ids]
    if not candidates:
        return
    boxes = np.array([candidate.box for candidate in candidates])
    centers, diagonals = (boxes[:, :2] + boxes[:, 2:]) / 2, np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T)
    class_names = np.array([candidate.class_name for candidate in candidates])
    class_counts = Counter(each.class_name for each in instances) | Counter(x.class_name for x in neighbors)
    pairs: list[tuple[float, int, int]] = []
    for index, instance in enumerate(instances):
        if instance.track_id is None:
            left, top, right, bottom = instance.box
            distances = np.hypot(*(centers - ((left + right) / 2, (top + bottom) / 2)).T)
            is_near = distances <= diagonals + math.hypot(right - left, bottom - top)
            is_near |= class_counts[instance.class_name] == 1  # The only one of its class may move anywhere.
            matches = np.flatnonzero(is_near & (class_names == instance.class_name)).tolist()
            pairs += [(float(distances[match]), index, match) for match in matches]
    for _, index, match in sorted(pairs):
        if instances[index].track_id is None and (track_id := candidates[match].track_id) not in used_ids:
            instances[index] = instances[index]._replace(track_id=track_id)
            used_ids.add(track_id)
