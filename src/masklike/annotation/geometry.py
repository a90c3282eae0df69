"""Mask operations on instances. They work on crops, so their cost depends on box size, not image size.

Points are (x, y), boxes are (left, top, right, bottom), and None stands for an empty mask.
A `template` instance supplies the result's class name, score and image size.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from masklike.core.result import Instance

Box = tuple[int, int, int, int]
Mask = NDArray[np.bool_]
Point = tuple[float, float]

_MIN_HOLE_FRACTION, _MIN_ISLAND_FRACTION = 0.005, 0.05  # Of the mask's area.
_SLIVER_RADIUS_FRACTION = 0.03  # Of the shorter side of the part to remove.
_MIN_FRAGMENT_FRACTION = 0.2  # Of the largest component's area.
_MIN_PART_AREA = 4  # In pixels.
_SPLIT_COMPACTNESS = 0.1  # The watershed's cost per pixel of distance from a seed.
_SUBPIXEL_BITS = 4


def create_template(class_name: str, size_hw: tuple[int, int]) -> Instance:
    return Instance(class_name, 1.0, (0, 0, 0, 0), np.zeros((0, 0), bool), size_hw)


def union_masks(instance: Instance, other: Instance) -> Instance:
    left, top = map(min, instance.box[:2], other.box[:2], strict=True)
    right, bottom = map(max, instance.box[2:], other.box[2:], strict=True)
    box = left, top, right, bottom
    return replace(instance, box=box, crop=_crop_mask(instance, box) | _crop_mask(other, box))


def subtract_mask(instance: Instance, other: Instance) -> Instance | None:
    return _create_instance(instance.crop & ~_crop_mask(other, instance.box), instance.box[:2], instance)


def intersect_masks(instance: Instance, other: Instance) -> Instance | None:
    return _create_instance(instance.crop & _crop_mask(other, instance.box), instance.box[:2], instance)


def dilate_into_slivers(part: Instance, instance: Instance) -> Instance:
    """Grow `part` over the thin slivers that subtracting it from `instance` would leave along its edge."""
    removed = _crop_mask(part, instance.box)
    kernel = np.ones((2 * round(_SLIVER_RADIUS_FRACTION * min(part.crop.shape)) + 1,) * 2, np.uint8)
    opened = cv2.morphologyEx(view_as_uint8(instance.crop & ~removed), cv2.MORPH_OPEN, kernel).view(bool)
    dilated = cv2.dilate(view_as_uint8(removed), kernel, iterations=2).view(bool)
    return _create_instance(removed | (dilated & ~opened), instance.box[:2], part) or part


def find_component_at(instance: Instance, point: Point) -> Instance | None:
    """Return the connected component of `instance` that contains `point`."""
    if not contains_point(instance, point):
        return None
    labels = cv2.connectedComponents(view_as_uint8(instance.crop))[1]
    label = labels[int(point[1]) - instance.box[1], int(point[0]) - instance.box[0]]
    return _create_instance(labels == label, instance.box[:2], instance)


def compute_boundary_distance(instance: Instance, point: Point) -> float:
    contours, _ = cv2.findContours(view_as_uint8(instance.crop), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    return float(np.hypot(*(np.concatenate(contours)[:, 0] + instance.box[:2] + 0.5 - point).T).min())


def remove_slivers(instance: Instance) -> Instance:
    """Remove the seams and fragments that remain after subtracting neighbors, unless they are most of it."""
    kernel = np.ones((3, 3), np.uint8)
    opened = cv2.morphologyEx(view_as_uint8(np.pad(instance.crop, 1)), cv2.MORPH_OPEN, kernel)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(opened)
    areas = np.append(0, stats[1:, cv2.CC_STAT_AREA])
    body = (areas > _MIN_FRAGMENT_FRACTION * areas.max())[labels]
    crop = instance.crop & cv2.dilate(view_as_uint8(body), kernel).view(bool)[1:-1, 1:-1]
    trimmed = _create_instance(crop, instance.box[:2], instance)
    return trimmed if trimmed and 2 * trimmed.area > instance.area else instance


def compute_iou(instance: Instance, other: Instance) -> float:
    shared_area = int(np.count_nonzero(instance.crop & _crop_mask(other, instance.box)))
    return shared_area / (instance.area + other.area - shared_area)


def translate_instance(instance: Instance, offset_xy: Sequence[int], size_hw: tuple[int, int]) -> Instance:
    """Move an instance of a crop onto the image of `size_hw`, in which the crop starts at `offset_xy`."""
    (left, top, right, bottom), (x, y) = instance.box, offset_xy
    return replace(instance, box=(left + x, top + y, right + x, bottom + y), size_hw=size_hw)


def split_at_points(instance: Instance, points: Sequence[Point]) -> list[Instance]:
    """Split an instance into one part per point, at its necks or else halfway between the points."""
    from skimage.segmentation import watershed  # Slow to import.

    seeds = np.zeros(instance.crop.shape, np.int32)
    for label, (x, y) in enumerate(points, 1):
        seeds[int(y) - instance.box[1], int(x) - instance.box[0]] = label
    depth = cv2.distanceTransform(view_as_uint8(np.pad(instance.crop, 1)), cv2.DIST_L2, 5)[1:-1, 1:-1]
    labels = watershed(-depth, seeds, mask=instance.crop, compactness=_SPLIT_COMPACTNESS)
    return _split_by_nearest_label(instance, labels)


def split_along_line(instance: Instance, line: Instance) -> list[Instance]:
    """Split an instance where `line` disconnects it. The line's pixels go to the nearest part."""
    labels = cv2.connectedComponents(view_as_uint8(instance.crop & ~_crop_mask(line, instance.box)))[1]
    is_beside_line = cv2.dilate(view_as_uint8(_crop_mask(line, instance.box)), np.ones((3, 3), np.uint8)) > 0
    areas = np.bincount(labels.ravel())
    is_part = np.isin(np.arange(len(areas)), labels[is_beside_line]) & (areas >= _MIN_PART_AREA)
    labels *= is_part[labels]
    return _split_by_nearest_label(instance, labels) if labels.any() else [instance]


