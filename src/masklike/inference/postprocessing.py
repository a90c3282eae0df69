"""Convert each class's maps to instances at the image's resolution.

Instances are labeled on the maps and upsampled one by one, so the cost depends only on their area.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import find_objects

from masklike.core.result import Instance
from masklike.inference.labeling import FloatMap, label_instances, resize_like
from masklike.inference.overlaps import resolve_class_overlaps
from masklike.methods.base import Prediction

Window = tuple[slice, slice]


def extract_instances(
    predictions: Mapping[str, Prediction], size_hw: tuple[int, int], overlap: bool
) -> tuple[Instance, ...]:
    """Return the instances of all classes, best first. Unless `overlap`, each pixel goes to one class."""
    maps = {name: prediction.logits.numpy() for name, prediction in predictions.items()}
    if not overlap and len(maps) > 1:
        maps = resolve_class_overlaps(predictions)
    instances: list[Instance] = []
    is_claimed = np.zeros(size_hw, dtype=bool)
    for name, logits in maps.items():
        prediction, is_claimed = predictions[name], np.zeros(size_hw, dtype=bool) if overlap else is_claimed
        labels = label_instances(prediction, logits)
        confidence = resize_like(prediction.confidence, logits, cv2.INTER_LINEAR)
        for label, map_window, window, crop in _upsample_instances(logits, labels, size_hw):
            crop &= ~is_claimed[window]
            if not crop.any():
                continue
            is_claimed[window] |= crop
            score = prediction.presence
            if prediction.instance_scores is not None:
                score = float(prediction.instance_scores[label])
            elif confidence is not None:
                score = min(score, float(confidence[map_window][labels[map_window] == label].max()))
            instance = Instance.from_mask(crop, name, score)
            left, top, right, bottom = np.add(instance.box, [window[1].start, window[0].start] * 2).tolist()
            instances.append(replace(instance, box=(left, top, right, bottom), size_hw=size_hw))
    return tuple(sorted(instances, key=lambda instance: (-instance.score, -instance.area)))


def _upsample_instances(
    logits: FloatMap, labels: NDArray[np.int32], size_hw: tuple[int, int]
) -> Iterator[tuple[int, Window, Window, NDArray[np.bool_]]]:
    """Yield each instance's label, its window on the map, and its window and mask on the image."""
    for label, box in enumerate(find_objects(labels), 1):
        if box is None:
            continue
        map_window = (
            slice(max(0, box[0].start - 1), box[0].stop + 1),
            slice(max(0, box[1].start - 1), box[1].stop + 1),
        )
        is_instance = labels[map_window] == label
        (rows, step_y, y), (columns, step_x, x) = (
            _compute_axis_mapping(span.start, length, old, new)
            for span, length, old, new in zip(
                map_window, is_instance.shape, logits.shape, size_hw, strict=True
            )
        )
        size = columns.stop - columns.start, rows.stop - rows.start
        matrix = np.array([[step_x, 0, x], [0, step_y, y]])
        crop = _warp_affine(logits[map_window].astype(np.float32), matrix, size) > 0
        if (others := ((labels[map_window] > 0) | (logits[map_window] > 0)) & ~is_instance).any():
            crop &= _warp_affine(is_instance - others.astype(np.float32), matrix, size) >= 0
        yield label, map_window, (rows, columns), crop


def _warp_affine(values: FloatMap, matrix: np.ndarray, size_wh: tuple[int, int]) -> FloatMap:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(values, matrix, size_wh, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _compute_axis_mapping(start: int, length: int, old: int, new: int) -> tuple[slice, float, float]:
    """Return the pixels that a span of map cells covers, the cells per pixel, and the start offset."""
    first, stop = start * new // old, -(-(start + length) * new // old)
    return slice(first, stop), old / new, (first + 0.5) * old / new - 0.5 - start
