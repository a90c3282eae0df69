"""Dense optical flow between two frames."""

import math
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from masklike.core.result import Instance
from masklike.inference.tracking.patches import (
    Patch,
    compute_signed_distance,
    crop_mask,
    enclose_boxes,
    pad_box,
    shift_box,
)
from masklike.methods.encoded_image import Box
from masklike.ops.maps import resize_array

FLOW_SIDE_RANGE = (96, 512)  # Each side of a frame is resized into this range.
MAX_MOTION_SAMPLES = 1000


class Motion:
    """The motion from one (H, W, 3) frame to the next. Each direction is computed on first use."""

    def __init__(self, previous_pixels: NDArray[np.uint8], pixels: NDArray[np.uint8]) -> None:
        self.previous_pixels, self.pixels = previous_pixels, pixels

    def move_box(self, instance: Instance) -> Box:
        """Return an instance's box, translated by the median motion of its pixels."""
        step = math.ceil(math.sqrt(instance.area / MAX_MOTION_SAMPLES))
        rows, columns = np.nonzero(instance.crop[::step, ::step])
        if not len(rows):
            return instance.box
        points = np.stack([columns, rows], axis=1)[None] * step + instance.box[:2]
        x, y = np.median(self._sample_flow(self._forward_flow, points), axis=(0, 1))
        return shift_box(instance.box, round(x), round(y))

    def warp_instance(self, instance: Instance) -> Patch:
        """Return the signed distance to an instance's outline, moved into the next frame."""
        padding = 4 + round(0.25 * math.sqrt(instance.crop.size))
        box = pad_box(enclose_boxes([instance.box, self.move_box(instance)]), padding, instance.size_hw)
        points = np.stack(np.meshgrid(np.arange(box[0], box[2]), np.arange(box[1], box[3])), axis=2)
        sources = (points - box[:2] + self._sample_flow(self._backward_flow, points)).astype(np.float32)
        distance = compute_signed_distance(crop_mask(instance, box))
        return Patch(box, cv2.remap(distance, sources, None, cv2.INTER_LINEAR, borderValue=-1))

    @cached_property
    def _forward_flow(self) -> NDArray[np.float32]:
        return _compute_flow(self.previous_pixels, self.pixels)

    @cached_property
    def _backward_flow(self) -> NDArray[np.float32]:
        return _compute_flow(self.pixels, self.previous_pixels)

    def _sample_flow(self, flow: NDArray[np.float32], points_xy: np.ndarray) -> np.ndarray:
        """Interpolate a flow at (h, w, 2) points. The points and the result are in the frame's pixels."""
        scale_xy = np.divide(flow.shape[1::-1], self.pixels.shape[1::-1])
        points_xy = ((points_xy + 0.5) * scale_xy - 0.5).astype(np.float32)
        return cv2.remap(flow, points_xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) / scale_xy


def _compute_flow(source: NDArray[np.uint8], target: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the (h, w, 2) displacement of each pixel of `source`, at a limited resolution."""
    size_hw = np.clip(source.shape[:2], *FLOW_SIDE_RANGE).tolist()
    first, second = (cv2.cvtColor(resize_array(x, size_hw), cv2.COLOR_RGB2GRAY) for x in (source, target))
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(int(math.log2(max(size_hw) / FLOW_SIDE_RANGE[0])))
    return estimator.calc(first, second, None)
