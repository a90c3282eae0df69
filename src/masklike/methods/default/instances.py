"""Split regions of touching instances by prompting SAM with points spread over them."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from masklike.methods.base import State
from masklike.methods.encoded_image import EncodedImage
from masklike.models.protocols import Prompts
from masklike.ops.labels import measure_width
from masklike.ops.maps import compute_distance_transform, normalize_xy, resize_bilinear

INITIAL_PROMPT_COUNT, MAX_PROMPT_COUNT = 4, 256
MIN_PREDICTED_IOU = 0.7
AREA_PENALTY = 0.15  # Subtracted from the predicted IoU for each factor of e from the instance area.
MIN_INSIDE_FRACTION = 0.7  # Of a candidate, inside the mask.
MIN_NEW_FRACTION = 0.7  # Of a candidate, outside the instances accepted before it.
MIN_EXPLAINED_FRACTION = 0.6  # Of a region, covered by instances, for it to be split.
# In units of one instance's area:
MIN_SPLIT_AREA, MIN_CANDIDATE_AREA, MAX_CORE_AREA = 1.4, 0.4, 0.5
MIN_ROUNDNESS = 0.85  # The area of a disc of the instance's width, over the instance's area.
CORE_DEPTHS = (0.7, 0.55)  # Distances from the boundary, in units of one instance's radius.


def estimate_instance_area(logits: Tensor, size_hw: tuple[int, int], state: State) -> float:
    """Estimate the area of one instance on the (G, G) map.

    The query may show instances at the references' size in pixels, or at the same fraction of the image.
    The width of the predicted regions decides which.
    """
    pixel_count = math.prod(size_hw)
    width = measure_width(logits.numpy() > 0) * (pixel_count / logits.numel()) ** 0.5
    same_pixels, same_fraction = float(state["object_area"]) / pixel_count, float(state["object_share"])
    observed = same_pixels * max(width / float(state["object_width"]), 1e-3) ** 2
    return logits.numel() * min(same_pixels, same_fraction, key=lambda area: abs(math.log(area / observed)))


def split_instances(mask: Tensor, image: EncodedImage, state: State, instance_area: float) -> Tensor | None:
    """Return (G, G) int markers on the instances of each large region, or None if no region is large."""
    foreground = mask.numpy()
    _, regions, stats, _ = cv2.connectedComponentsWithStats(foreground.view(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA]
    splittable = (areas > max(MIN_SPLIT_AREA * instance_area, 40))[regions] & foreground
    if not splittable.any():
        return None
    markers, prompted = np.zeros(foreground.shape, dtype=np.int32), np.zeros_like(foreground)
    round_size = total_prompts = INITIAL_PROMPT_COUNT
    while total_prompts <= MAX_PROMPT_COUNT:
        points = _sample_seed_points(splittable & (markers == 0) & ~prompted, instance_area, round_size)
        previous_count = markers.max()
        for candidate in _decode_candidates(points, mask, image, instance_area) if points else ():
            unclaimed = candidate & (markers == 0)
            if np.count_nonzero(unclaimed) >= MIN_NEW_FRACTION * np.count_nonzero(candidate):
                markers[unclaimed] = markers.max() + 1
        if markers.max() - previous_count < max(1, len(points) / 4):
            break
        for point in points:
            cv2.circle(prompted.view(np.uint8), point, 2, 1, -1)
        round_size *= 2
        total_prompts += round_size
    is_explained = np.bincount(regions.ravel(), markers.ravel() > 0) >= MIN_EXPLAINED_FRACTION * areas
    markers *= is_explained[regions] & splittable
    if math.pi / 4 * state["object_width"] ** 2 >= MIN_ROUNDNESS * state["object_area"]:
        markers = add_core_markers(markers, regions * splittable, instance_area)
    return torch.from_numpy(markers)


def add_core_markers(markers: np.ndarray, regions: np.ndarray, instance_area: float) -> np.ndarray:
    """Add markers for round instances that SAM missed, by thresholding the distance transform."""
    distance, radius = compute_distance_transform(regions > 0), (instance_area / np.pi) ** 0.5
    for depth in CORE_DEPTHS:
        is_core = distance > depth * radius
        _, cores, stats, _ = cv2.connectedComponentsWithStats(is_core.view(np.uint8))
        is_oversized = (stats[:, cv2.CC_STAT_AREA] > MAX_CORE_AREA * instance_area)[cores] & is_core
        is_new = is_core & ~np.isin(regions, regions[is_oversized]) & ~np.isin(cores, cores[markers > 0])
        markers = np.where(is_new, markers.max() + cores, markers)
    return markers


def _sample_seed_points(mask: np.ndarray, instance_area: float, count: int) -> list[tuple[int, int]]:
    """Return up to `count` (x, y) maxima of the mask's distance transform, about one instance apart."""
    distance, radius = compute_distance_transform(mask), (instance_area / np.pi) ** 0.5
    points: list[tuple[int, int]] = []
    while len(points) < count:
        _, max_distance, _, point = cv2.minMaxLoc(distance)
        if max_distance < max(1.5, 0.35 * radius):
            break
        points.append(point)
        cv2.circle(distance, point, round(1.5 * radius) + 1, 0, -1)
    return points


def _decode_candidates(
    points: list[tuple[int, int]], mask: Tensor, image: EncodedImage, instance_area: float
) -> np.ndarray:
    """Return (n, G, G) bool, best first: for each point, SAM's most plausible instance mask, if any."""
    prompts = Prompts(points=normalize_xy(torch.tensor(points) + 0.5, mask.shape)[:, None])
    decoded = image.sam.decode(prompts, "triple")
    masks = resize_bilinear(decoded.logits, mask.shape).gt_(0).flatten(2)  # (B, 3, G²)
    areas, inside_areas = masks.sum(dim=2), masks @ mask.flatten().float()
    is_valid = (inside_areas >= MIN_INSIDE_FRACTION * areas) & (areas >= MIN_CANDIDATE_AREA * instance_area)
    is_valid &= decoded.predicted_iou >= MIN_PREDICTED_IOU
    scores = decoded.predicted_iou - AREA_PENALTY * ((areas + 1) / instance_area).log().abs()
    best_scores, best_indices = scores.masked_fill(~is_valid, -torch.inf).max(dim=1)
    order = best_scores.argsort(descending=True, stable=True)
    order = order[best_scores[order].isfinite()]
    return masks[order, best_indices[order]].bool().view(-1, *mask.shape).numpy()
