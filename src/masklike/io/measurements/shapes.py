"""The shape measures that scikit-image lacks for anisotropic pixels, or computes too slowly."""

import cv2
import numpy as np
from scipy.spatial import ConvexHull

_TOLERANCE = 1e-7
_BLOCK_SIZE = 1 << 20  # Rows times facets in one array.
_STAIRCASE_HEIGHT = 0.8  # In pixels: a simplified outline may deviate this much, so its sides are oblique.


def compute_outline_scale(crop: np.ndarray, spacing_xy: tuple[float, float]) -> float:
    """Return the physical length per pixel of the outline of an (h, w) bool mask, given its directions."""
    if spacing_xy[0] == spacing_xy[1]:
        return spacing_xy[0]
    contours, _ = cv2.findContours(
        np.ascontiguousarray(crop).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
    )
    polygons = [cv2.approxPolyDP(contour, _STAIRCASE_HEIGHT, True)[:, 0] for contour in contours]
    sides = np.concatenate([polygon - np.roll(polygon, 1, axis=0) for polygon in polygons])
    if not sides.any():
        return float(np.mean(spacing_xy))
    return float(np.hypot(*(sides * spacing_xy).T).sum() / np.hypot(*sides.T).sum())


def find_hull_vertices(crop: np.ndarray) -> np.ndarray:
    """Return the (N, 2) integer (x, y) vertices of the convex hull of an (h, w) bool mask's pixel centers."""
    contours, _ = cv2.findContours(
        np.ascontiguousarray(crop).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    return np.asarray(cv2.convexHull(np.concatenate(contours)))[:, 0]


def count_convex_pixels(points: np.ndarray) -> int:
    """Return scikit-image's `area_convex` of the pixels or voxels at (N, D) integer `points`.

    It intersects the hull with each row of the grid, where scikit-image tests each pixel.
    """
    points = points - points.min(axis=0)
    offsets = np.eye(points.shape[1]) / 2
    hull = ConvexHull((points[:, None] + np.concatenate([offsets, -offsets])).reshape(-1, points.shape[1]))
    slopes, normals, constants = hull.equations[:, 0], hull.equations[:, 1:-1], hull.equations[:, -1]
    # A facet parallel to the rows then excludes a whole row, or none of it.
    slopes = np.where(np.abs(slopes) < _TOLERANCE**2, _TOLERANCE**2, slopes)
    rows = np.indices(points[:, 1:].max(axis=0) + 1).reshape(points.shape[1] - 1, -1).T
    pixel_count = 0
    for block in np.array_split(rows, 1 + len(rows) * len(slopes) // _BLOCK_SIZE):
        bounds = (_TOLERANCE - constants - block @ normals.T) / slopes  # (rows, facets)
        first, last = np.ceil(bounds[:, slopes < 0].max(axis=1)), np.floor(bounds[:, slopes > 0].min(axis=1))
        pixel_count += int((last - first + 1).clip(0).sum())
    return pixel_count
