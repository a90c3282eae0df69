"""Where `MemoryPredictor` looks, with a decoder that segments bright pixels in place of SAM 2."""

import cv2
import numpy as np
import pytest

from masklike.core.result import Instance
from masklike.inference.tracking.memory_predictor import MemoryPredictor
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.tracks import Track
from masklike.models.video_decoder import CELL_SIDE, ObjectMask


class BrightnessDecoder:
    """White pixels are the object. Gray ones are a look-alike with a low presence logit."""

    side = 128

    def embed(self, pixels):
        return pixels[..., 0].numpy()

    def encode_memory(self, *_):
        return object()

    def predict_object(self, gray, window, keyframes, recent):
        gray = gray[tuple(slice(CELL_SIDE * axis.start, CELL_SIDE * axis.stop) for axis in window)]
        gray = cv2.resize(gray, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA).astype(np.float32)
        presence_logit, threshold = (8, 127) if gray.max() > 200 else (0.5 if gray.any() else -5, 50)
        return ObjectMask((gray - threshold) / 20, 0.9, presence_logit, np.zeros(1))


def draw_frame(*rectangles):
    pixels = np.zeros((200, 320, 3), np.uint8)
    for (left, top, right, bottom), brightness in rectangles:
        pixels[top:bottom, left:right] = brightness
    return pixels


def predict_box(pixels, missing_count):
    keyframe = draw_frame(((20, 80, 60, 120), 255))
    instance = Instance.from_mask(keyframe[..., 0] > 0, "object", 1)
    track = Track(instance, 0, instance, missing_count)
    predictor = MemoryPredictor(BrightnessDecoder(), lambda _: keyframe, 1)
    predictor.add_keyframe(keyframe, [track], [instance])
    (estimate,) = predictor.predict_tracks(pixels, Motion(keyframe, keyframe), [track])
    return estimate and estimate.logits.to_instance(instance, 1).box


def test_an_object_that_outgrows_its_region_is_not_truncated():
    assert predict_box(draw_frame(((20, 80, 85, 120), 255)), 0) == pytest.approx((20, 80, 85, 120), abs=1)


@pytest.mark.parametrize("has_look_alike", [False, True])
def test_a_missing_object_is_found_anywhere_in_the_frame(has_look_alike):
    pixels = draw_frame(((250, 20, 290, 60), 255), ((20, 80, 60, 120), 100 * has_look_alike))
    assert predict_box(pixels, 3) == pytest.approx((250, 20, 290, 60), abs=1)


def test_a_missing_object_does_not_return_on_weak_evidence():
    assert predict_box(draw_frame(((20, 80, 60, 120), 100)), 3) is None
