"""Compare the objects and the boundaries of one prediction with its ground truth."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from masklike.core.result import Instance

IOU_PERCENTAGES = range(50, 100, 5)
BOUNDARY_TOLERANCE = 0.008  # As a fraction of the image diagonal, as in DAVIS.


class InstanceCounts(NamedTuple):
    predicted: int
    true: int
    matches: list[int]  # The true objects matched with an IoU above each of `IOU_PERCENTAGES`.

    @property
    def segmentation_accuracy(self) -> float:
        """TP / (TP + FP + FN), averaged over the IoU thresholds. 1 if there are no objects."""
        total = self.predicted + self.true
        return float(np.mean([count / (total - count) for count in self.matches])) if total else 1.0


def count_instances(instances: Iterable[Instance], labels: np.ndarray) -> InstanceCounts:
    """Match instances to compact (H, W) ground-truth labels. An IoU above 0.5 makes each match unique."""
    areas = np.bincount(labels[labels > 0], minlength=1)
    best_ious, predicted_count = np.zeros(len(areas)), 0
    for instance in instances:
        predicted_count += 1
        ids, overlaps = np.unique(labels[instance.window][instance.crop], return_counts=True)
        ious = 100 * overlaps / (areas[ids] + instance.area - overlaps).clip(1)
        best_ious[ids] = np.maximum(best_ious[ids], ious)
    matches = [int((best_ious[1:] > percentage).sum()) for percentage in IOU_PERCENTAGES]
    return InstanceCounts(predicted_count, int(np.count_nonzero(areas)), matches)


def compute_boundary_f(prediction: np.ndarray, truth: np.ndarray) -> float:
    """Return DAVIS's boundary F-measure of two (H, W) masks, or of two arrays of instance labels."""
    predicted_boundary, true_boundary = _find_boundary(prediction), _find_boundary(truth)
    if not predicted_boundary.any() or not true_boundary.any():
        return float(predicted_boundary.any() == true_boundary.any())
    radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*truth.shape))
    precision = _compute_fraction_within(radius, predicted_boundary, true_boundary)
    recall = _compute_fraction_within(radius, true_boundary, predicted_boundary)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _find_boundary(labels: np.ndarray) -> np.ndarray:
    """Return (H, W) bool, True where the right, lower or lower right neighbor has another value."""
    padded = np.pad(labels, (0, 1), mode="edge")
    return (labels != padded[:-1, 1:]) | (labels != padded[1:, :-1]) | (labels != padded[1:, 1:])


def _compute_fraction_within(radius: int, source: np.ndarray, target: np.ndarray) -> float:
    """Return the fraction of `source` pixels that lie within `radius` of a `target` pixel."""
    distances = cv2.distanceTransform((~target).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return float(np.mean(distances[source] <= radius + 1e-3))
