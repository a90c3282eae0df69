"""Rasterize the shapes of annotation files, or convert them to prompts."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from masklike.core.errors import InputError
from masklike.core.result import Instance
from masklike.io.rle import decode_coco

Size = tuple[int, int]

LINE_WIDTH = 10  # The width at which labelme draws lines into masks.
MAX_PERIMETER = 5_000_000  # In pixels. Rasterization needs memory in proportion.


@dataclass(frozen=True, eq=False)
class MaskCrop:
    """An (h, w) bool mask with the offset of its top left corner. It may extend beyond the image."""

    crop: np.ndarray
    left: int = 0
    top: int = 0

    def to_instance(self, class_name: str, size_hw: Size) -> Instance | None:
        """Return the foreground inside the image as an instance with score 1, or None if there is none."""
        top, left = max(self.top, 0), max(self.left, 0)
        inside = self.crop[top - self.top :, left - self.left :]
        inside = inside[: max(size_hw[0] - top, 0), : max(size_hw[1] - left, 0)]
        if not inside.any():
            return None
        instance = Instance.from_mask(inside, class_name, 1.0)
        x_min, y_min, x_max, y_max = instance.box
        return replace(instance, box=(x_min + left, y_min + top, x_max + left, y_max + top), size_hw=size_hw)


_EMPTY_CROP = MaskCrop(np.zeros((0, 0), bool))


@dataclass(frozen=True)
class Prompt:
    """A box or points on one instance, from which SAM predicts a mask."""

    box: tuple[float, float, float, float] | None = None
    clicks: tuple[tuple[float, float], ...] = ()
    outline: Any = ()  # The (4, 2) corners of the box as drawn, which may be rotated.


@dataclass(frozen=True)
class UnsupportedShape:
    """A shape that gives neither a mask nor a prompt."""

    shape_type: str


type Geometry = MaskCrop | Prompt | UnsupportedShape


def parse_size(height: Any, width: Any) -> Size | None:
    """Return (height, width), or None if either is missing or 0."""
    size = int(float(height or 0)), int(float(width or 0))
    return size if all(size) else None


def parse_points(numbers: Any) -> np.ndarray:
    """Convert a flat or nested list to (N, 2) x, y coordinates."""
    points = np.asarray(numbers, dtype=np.float64).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    return points


def rasterize_polygons(size_hw: Size, *outlines: Any) -> MaskCrop:
    """Fill the pixels whose centers lie in any outline, as COCO does. The image's corner is (0, 0)."""
    rings = [ring for ring in map(parse_points, outlines) if len(ring) >= 3]
    if not rings:
        return _EMPTY_CROP
    corner, (height, width) = _compute_bounds(np.concatenate(rings), size_hw)
    codes = coco_mask.frPyObjects([(ring - corner).ravel().tolist() for ring in rings], height, width)
    return MaskCrop(decode_coco(coco_mask.merge(codes)), *corner.tolist())


def rasterize_inclusive_polygon(outline: Any, size_hw: Size) -> MaskCrop:
    """Fill the interior and the boundary pixels of an outline, as labelme and YOLO trainers do."""
    points = np.floor(parse_points(outline) + 0.02)  # Tolerate rounding in normalized coordinates.
    if len(points) < 3:
        return _EMPTY_CROP
    corner, crop_hw = _compute_bounds(points, size_hw)
    crop = cv2.fillPoly(np.zeros(crop_hw, np.uint8), [(points - corner).astype(np.int32)], 1)
    return MaskCrop(crop.view(bool), *corner.tolist())


def _compute_bounds(points: np.ndarray, size_hw: Size) -> tuple[np.ndarray, Size]:
    """Return the (x, y) corner and (height, width) of the points' bounding box, clipped to the image."""
    if np.abs(np.diff(points, axis=0, prepend=0)).max(axis=1).sum() > MAX_PERIMETER:
        raise InputError(f"a polygon's outline is over {MAX_PERIMETER:,} pixels long. Check its coordinates.")
    max_xy = np.array(size_hw[::-1]) - 1
    corner = np.floor(points.min(axis=0)).clip(0, max_xy).astype(int)
    width, height = (np.ceil(points.max(axis=0)).clip(0, max_xy).astype(int) - corner + 1).tolist()
    return corner, (height, width)


def rasterize_polyline(points: Any, size_hw: Size) -> MaskCrop:
    path = parse_points(points)
    starts, ends = path[:-1], path[1:]
    lengths = np.maximum(np.hypot(*(ends - starts).T), 1e-9)[:, None]
    normals = (ends - starts)[:, ::-1] * (1, -1) * (LINE_WIDTH / 2) / lengths
    segments = np.stack([starts + normals, ends + normals, ends - normals, starts - normals], axis=1)
    joints = [sample_ellipse(point, (LINE_WIDTH / 2,) * 2) for point in path[1:-1]]
    return rasterize_polygons(size_hw, *segments, *joints)


def sample_ellipse(center: Any, radii: Any, degrees: float = 0) -> np.ndarray:
    """Return (180, 2) points on an ellipse that is rotated clockwise by `degrees`."""
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    return rotate_points(center + np.column_stack([np.cos(angles), np.sin(angles)]) * radii, center, degrees)


def rotate_points(points: np.ndarray, pivot: Any, degrees: float) -> np.ndarray:
    """Rotate (N, 2) points clockwise in image coordinates."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.asarray((points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot)


def make_box_prompt(points: Any, size_hw: Size, degrees: float = 0, pivot: Any = None) -> Prompt:
    """Return the axis-aligned bounds of the points' box, rotated about `pivot` or its center."""
    corners = parse_points(points)
    (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0)
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    if degrees:
        corners = rotate_points(corners, corners.mean(axis=0) if pivot is None else pivot, degrees)
    clipped = corners.clip(0, size_hw[::-1])
    (left, top), (right, bottom) = clipped.min(axis=0).tolist(), clipped.max(axis=0).tolist()
    return Prompt(box=(left, top, right, bottom) if right > left and bottom > top else None, outline=corners)


def make_point_prompt(points: Any) -> Prompt:
    return Prompt(clicks=tuple((x, y) for x, y in parse_points(points).tolist()))
