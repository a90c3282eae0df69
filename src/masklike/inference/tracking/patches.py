"""Maps over a box of a frame, so that an object's cost does not grow with the frame's size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from masklike.core.result import Instance
from masklike.methods.encoded_image import Box
from masklike.ops.maps import compute_distance_transform


@dataclass(frozen=True, eq=False)
class Patch:
    """(h, w) float32 values of the pixels in `box`. Positive values are inside the object."""

    box: Box
    values: NDArray[np.float32]

    @property
    def window(self) -> tuple[slice, slice]:
        return get_window(self.box)

    def to_instance(self, template: Instance, score: float) -> Instance | None:
        """Return the positive pixels with the class and track of `template`, or None if there is none."""
        if not (mask := self.values > 0).any():
            return None
        instance = Instance.from_mask(mask, template.class_name, score)
        box = shift_box(instance.box, *self.box[:2])
        return replace(template, score=score, box=box, crop=instance.crop)


def get_window(box: Box) -> tuple[slice, slice]:
    """Convert a box to an index into an (H, W) array."""
    return slice(box[1], box[3]), slice(box[0], box[2])


def shift_box(box: Box, x: int, y: int) -> Box:
    """Translate a box."""
    return box[0] + x, box[1] + y, box[2] + x, box[3] + y


def enclose_boxes(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that contains all `boxes`."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def pad_box(box: Box, padding: int, size_hw: Sequence[int]) -> Box:
    """Grow a box on each side, within the frame."""
    left, top, right, bottom = box
    return (
        max(0, left - padding),
        max(0, top - padding),
        min(size_hw[1], right + padding),
        min(size_hw[0], bottom + padding),
    )


def crop_mask(instance: Instance, box: Box) -> NDArray[np.bool_]:
    """Return the (h, w) part of an instance's mask that lies in any box."""
    mask = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
    left, top = max(box[0], instance.box[0]), max(box[1], instance.box[1])
    shared = left, top, max(left, min(box[2], instance.box[2])), max(top, min(box[3], instance.box[3]))
    source = get_window(shift_box(shared, -instance.box[0], -instance.box[1]))
    mask[get_window(shift_box(shared, -box[0], -box[1]))] = instance.crop[source]
    return mask


def compute_iou(first: Instance, second: Instance) -> float:
    """Return the intersection over union of two instances."""
    shared_area = np.count_nonzero(first.crop & crop_mask(second, first.box))
    return shared_area / (first.area + second.area - shared_area)


def compute_signed_distance(mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return each pixel's distance to the outline of an (h, w) mask: positive inside, negative outside."""
    outside = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3).clip(max=sum(mask.shape))
    return np.where(mask, compute_distance_transform(mask) - 0.5, 0.5 - outside)


def resolve_overlaps(patches: Sequence[Patch], size_hw: Sequence[int]) -> list[Patch]:
    """Give each pixel to the patch with the highest value there, the first one if several are equal."""
    if len(patches) < 2:
        return list(patches)
    highest, owners = np.zeros(size_hw, np.float32), np.full(size_hw, -1, np.int32)
    for index, patch in enumerate(patches):
        is_higher = patch.values > highest[patch.window]
        highest[patch.window][is_higher], owners[patch.window][is_higher] = patch.values[is_higher], index
    return [
        Patch(patch.box, np.where(owners[patch.window] == index, patch.values, -np.abs(patch.values)))
        for index, patch in enumerate(patches)
    ]