def resolve_overlaps(instances: Sequence[Instance]) -> list[Instance | None]:
    """Make the instances of each class disjoint. Shared pixels go to the earlier instance."""
    disjoint: list[Instance | None] = list(instances)
    for name in {instance.class_name for instance in instances}:
        occupied = np.zeros(instances[0].size_hw, bool)
        for index, instance in enumerate(instances):
            if instance.class_name == name:
                if (shared := instance.crop & occupied[instance.window]).any():
                    disjoint[index] = _create_instance(instance.crop & ~shared, instance.box[:2], instance)
                occupied[instance.window] |= instance.crop
    return disjoint


def rasterize_box(box: Sequence[float], template: Instance) -> Instance:
    """Return the pixels that a box within the image touches."""
    left, top, right, bottom = *map(math.floor, box[:2]), *map(math.ceil, box[2:])
    crop = np.broadcast_to(True, (bottom - top, right - left))
    return replace(template, box=(left, top, right, bottom), crop=crop)


def rasterize_stroke(points: Sequence[Point], radius: float, template: Instance) -> Instance | None:
    """Return the pixels that a round brush covers along the polyline `points`."""
    path, size_xy = np.array([points[0], *points]), template.size_hw[::-1]
    start = np.floor(path.min(axis=0) - radius - 1).clip(0, size_xy).astype(int)
    stop = np.ceil(path.max(axis=0) + radius + 1).clip(0, size_xy).astype(int)
    canvas = np.zeros((stop - start)[::-1], np.uint8)
    if canvas.size:
        # Pixel centers are at 0.5 in `points` and at 0 in OpenCV.
        line = np.rint((path - start - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(canvas, [line], False, 1, max(1, round(2 * radius - 1)), shift=_SUBPIXEL_BITS)
    return _create_instance(canvas.view(bool), start.tolist(), template)


def resample_to_image(mask: Mask, region: Box, template: Instance) -> Instance | None:
    """Bilinearly resample an (h, w) mask that spans `region` onto the image's pixel grid."""
    if not mask.any():
        return None
    scale_xy = np.subtract(region[2:], region[:2]) / mask.shape[::-1]
    left, top, right, bottom = Instance.from_mask(mask, "", 1).box
    start = np.floor(np.array([left - 1, top - 1]).clip(0) * scale_xy).astype(int)
    stop = np.rint(np.minimum([right + 1, bottom + 1], mask.shape[::-1]) * scale_xy).astype(int)
    coverage = cv2.warpAffine(
        view_as_uint8(mask) * np.uint8(255),
        np.column_stack([np.diag(1 / scale_xy), (start + 0.5) / scale_xy - 0.5]),
        (stop - start).tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return _create_instance(coverage > 127, (start + region[:2]).tolist(), template)


def despeckle_mask(mask: Mask, clicks: Sequence[Sequence[float]]) -> Mask:
    """Remove small holes and islands from an (H, W) mask, except those that contain a click."""
    area = np.count_nonzero(mask)
    columns, rows = np.minimum(np.reshape(clicks, (-1, 2)), np.subtract(mask.shape[::-1], 1)).astype(int).T
    for min_area in (_MIN_HOLE_FRACTION * area, _MIN_ISLAND_FRACTION * area):  # Each pass inverts the mask.
        _, labels, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8))
        areas = stats[:, cv2.CC_STAT_AREA]
        is_kept = areas >= min(min_area, areas[1:].max(initial=0))
        is_kept[labels[rows, columns]] = True
        is_kept[0] = False
        mask = is_kept[labels]
    return mask


def contains_point(instance: Instance, point: Point) -> bool:
    x, y = map(int, point)
    return bool(_crop_mask(instance, (x, y, x + 1, y + 1)).any())


def find_interior_point(instance: Instance, away_from: Point) -> Point:
    """Return the point that maximizes its distance to the boundary times its distance to `away_from`."""
    step = max(1, max(instance.crop.shape) // 256)
    padded = view_as_uint8(np.pad(instance.crop[::step, ::step], 1))
    depth = cv2.distanceTransform(padded, cv2.DIST_L2, 3)[1:-1, 1:-1]
    rows, columns = np.indices(depth.shape)
    xs, ys = columns * step + instance.box[0] + 0.5, rows * step + instance.box[1] + 0.5
    best = (depth * np.hypot(xs - away_from[0], ys - away_from[1])).argmax()
    return float(xs.flat[best]), float(ys.flat[best])


def view_as_uint8(mask: Mask) -> NDArray[np.uint8]:
    """Return a contiguous array of 0 and 1, as OpenCV requires."""
    return np.ascontiguousarray(mask).view(np.uint8)


def _split_by_nearest_label(instance: Instance, labels: np.ndarray) -> list[Instance]:
    """Assign each pixel of the crop to the nearest non-zero label. Return the parts in label order."""
    rows, columns = distance_transform_edt(labels == 0, return_distances=False, return_indices=True)
    nearest = labels[rows, columns] * instance.crop
    parts = (_create_instance(nearest == x, instance.box[:2], instance) for x in np.unique(nearest) if x)
    return [part for part in parts if part]


def _create_instance(crop: Mask, origin_xy: Sequence[int], template: Instance) -> Instance | None:
    """Return an instance with a tight box, given a crop whose top-left corner is at `origin_xy`."""
    if not crop.any():
        return None
    tight = Instance.from_mask(crop, template.class_name, template.score)
    left, top, right, bottom = (int(edge) for edge in np.add(tight.box, np.tile(origin_xy, 2)))
    return replace(template, box=(left, top, right, bottom), crop=tight.crop)


def _crop_mask(instance: Instance, box: Box) -> Mask:
    """Return the instance's mask within `box`, which may extend beyond the instance's own box."""
    mask = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
    left, top = map(max, instance.box[:2], box[:2], strict=True)
    right, bottom = map(min, instance.box[2:], box[2:], strict=True)
    if left < right and top < bottom:
        x, y = instance.box[:2]
        overlap = instance.crop[top - y : bottom - y, left - x : right - x]
        mask[top - box[1] : bottom - box[1], left - box[0] : right - box[0]] = overlap
    return mask
