"""Propose masks by thresholding a score map and by prompting SAM, and combine them by a weighted vote."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from masklike.methods.encoded_image import EncodedImage
from masklike.models.protocols import Prompts
from masklike.ops.maps import normalize_xy, resize_bilinear
from masklike.ops.sampling import sample_interior_points

THRESHOLD_RANGE = (0.2, 0.8, 13)  # Start, stop and count.
SAM_THRESHOLDS = (0.3, 0.45, 0.6)
# At each threshold, the regions that prompt SAM: a count, a fraction of the largest score sum, and pixels.
MAX_REGION_COUNT, MIN_REGION_MASS, MIN_REGION_AREA = 24, 0.15, 14
MIN_CROWD_SIZE = 8  # Regions at the middle threshold.
# The terms of a proposal's log-weight in the vote.
OVERLAP_WEIGHT, GRADIENT_WEIGHT, PREDICTED_IOU_WEIGHT, SAM_BIAS = 4.0, 3.0, 12.0, 1.8
TYPICAL_PREDICTED_IOU = 0.8


@dataclass(frozen=True, eq=False)
class MaskProposals:
    """K candidate masks, each for the whole image."""

    masks: Tensor  # (K, G, G) in [0, 1]; fractional only at the boundary.
    log_priors: Tensor  # (K,)


def propose_threshold_masks(score: Tensor, use_many: bool) -> MaskProposals:
    """Threshold a (G, G) score map whose peak is about 1."""
    thresholds = torch.linspace(*(THRESHOLD_RANGE if use_many else (0.5, 0.5, 1)))
    return MaskProposals(
        (score - thresholds[:, None, None]).mul_(40).sigmoid_(), torch.zeros_like(thresholds)
    )


def propose_sam_masks(image: EncodedImage, score: Tensor) -> list[MaskProposals]:
    """Prompt SAM with a box and five points per region of the thresholded (G, G) score map.

    Each threshold gives four proposals, one per SAM output: the union of its regions' masks. A crowd gets
    none, because SAM drops members of touching groups.
    """
    levels = [_select_regions(score.numpy(), threshold) for threshold in SAM_THRESHOLDS]
    is_crowd = len(levels[1][0]) >= MIN_CROWD_SIZE
    if is_crowd or not (levels := [level for level in levels if level[0]]):
        return []
    regions = [region for selected, _ in levels for region in selected]
    points = torch.stack([sample_interior_points(region, score.numpy(), 5) for region in regions])
    boxes = torch.tensor([cv2.boundingRect(region.view(np.uint8)) for region in regions]).float()
    boxes[:, 2:] += boxes[:, :2]
    prompts = Prompts(points=normalize_xy(points, score.shape), boxes=normalize_xy(boxes, score.shape))
    decoded, counts = image.sam.decode(prompts, "all"), [len(selected) for selected, _ in levels]

    logits = torch.stack([level.amax(dim=0) for level in decoded.logits.split(counts)])  # (L, 4, m, m)
    unprompted = torch.from_numpy(np.stack([remainder for _, remainder in levels]))  # (L, G, G)
    masks = torch.maximum(resize_bilinear(logits, score.shape).sigmoid(), unprompted[:, None])
    areas = score.new_tensor([np.count_nonzero(region) for region in regions]).split(counts)
    ious = [
        area @ iou / area.sum() for area, iou in zip(areas, decoded.predicted_iou.split(counts), strict=True)
    ]
    log_priors = SAM_BIAS + PREDICTED_IOU_WEIGHT * (torch.cat(ious) - TYPICAL_PREDICTED_IOU)  # (4L,)
    return [MaskProposals(masks.flatten(0, 1), log_priors)]


def vote_on_masks(proposals: Sequence[MaskProposals], score: Tensor) -> Tensor:
    """Return (G, G) logits in [-0.5, 0.5]: the weighted mean of the proposals, minus 0.5.

    A proposal's weight grows with its soft IoU with the score map and the map's gradient on its boundary.
    """
    soft_masks = torch.cat([group.masks for group in proposals])
    log_priors = torch.cat([group.log_priors for group in proposals])
    masks = (soft_masks > 0.5).float()
    flat_masks, target = masks.flatten(1), (10 * (score - 0.5)).sigmoid().flatten()
    intersection = flat_masks @ target
    overlap = intersection / (flat_masks.sum(dim=1) + target.sum() - intersection).clamp(min=1e-6)
    edges = [
        (masks.diff(dim=axis).abs_().flatten(1), score.diff(dim=axis).abs().flatten()) for axis in (-2, -1)
    ]
    perimeter = sum(boundary.sum(dim=1) for boundary, _ in edges) + torch.ones_like(intersection)
    gradient = sum(boundary @ step for boundary, step in edges) / perimeter
    weights = (log_priors + OVERLAP_WEIGHT * overlap + GRADIENT_WEIGHT * (gradient + 1e-3).log()).softmax(
        dim=0
    )
    return (weights @ soft_masks.flatten(1)).view_as(score) - 0.5


def _select_regions(score: np.ndarray, threshold: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the connected regions above `threshold` with the largest score sums, and the remainder."""
    foreground = score > threshold
    _, labels = cv2.connectedComponents(foreground.view(np.uint8))
    masses, areas = np.bincount(labels[foreground], score[foreground]), np.bincount(labels[foreground])
    is_eligible = (masses >= MIN_REGION_MASS * masses.max(initial=0)) & (areas >= MIN_REGION_AREA)
    selected = [
        label for label in np.argsort(-masses, kind="stable")[:MAX_REGION_COUNT] if is_eligible[label]
    ]
    return [labels == label for label in selected], foreground & ~np.isin(labels, selected)
