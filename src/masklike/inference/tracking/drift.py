"""Estimate how far a pass through a volume has strayed from its structure."""

import math

import cv2
import numpy as np

from masklike.core.result import Instance
from masklike.inference.tracking.patches import compute_signed_distance, crop_mask, get_window, pad_box
from masklike.inference.tracking.tracks import Pixels, Track

RELIABLE_SCORE, DRIFT_RATE = 0.9, 180.0
MIN_OVERLAP = 0.1  # With the previous slice's mask, as a fraction of the smaller one.
MIN_CONTRAST_FRACTION = 0.15  # Of the keyframe's contrast.
RING_WIDTH = 0.3  # In units of the object's radius.


def estimate_drift(instance: Instance, keyframe_instance: Instance, depth_ratio: float) -> float:
    """Return the drift that one slice adds.

    SAM 2 strays into neighboring tissue where a structure has no clear outline, and its score shows this.
    The missing IoU times the object's half thickness is the error of the outline. That error and the slice
    distance are in units of the object's size, so the sum over a pass does not depend on the resolution.
    """
    mask = np.pad(keyframe_instance.crop, 1)
    perimeter = sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in (0, 1))
    outline_error = max(0, RELIABLE_SCORE - instance.score) * keyframe_instance.area / perimeter
    return DRIFT_RATE * outline_error * depth_ratio / max(instance.crop.size, keyframe_instance.crop.size)


def has_strayed(track: Track, instance: Instance, pixels: Pixels) -> bool:
    """Return whether a mask is detached from the previous slice's, or has lost the keyframe's contrast."""
    shared_area = np.count_nonzero(instance.crop & crop_mask(track.instance, instance.box))
    if shared_area < MIN_OVERLAP * min(instance.area, track.instance.area):
        return True
    contrast = track.keyframe_contrast
    return bool(contrast) and _measure_contrast(pixels, instance)[0] / contrast < MIN_CONTRAST_FRACTION


def measure_distinct_contrast(pixels: Pixels, instance: Instance) -> float:
    """Return an object's contrast to its surroundings, or 0 if their gray levels overlap too much."""
    contrast, deviation = _measure_contrast(pixels, instance)
    return contrast if abs(contrast) > deviation else 0.0


def _measure_contrast(pixels: Pixels, instance: Instance) -> tuple[float, float]:
    """Return the mean gray level of a mask minus that of a ring around it, and their summed deviations."""
    width = 2 + round(RING_WIDTH * math.sqrt(instance.area / math.pi))
    box = pad_box(instance.box, width, instance.size_hw)
    gray, mask = cv2.cvtColor(pixels[get_window(box)], cv2.COLOR_RGB2GRAY), crop_mask(instance, box)
    inside, ring = gray[mask], gray[~mask & (compute_signed_distance(mask) > -width)]
    if not len(ring):
        return 0.0, 0.0
    return float(inside.mean() - ring.mean()), float(inside.std() + ring.std())
