"""Remove connected regions from (G, G) mask logits by flipping their sign."""

import cv2
import numpy as np
import torch
from torch import Tensor

MIN_AREA_RATIO = 0.04  # Of one instance's area, or of the largest region's if that is smaller.
# A region is kept if its confidence is this fraction of the way from 0.5 to the best, or within this margin.
MIN_CONFIDENCE_FRACTION, CONFIDENCE_MARGIN = 0.2, 0.05


def remove_small_regions(logits: Tensor, instance_area: float) -> Tensor:
    """Remove the small islands and holes that would be counted and exported as instances and holes."""
    values, reference_area = logits.numpy().copy(), instance_area
    for sign in (1, -1):
        _, regions, stats, _ = cv2.connectedComponentsWithStats((sign * values > 0).view(np.uint8))
        areas = stats[:, cv2.CC_STAT_AREA]
        if sign == 1:
            reference_area = min(instance_area, areas[1:].max(initial=0))
        values[(areas < MIN_AREA_RATIO * reference_area)[regions] & (regions > 0)] *= -1
    return torch.from_numpy(values)


def filter_low_confidence_regions(logits: Tensor, confidence: Tensor) -> Tensor:
    """Remove the regions whose maximum (G, G) confidence is far below the best region's."""
    is_foreground = logits.numpy() > 0
    region_count, regions = cv2.connectedComponents(is_foreground.view(np.uint8))
    peaks = np.zeros(region_count, dtype=np.float32)
    np.maximum.at(peaks, regions[is_foreground], confidence.numpy()[is_foreground])
    best = peaks.max()
    is_rejected = peaks < min(best - CONFIDENCE_MARGIN, 0.5 + MIN_CONFIDENCE_FRACTION * (best - 0.5))
    return torch.where(torch.from_numpy(is_rejected[regions] & is_foreground), -logits, logits)
