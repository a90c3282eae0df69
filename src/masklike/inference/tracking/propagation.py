"""One pass from a keyframe through a span, in one direction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from masklike.inference.tracking.drift import estimate_drift, has_strayed, measure_distinct_contrast
from masklike.inference.tracking.keyframes import Keyframes, find_neighbors
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.patches import Patch, resolve_overlaps
from masklike.inference.tracking.tracks import Estimate, Observation, Pixels, Predictor, Track

MIN_RELIABILITY = 0.05  # Below it, a pass through a volume stops following an object.


@dataclass(frozen=True)
class Propagation:
    """The inputs of a pass. Its changing state is a list of tracks.

    Attributes:
        read_pixels: Returns a frame by its index.
        create_predictor: Takes the number of objects.
        keyframes: All keyframes of the sequence.
        origin: The keyframe at which the pass starts.
        direction: 1 for forwards, -1 for backwards.
        is_volume: Whether the frames are slices, in which an object that has ended does not return.
        depth_ratio: The distance between slices, in pixels.
    """

    read_pixels: Callable[[int], Pixels]
    create_predictor: Callable[[int], Predictor]
    keyframes: Keyframes
    origin: int
    direction: int
    is_volume: bool
    depth_ratio: float

    @cached_property
    def neighbors(self) -> tuple[int | None, int | None]:
        """The keyframe behind the origin, and the one at which the pass ends."""
        behind, ahead = find_neighbors(self.keyframes.indices, self.origin)[:: self.direction]
        return behind, ahead

    def create_tracks(self) -> list[Track]:
        """Return the tracks at the origin."""
        tracks, ahead = (
            self._start_tracks(self.origin, self.keyframes.track_ids[self.origin]),
            self.neighbors[1],
        )
        if ahead is not None:
            instances = {instance.track_id: instance for instance in self.keyframes.read_instances(ahead)}
            shared = [track for track in tracks if track.instance.track_id in instances]
            targets = [instances[track.instance.track_id] for track in shared]
            self._predictor.add_keyframe(self.read_pixels(ahead), shared, targets)
        return tracks + self._find_occluded_tracks()

    def advance_tracks(self, tracks: list[Track], index: int) -> list[Observation]:
        """Update `tracks` with the next frame, and return an observation of each."""
        active = [
            track
            for track in tracks
            if not self.is_volume or (not track.missing_count and track.reliability > MIN_RELIABILITY)
        ]
        estimates = self._predict_tracks(active, index) if active else []
        for track in tracks:
            track.missing_count += 1
        for track, estimate, patch in estimates:
            if not (instance := patch.to_instance(track.instance, estimate.score)):
                continue
            if self.is_volume and has_strayed(track, instance, self.read_pixels(index)):
                track.drift = math.inf
                continue
            track.set_instance(instance)
            if estimate.update_memory:
                estimate.update_memory(patch)
            if self.is_volume:
                track.drift += estimate_drift(instance, track.keyframe_instance, self.depth_ratio)
        return [
            Observation(
                track.instance.track_id, None if track.missing_count else track.instance, track.reliability
            )
            for track in tracks
        ]

    def _predict_tracks(self, tracks: Sequence[Track], index: int) -> list[tuple[Track, Estimate, Patch]]:
        """Return the visible tracks, with their estimates and disjoint logits."""
        previous_pixels, pixels = self.read_pixels(index - self.direction), self.read_pixels(index)
        estimates = self._predictor.predict_tracks(pixels, Motion(previous_pixels, pixels), tracks)
        visible = _drop_false_returns(
            [pair for pair in zip(tracks, estimates, strict=True) if pair[1]], pixels.shape[:2]
        )
        patches = resolve_overlaps([estimate.logits for _, estimate in visible], pixels.shape[:2])
        return [(*pair, patch) for pair, patch in zip(visible, patches, strict=True)]

    @cached_property
    def _predictor(self) -> Predictor:
        return self.create_predictor(max(1, len(self.keyframes.track_ids[self.origin])))

    def _start_tracks(self, index: int, track_ids: frozenset[int]) -> list[Track]:
        instances = [each for each in self.keyframes.read_instances(index) if each.track_id in track_ids]
        tracks = [Track(instance, index, instance) for instance in instances]
        for track in tracks if self.is_volume else ():
            track.keyframe_contrast = measure_distinct_contrast(self.read_pixels(index), track.instance)
        self._predictor.add_keyframe(self.read_pixels(index), tracks, instances)
        return tracks

    def _find_occluded_tracks(self) -> list[Track]:
        """Return the objects of the keyframe behind that the origin lacks because they are hidden in it.

        An object that the predictor still finds at the origin was left out on purpose, and has ended. One
        that is in the keyframe ahead is followed by the opposite pass.
        """
        (behind, ahead), track_ids = self.neighbors, self.keyframes.track_ids
        if self.is_volume or behind is None:
            return []
        missing_ids = (
            track_ids[behind] - track_ids[self.origin] - (track_ids[ahead] if ahead is not None else set())
        )
        if not missing_ids:
            return []
        tracks, pixels = self._start_tracks(behind, missing_ids), self.read_pixels(self.origin)
        for track in tracks:
            track.missing_count = abs(self.origin - behind)
        estimates = self._predictor.predict_tracks(pixels, Motion(pixels, pixels), tracks)
        return [track for track, estimate in zip(tracks, estimates, strict=True) if estimate is None]


def _drop_false_returns(
    visible: list[tuple[Track, Any]], size_hw: Sequence[int]
) -> list[tuple[Track, Estimate]]:
    """Drop each missing object that seems to return mostly on an object that has stayed visible."""
    if not any(track.missing_count for track, _ in visible):
        return visible
    is_taken = np.zeros(size_hw, bool)
    for track, estimate in visible:
        if not track.missing_count:
            is_taken[estimate.logits.window] |= estimate.logits.values > 0

    def is_mostly_free(logits: Patch) -> bool:
        mask = logits.values > 0
        return bool(2 * np.count_nonzero(mask & is_taken[logits.window]) < np.count_nonzero(mask))

    return [
        (track, each) for track, each in visible if not track.missing_count or is_mostly_free(each.logits)
    ]
