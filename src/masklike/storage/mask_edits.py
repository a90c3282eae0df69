"""Apply a manually edited mask file to the result that it was rendered from."""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from masklike.core.errors import InputError
from masklike.core.result import Instance, Result
from masklike.io.exports.rasters import get_class_numbers, rasterize_instances
from masklike.storage.entry import ResultEntry
from masklike.storage.mask_decoding import decode_class_map

type Mask = NDArray[np.bool_]
type Patch = tuple[int, int, Mask]  # The top and left of a crop, and the crop.


def apply_edits(result: Result, data: bytes, name: str) -> Result:
    """Update `result` to match the mask file `data`. Added pixels join an adjacent instance or form one."""
    written = rasterize_instances(result, get_class_numbers(result))
    class_map = decode_class_map(data, name, written, len(result.scores))
    # Unchanged pixels keep their classes, because the file cannot represent overlapping classes.
    changed = class_map != written
    del written
    scores = dict(result.scores)
    instances: list[Instance] = []
    for number, class_name in enumerate(result.scores, 1):
        previous = result.instances_of(class_name)
        crops = [
            instance.crop & ~(changed[instance.window] & (class_map[instance.window] != number))
            for instance in previous
        ]
        groups = [[(each.box[1], each.box[0], crop)] for each, crop in zip(previous, crops, strict=True)]
        for index, patch in _assign_added_pixels(changed & (class_map == number), groups[:]):
            if index is None:
                groups.append([patch])
            else:
                groups[index].append(patch)
        instance_count = len(instances)
        for index, patches in enumerate(groups):
            if any(crop.any() for *_, crop in patches):
                score = previous[index].score if index < len(previous) else 1.0
                instances.append(_merge_patches(patches, class_name, score, result.size_hw))
        if (is_present := len(instances) > instance_count) != bool(previous):
            scores[class_name] = float(is_present)
    return Result(result.size_hw, scores, tuple(sorted(instances, key=lambda instance: -instance.score)))


def select_original(candidates: Sequence[ResultEntry], data: bytes) -> ResultEntry:
    """Return the candidate whose mask differs from the file `data` in the fewest pixels."""

    def count_changed_pixels(entry: ResultEntry) -> float:
        result = entry.to_result()
        written = rasterize_instances(result, get_class_numbers(result))
        try:
            return int(np.count_nonzero(decode_class_map(data, "", written, len(result.scores)) != written))
        except InputError:
            return math.inf

    return min(candidates, key=count_changed_pixels)


def _assign_added_pixels(
    added: Mask, groups: Sequence[Sequence[Patch]]
) -> Iterator[tuple[int | None, Patch]]:
    """Yield the parts of the (H, W) `added` pixels, each with the index of the nearest group it touches."""
    if not added.any():
        return
    owners = np.zeros(added.shape, np.min_scalar_type(len(groups)))
    for number, ((top, left, crop), *_) in enumerate(groups, 1):
        owners[top : top + crop.shape[0], left : left + crop.shape[1]][crop] = number
    added[owners > 0] = False
    x, y, width, height = cv2.boundingRect(added.view(np.uint8))
    window = slice(max(0, y - 1), y + height + 1), slice(max(0, x - 1), x + width + 1)
    components, owners = cv2.connectedComponents(added[window].view(np.uint8))[1], owners[window]
    for label, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
        box = tuple(slice(max(0, span.start - 1), span.stop + 1) for span in (rows, columns))
        top, left, part = (
            window[0].start + box[0].start,
            window[1].start + box[1].start,
            components[box] == label,
        )
        neighbors = owners[box] * cv2.dilate(part.view(np.uint8), np.ones((3, 3), np.uint8))
        numbers = np.unique(neighbors[neighbors > 0]).tolist()
        if len(numbers) < 2:
            yield numbers[0] - 1 if numbers else None, (top, left, part)
            continue
        is_free = (neighbors == 0).view(np.uint8)
        seeds = cv2.distanceTransformWithLabels(is_free, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)[1]
        nearest = np.insert(neighbors[neighbors > 0], 0, 0)[seeds] * part  # Seeds are numbered in row order.
        for index, spans in enumerate(ndimage.find_objects(nearest)):
            if spans:
                yield index, (top + spans[0].start, left + spans[1].start, nearest[spans] == index + 1)


def _merge_patches(patches: Sequence[Patch], name: str, score: float, size_hw: tuple[int, int]) -> Instance:
    starts = np.array([patch[:2] for patch in patches])
    origin, stops = starts.min(axis=0), starts + [crop.shape for *_, crop in patches]
    mask = np.zeros(stops.max(axis=0) - origin, bool)
    for (top, left), (*_, crop) in zip(starts - origin, patches, strict=True):
        mask[top : top + crop.shape[0], left : left + crop.shape[1]] |= crop
    tight = Instance.from_mask(mask, name, score)
    left, top, right, bottom = np.add(tight.box, np.tile(origin[::-1], 2)).tolist()
    return Instance(name, score, (left, top, right, bottom), tight.crop, size_hw)
