"""Measure, encode and decode (H, W) instance label images, in which 0 is background."""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import find_objects
from scipy.sparse import coo_array

from masklike.io.instance_labels import label_components

Labels = NDArray[np.int32]
Window = tuple[slice, slice]
WATERSHED_BLOCK_SIDE = 1536  # Bounds the watershed's working memory.


def label_regions(mask: NDArray[np.bool_]) -> Labels:
    """Return `label_components` as int32, which PyTorch accepts and in which labels can be added."""
    return label_components(mask).astype(np.int32)


def measure_areas(labels: np.ndarray) -> NDArray[np.int64]:
    """Return the area of each instance that has any pixels."""
    areas = np.bincount(labels[labels > 0])
    return areas[areas > 0]


def measure_width(labels: np.ndarray) -> float:
    """Return four times the area over the perimeter: a disc's diameter, or about twice a line's width."""
    padded, edge_count = np.pad(labels, 1), 0
    for first, second in ((padded[1:], padded[:-1]), (padded[:, 1:], padded[:, :-1])):
        is_edge = first != second
        edge_count += int(np.count_nonzero(first[is_edge]) + np.count_nonzero(second[is_edge]))
    return 16 / math.pi * int(np.count_nonzero(labels)) / max(edge_count, 1)


def compute_normalized_distance(labels: Labels) -> NDArray[np.float32]:
    """Return each pixel's distance to its instance's boundary, over that instance's maximum."""
    normalized = np.zeros(labels.shape, np.float32)
    for label, box in enumerate(find_objects(labels), 1):
        if box is not None:
            window = (
                slice(max(0, box[0].start - 1), box[0].stop + 1),
                slice(max(0, box[1].start - 1), box[1].stop + 1),
            )
            mask = labels[window] == label
            distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5)
            normalized[window][mask] = distance[mask] / distance.max()
    return normalized


def find_h_maxima(height: NDArray[np.uint8], prominence: int, min_height: int, radius: int) -> Labels:
    """Label the peaks that reach `min_height` and stand `prominence` above every saddle within `radius`."""
    reconstruction, kernel = cv2.subtract(height, prominence), np.ones((3, 3), np.uint8)
    for _ in range(radius):
        reconstruction = cv2.min(cv2.dilate(reconstruction, kernel), height)
    dome_height = cv2.subtract(height, reconstruction)
    dome_count, domes = cv2.connectedComponents(dome_height)
    is_peak = np.zeros(dome_count, bool)
    is_peak[domes[(dome_height >= prominence) & (height >= min_height)]] = True
    domes *= is_peak[domes]
    return domes


def grow_seeds(seeds: Labels, height: NDArray[np.uint8], mask: NDArray[np.bool_], radius: int) -> Labels:
    """Flood `mask` downhill from the seeds, by a watershed in blocks that overlap by `radius`."""
    from skimage.segmentation import watershed  # Slow to import, and only the pixel head needs it.

    labels = np.zeros_like(seeds)
    for block, padded, interior in iterate_blocks(mask.shape, WATERSHED_BLOCK_SIDE, radius):
        labels[block] = watershed(255 - height[padded], seeds[padded], mask=mask[padded])[interior]
    return labels


def iterate_blocks(size_hw: Sequence[int], side: int, halo: int) -> Iterator[tuple[Window, Window, Window]]:
    """Yield each block of a map, the block with its halo, and the block's position within the latter."""
    for top in range(0, size_hw[0], side):
        for left in range(0, size_hw[1], side):
            top_halo, left_halo = min(top, halo), min(left, halo)
            yield (
                (slice(top, top + side), slice(left, left + side)),
                (slice(top - top_halo, top + side + halo), slice(left - left_halo, left + side + halo)),
                (slice(top_halo, top_halo + side), slice(left_halo, left_halo + side)),
            )


def count_matches(predicted: Labels, truth: Labels) -> tuple[int, int]:
    """Return twice the number of instance pairs with an IoU over 0.5, and the number of instances in both."""
    overlaps = coo_array((np.ones(truth.size), (predicted.ravel(), truth.ravel())))
    overlaps.sum_duplicates()
    rows, columns = overlaps.coords
    predicted_areas, true_areas = overlaps.sum(axis=1), overlaps.sum(axis=0)
    is_match = (3 * overlaps.data > predicted_areas[rows] + true_areas[columns]) & (rows > 0) & (columns > 0)
    return 2 * int(is_match.sum()), int(
        np.count_nonzero(predicted_areas[1:]) + np.count_nonzero(true_areas[1:])
    )
