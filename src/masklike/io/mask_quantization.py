"""Quantize the antialiased edges and compression noise of a mask to the values that were painted."""

from dataclasses import replace

import numpy as np

from masklike.core.errors import InputError
from masklike.io.intensity import iter_row_blocks
from masklike.io.mask_labels import Labels

MAX_CLUSTERS = 16


def quantize_if_soft(labels: Labels, *, is_lossy: bool, exact_values: bool) -> Labels:
    """Return `labels` quantized if most of them are edge or noise values, else unchanged."""
    return _quantize_labels(labels) if _needs_quantization(labels, is_lossy, exact_values) else labels


def _needs_quantization(labels: Labels, is_lossy: bool, exact_values: bool) -> bool:
    color_range = np.ptp(labels.colors, axis=0).max()
    if len(labels.areas) <= 2 or color_range < (8 if is_lossy else 32) or 255 < color_range < 2**15:
        return False
    has_few_labels = len(labels.areas) <= MAX_CLUSTERS
    exact = has_few_labels and (exact_values or labels.is_ignored.any() or not _is_two_color_blend(labels))
    return is_lossy or not (exact or _has_instance_ids(labels) or _has_distinct_regions(labels))


def _is_two_color_blend(labels: Labels) -> bool:
    """Return whether every color is a blend of the two most frequent, as in an antialiased edge."""
    first, second = labels.colors[np.argsort(-labels.areas)[:2]]
    path_length = sum(np.linalg.norm(labels.colors - end, axis=1) for end in (first, second))
    return bool(np.max(path_length) <= 1.05 * np.linalg.norm(first - second))


def _has_instance_ids(labels: Labels) -> bool:
    """Return whether the values are serial numbers. In a soft mask, the top value has the largest area."""
    ids, areas = labels.numbers[1:], labels.areas[1:]
    is_gray = np.array_equal(labels.colors[:, 0], labels.numbers)
    is_serial = (
        is_gray and len(ids) > MAX_CLUSTERS and ids[-1] <= 1.1 * len(ids) and not 240 <= ids[-1] <= 255
    )
    return bool(is_serial and areas.max() <= 3 * np.median(areas))


def _has_distinct_regions(labels: Labels) -> bool:
    """Return whether the minor values are labels: they fill 2D regions, or touch only the background.

    In a soft edge they form thin contours between the background and the foreground.
    """
    by_area = np.argsort(-labels.areas)
    is_minor = np.ones(len(labels.areas), bool)
    is_minor[by_area[:2]] = False
    interior_areas = np.zeros(len(is_minor))
    edge_count = background_edge_count = 0
    for rows in iter_row_blocks(labels.index):
        index = labels.index[rows.start : rows.stop + 1]
        corner, below, right = index[:-1, :-1], index[1:, :-1], index[:-1, 1:]
        is_interior = (corner == below) & (corner == right) & (corner == index[1:, 1:])
        interior_areas += np.bincount(corner[is_interior], minlength=len(is_minor))
        for neighbor in (below, right):
            first, second = corner[is_edge := corner != neighbor], neighbor[is_edge]
            is_minor_edge = is_minor[first] | is_minor[second]
            edge_count += int(is_minor_edge.sum())
            background_edge_count += int(
                (is_minor_edge & ((first == by_area[0]) | (second == by_area[0]))).sum()
            )
    is_filled = interior_areas >= labels.areas / 4
    return bool(is_filled[is_minor].mean() >= 0.5 or background_edge_count > 0.8 * edge_count)


def _quantize_labels(labels: Labels) -> Labels:
    """Cluster the colors and assign each pixel to the nearest cluster center."""
    colors, areas = labels.colors, labels.areas
    centers = [colors[areas.argmax()]]
    distance = np.linalg.norm(colors - centers[0], axis=1)
    # Use the 90th percentile of the distant colors, because JPEG ringing overshoots the maximum.
    far = np.flatnonzero(distance > distance.max() / 2)
    far = far[np.argsort(distance[far])]
    second = far[np.searchsorted(areas[far].cumsum(), 0.9 * areas[far].sum())]
    most_frequent = far[areas[far].argmax()]
    second = most_frequent if areas[most_frequent] > areas[far].sum() / 2 else second
    centers.append(colors[second])
    contrast = distance[second]
    while True:
        distances = np.stack([np.linalg.norm(colors - center, axis=1) for center in centers])
        nearest = distances.min(axis=0)
        center = _find_next_center(labels, nearest > contrast / 5, contrast)
        if center is None or len(centers) > MAX_CLUSTERS:
            break
        centers.append(center)
    # Low-texture photos rarely have a pure black or white background.
    has_plain_background = any(center.max() <= 2 or center.min() >= 253 for center in centers)
    flat_fraction = areas[nearest < contrast / 25].sum() / areas.sum()
    if len(centers) > MAX_CLUSTERS or flat_fraction < (0.5 if has_plain_background else 0.85):
        raise InputError("it looks like a photo, not a mask. Give the image first and its mask second.")

    table = np.array(centers)
    rows = distances.argmin(axis=0).astype(np.uint8)
    numbers = np.where(np.ptp(table, axis=1) <= contrast / 25, table.mean(axis=1).round(), np.nan)
    index, areas = rows[labels.index], np.bincount(rows, areas, len(table))
    return replace(labels, index=index, areas=areas, colors=table, numbers=numbers, is_quantized=True)


def _find_next_center(labels: Labels, is_outlier: np.ndarray, contrast: float) -> np.ndarray | None:
    """Return the most frequent outlier color if it fills a region rather than an edge, else None."""
    if not is_outlier.any():
        return None
    center = labels.colors[np.where(is_outlier, labels.areas, 0).argmax()]
    distance = np.linalg.norm(labels.colors - center, axis=1)
    is_near, interior_area = distance < contrast / 16, 0
    for rows in iter_row_blocks(labels.index):
        near = is_near[labels.index[rows.start : rows.stop + 2]]
        near = near[:-2] & near[1:-1] & near[2:]
        interior_area += int(np.count_nonzero(near[:, :-2] & near[:, 1:-1] & near[:, 2:]))
    # A wide blur also fills regions, but none of its colors dominates the similar ones.
    return center if interior_area > max(4, 0.45 * labels.areas[distance < contrast / 6].sum()) else None
