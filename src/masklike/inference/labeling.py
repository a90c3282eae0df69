"""Label the instances of one class's prediction on the grid of its logits."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt, find_objects
from torch import Tensor

from masklike.methods.base import Prediction

FloatMap = NDArray[np.float32]


def label_instances(prediction: Prediction, logits: FloatMap) -> NDArray[np.int32]:
    """Return (h, w) labels for `logits`, which are the prediction's own at any resolution."""
    if (labels := resize_like(prediction.labels, logits, cv2.INTER_NEAREST_EXACT)) is not None:
        return labels
    return _split_regions(logits > 0, resize_like(prediction.markers, logits, cv2.INTER_NEAREST_EXACT))


def _split_regions(mask: NDArray[np.bool_], markers: np.ndarray | None) -> NDArray[np.int32]:
    """Label the connected regions, and split each one with several markers by distance to the markers."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    if markers is None:
        return labels
    for region, window in enumerate(find_objects(labels), 1):
        inside = labels[window] == region
        seeds = markers[window] * inside
        if len(marker_ids := np.unique(seeds[seeds > 0])) > 1:
            nearest = distance_transform_edt(seeds == 0, return_distances=False, return_indices=True)
            labels[window][inside] = count + np.searchsorted(marker_ids, seeds[tuple(nearest)][inside])
            count += len(marker_ids)
    return labels


def resize_like(values: Tensor | np.ndarray | None, like: FloatMap, interpolation: int) -> np.ndarray | None:
    """Resize an optional map to the shape of `like`."""
    if values is None:
        return None
    array = np.asarray(values)
    return (
        array
        if array.shape == like.shape
        else cv2.resize(array, like.shape[::-1], interpolation=interpolation)
    )
