"""Convert masks to polygons. A zero-width bridge joins each hole to its outer contour."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from masklike.core.result import Instance

Ring = NDArray[np.int64]  # (N, 2) x, y


def trace_pixel_rings(instance: Instance) -> list[Ring]:
    """Return all contours in boundary pixel indices, for rasterizers that also fill the outline."""
    return [ring + instance.box[:2] for part in _trace_contours(instance.crop) for ring in part]


def trace_edge_polygons(instance: Instance) -> list[Ring]:
    """Return one polygon per connected component, along pixel edges, so that its area is the mask's."""
    return [join_rings(rings) for rings in _trace_edges(instance)]


def trace_edge_rings(instance: Instance) -> list[Ring]:
    """Return the outline of each connected component and of each hole, along pixel edges."""
    return [_drop_collinear_points(ring) for rings in _trace_edges(instance) for ring in rings]


def join_rings(rings: Sequence[Ring]) -> Ring:
    """Merge rings into the vertices of one closed path, with a zero-width bridge to each ring."""
    if len(rings) == 1:
        return _drop_collinear_points(rings[0])
    # Where rings share a pixel, the one that starts higher must come first.
    rings = sorted(rings, key=lambda ring: (ring[:, 1] << 32 | ring[:, 0]).min())
    points = np.concatenate(rings)
    starts = np.cumsum([0, *map(len, rings)])
    ring_indices = np.repeat(np.arange(len(rings)), np.diff(starts))
    order = np.lexsort(points.T)  # Top to bottom.
    xs, ys = np.ascontiguousarray(points[order].T)
    top_indices = np.sort(np.unique(ring_indices[order], return_index=True)[1])
    # Bridge each ring to the nearest point above it, lowest first, so that no bridge crosses a ring.
    branches: list[list[tuple[int, Ring]]] = [[] for _ in rings]
    for top in top_indices[::-1]:
        index = ring_indices[order[top]]
        start = order[top] - starts[index]
        ring = np.roll(rings[index], -start, axis=0)
        segments, copied_count = [], 0
        for position, branch in sorted(branches[index], key=lambda item: (item[0] - start) % len(ring)):
            position = (position - start) % len(ring)
            segments += [ring[copied_count : position + 1], branch]
            copied_count = position
        branches[index].clear()
        path = np.concatenate([*segments, ring[copied_count:], ring[:1]])
        if top:
            anchor = order[_find_nearest_predecessor(xs, ys, top)]
            branches[ring_indices[anchor]].append((anchor - starts[ring_indices[anchor]], path))
    return _drop_collinear_points(path)


def _find_nearest_predecessor(xs: NDArray[np.int64], ys: NDArray[np.int64], index: int) -> int:
    """Return the index of the nearest point before `index`, among points sorted by y."""
    search_radius = 4
    while True:
        first = min(int(np.searchsorted(ys, ys[index] - search_radius)), index - 1)
        distances = (xs[first:index] - xs[index]) ** 2 + (ys[first:index] - ys[index]) ** 2
        if first == 0 or distances.min() <= search_radius**2:
            return first + int(distances.argmin())
        search_radius *= 4


def _trace_edges(instance: Instance) -> list[list[Ring]]:
    upsampled = instance.crop.repeat(2, axis=0).repeat(2, axis=1)
    return [[(ring + 1) // 2 + instance.box[:2] for ring in rings] for rings in _trace_contours(upsampled)]


def _trace_contours(mask: NDArray[np.bool_]) -> list[list[Ring]]:
    """Return the outer contour and then the holes of each connected component, one point per pixel."""
    pixels = np.ascontiguousarray(mask).view(np.uint8)
    contours, hierarchy = cv2.findContours(pixels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    parts: dict[int, list[Ring]] = {}
    for index, (contour, parent) in enumerate(zip(contours, hierarchy.reshape(-1, 4)[:, 3], strict=True)):
        parts.setdefault(index if parent < 0 else parent, []).append(contour.reshape(-1, 2).astype(np.int64))
    return list(parts.values())


def _drop_collinear_points(path: Ring) -> Ring:
    steps = np.diff(path, axis=0, append=path[:1])
    is_moving = steps.any(axis=1)
    if not is_moving.any():
        return path[:1]
    path, steps = path[is_moving], steps[is_moving]
    return path[(steps != np.concatenate([steps[-1:], steps[:-1]])).any(axis=1)]
