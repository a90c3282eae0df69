"""The tracker's decisions, with a scripted predictor in place of a network."""

import tracemalloc
from collections import deque

import numpy as np
import pytest
from tracking_samples import create_texture, draw_clip, paint_track_ids

from masklike.core.result import Instance
from masklike.inference.tracking.linking import MAX_MISSING_SLICES, LinkedTracks
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.patches import Patch
from masklike.inference.tracking.tracker import Tracker
from masklike.inference.tracking.tracks import Estimate


class ScriptedPredictor:
    """Finds each track in `select_mask(pixels, track)`."""

    def __init__(self, select_mask, score):
        self.select_mask, self.score = select_mask, score

    def add_keyframe(self, pixels, tracks, instances):
        pass

    def predict_tracks(self, pixels, motion, tracks):
        box, masks = (0, 0, *pixels.shape[1::-1]), [self.select_mask(pixels[..., 0], each) for each in tracks]
        return [
            Estimate(Patch(box, mask - np.float32(0.5)), self.score) if mask.any() else None for mask in masks
        ]


@pytest.fixture
def run_scripted(tiny_segmenter, monkeypatch):
    def run_tracker(frames, keyframes, select_mask, score=0.95, **options):
        monkeypatch.setattr(Tracker, "_create_predictor", lambda *_: ScriptedPredictor(select_mask, score))
        return map(paint_track_ids, tiny_segmenter.track_objects(frames, keyframes, **options))

    return run_tracker


def select_bright_pixels(gray, track):
    return gray > 160


def repeat_previous_mask(gray, track):
    return track.instance.mask


def draw_volume(is_inside):
    voxels = 70 + 120 * is_inside + 6 * create_texture(is_inside.shape, 0)
    return voxels.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("score", [0.3, 0.95])
@pytest.mark.parametrize("depth_ratio", [1, 3])
def test_a_structure_ends_although_the_predictor_continues(run_scripted, score, depth_ratio):
    z, y, x = np.mgrid[-45:45:depth_ratio, -24:24, -24:24]
    sphere, center = x**2 + y**2 + z**2 < 12**2, 45 // depth_ratio
    options = {"is_volume": True, "spacing_zyx": (depth_ratio, 1, 1)}
    results = run_scripted(
        draw_volume(sphere), {center: sphere[center]}, repeat_previous_mask, score, **options
    )
    actual = np.array(list(results)) > 0
    assert not actual[abs(z) > 13].any()
    assert (actual & sphere).sum() > 0.9 * sphere.sum()


def test_a_tube_is_followed_far_beyond_its_width(run_scripted):
    z, y, x = np.mgrid[:120, :32, :32]
    tube = np.hypot(y - 16, x - 10 - z / 10) < 5
    results = run_scripted(draw_volume(tube), {0: tube[0]}, select_bright_pixels, is_volume=True)
    assert np.array_equal(np.array(list(results)) > 0, tube)


@pytest.mark.parametrize(("is_volume", "returns"), [(False, True), (True, False)])
@pytest.mark.parametrize("has_empty_keyframe", [False, True])
def test_a_hidden_object_returns_only_in_a_video(run_scripted, is_volume, returns, has_empty_keyframe):
    masks = np.zeros((9, 32, 32), bool)
    masks[[0, 1, 2, 7, 8], 8:20, 8:20] = True
    keyframes = {index: masks[index] for index in ([0, 4] if has_empty_keyframe else [0])}
    actual = list(run_scripted(draw_volume(masks), keyframes, select_bright_pixels, is_volume=is_volume))
    assert [each.any() for each in actual] == [True] * 3 + [False] * 4 + [returns] * 2


def test_a_visible_object_that_a_keyframe_omits_has_ended(run_scripted):
    frames, labels = draw_clip(6)
    actual = list(run_scripted(frames, {0: labels[0] == 3, 3: labels[3] < 0}, select_bright_pixels))
    assert [each.any() for each in actual] == [True] * 3 + [False] * 3


def test_a_lost_object_does_not_take_over_a_similar_one(run_scripted):
    labels = np.zeros((4, 32, 64), np.uint8)
    labels[0, 8:20, 4:16], labels[:, 8:20, 40:52] = 1, 2

    def select_mask(gray, track):
        is_lost = track.instance.track_id == 1 and not track.missing_count
        return (gray > 160) & (not is_lost)

    assert np.array_equal(list(run_scripted(draw_volume(labels > 0), {0: labels[0]}, select_mask)), labels)


def test_memory_is_flat_in_a_backward_pass(run_scripted):
    frame, peaks = np.full((256, 256), 200, np.uint8), []
    for frame_count in (8, 80):
        tracemalloc.start()
        deque(
            run_scripted([frame] * frame_count, {frame_count - 1: frame > 0}, select_bright_pixels), maxlen=0
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 10 * frame.size


def link_squares(lefts_by_frame, is_volume=False):
    """Link 10-pixel squares, given the left edge of each, and return their track ids."""
    tracks, blank, track_ids = LinkedTracks(), np.zeros((32, 200, 3), np.uint8), []
    for lefts in lefts_by_frame:
        squares = [Instance("a", 1, (x, 5, x + 10, 15), np.ones((10, 10), bool), (32, 200)) for x in lefts]
        track_ids.append(
            [each.track_id for each in tracks.link_detections(squares, Motion(blank, blank), is_volume)]
        )
    return track_ids


def test_detections_keep_their_ids_through_entry_and_occlusion():
    lefts = [[0], [100, 4], [103], [106], [20, 109, 180]]
    assert link_squares(lefts) == [[1], [2, 1], [2], [2], [1, 2, 3]]


def test_structures_far_apart_in_a_volume_get_different_ids():
    lefts = [[0], [], [2], *[[]] * (MAX_MISSING_SLICES + 1), [2], [14]]
    assert [ids for ids in link_squares(lefts, is_volume=True) if ids] == [[1], [1], [2], [3]]
