"""Give the detections of consecutive frames stable track ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from masklike.core.result import Instance
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.patches import compute_iou

MAX_MISSING_FRAMES, MAX_MISSING_SLICES = 60, 2  # A track ends when it is undetected for longer.
MIN_IOU = 0.1
MAX_AREA_RATIO = 3  # Of a track and a detection that are linked without overlapping.
DISTANCE_PER_MISSING_FRAME, MAX_DISTANCE = 0.5, 6.0  # How far an object can move unseen, in its diameters.


@dataclass(eq=False)
class LinkedTracks:
    """The tracks that can still continue. Checkpoints store it."""

    instances: list[Instance] = field(default_factory=list)  # The latest detection of each.
    missing_counts: list[int] = field(default_factory=list)
    last_track_id: int = 0

    def link_detections(
        self, detections: Sequence[Instance], motion: Motion, is_volume: bool
    ) -> list[Instance]:
        """Add a frame, and return its detections with their track ids."""
        expected = [
            instance if missing_count else replace(instance, box=motion.move_box(instance))
            for instance, missing_count in zip(self.instances, self.missing_counts, strict=True)
        ]
        matches = _match_detections(expected, self.missing_counts, detections, may_jump=not is_volume)
        linked = []
        for index, detection in enumerate(detections):
            self.last_track_id += index not in matches
            track_id = self.instances[matches[index]].track_id if index in matches else self.last_track_id
            linked.append(replace(detection, track_id=track_id))
        limit, matched = MAX_MISSING_SLICES if is_volume else MAX_MISSING_FRAMES, set(matches.values())
        kept = [
            index for index, count in enumerate(self.missing_counts) if index not in matched and count < limit
        ]
        self.instances = linked + [self.instances[index] for index in kept]
        self.missing_counts = [0] * len(linked) + [self.missing_counts[index] + 1 for index in kept]
        return linked


def _match_detections(
    expected: Sequence[Instance],
    missing_counts: Sequence[int],
    detections: Sequence[Instance],
    may_jump: bool,
) -> dict[int, int]:
    """Return the index in `expected` for each matched detection: by overlap first, then by distance."""
    boxes = np.array([detection.box for detection in detections]).reshape(-1, 4)
    centers, areas = (boxes[:, :2] + boxes[:, 2:]) / 2, np.array([detection.area for detection in detections])
    candidates = []
    for track_index, (track, missing_count) in enumerate(zip(expected, missing_counts, strict=True)):
        overlaps = ((boxes[:, :2] < track.box[2:]) & (boxes[:, 2:] > track.box[:2])).all(axis=1)
        distances = np.hypot(*(centers - np.add(track.box[:2], track.box[2:]) / 2).T) / math.sqrt(
            track.crop.size
        )
        is_near = distances < min(1.5 + DISTANCE_PER_MISSING_FRAME * missing_count, MAX_DISTANCE)
        is_near &= may_jump & (np.abs(np.log(areas / track.area)) < math.log(MAX_AREA_RATIO))
        for index in np.flatnonzero(overlaps | is_near).tolist():
            if detections[index].class_name != track.class_name:
                continue
            if (iou := compute_iou(track, detections[index]) if overlaps[index] else 0) >= MIN_IOU:
                candidates.append((missing_count > 0, -iou, track_index, index))
            elif is_near[index]:
                candidates.append((True, distances[index], track_index, index))
    matches: dict[int, int] = {}
    matched_tracks = set()
    for *_, track_index, index in sorted(candidates):
        if index not in matches and track_index not in matched_tracks:
            matches[index] = track_index
            matched_tracks.add(track_index)
    return matches
