"""Detect references in which only some instances are labeled, and pseudo-label the others.

The model is a linear discriminant on smoothed colors. The network would memorize which instances are labeled.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from masklike.ops.labels import Labels, find_h_maxima, grow_seeds, label_regions, measure_areas
from masklike.ops.maps import compute_distance_transform, resize_array, scale_size

DETECTION_WIDTH = 8  # Detection runs at the scale at which an instance has this width.
DETECTION_SIMILARITY, ACCEPTANCE_SIMILARITY = 0.7, 0.5  # Of the encoder's features, relative to the labels'.
MIN_DISTANCE_PATCHES = 2.5
REFIT_COUNT = 2
RING_WIDTH, MIN_SEPARATION = 0.2, 0.15  # In instance widths; the foreground rate inside minus in the ring.
SEED_PROMINENCE = 0.04  # Of the distance transform, in instance widths.
AREA_RANGE = (0.15, 5.0)  # Of a pseudo-labeled instance, relative to the median labeled one.
Mask = NDArray[np.bool_]


def measure_unlabeled_ratio(
    pixels: NDArray[np.uint8], labels: Labels, similarity: np.ndarray, width: float, patch_side: float
) -> float:
    """Estimate the area of unlabeled instances over the labeled area.

    It counts the pixels that score above the median labeled pixel, where the encoder's `similarity` agrees.
    """
    size_hw = scale_size(labels.shape, min(1, DETECTION_WIDTH / width))
    is_similar = similarity > DETECTION_SIMILARITY
    coverage, similar = (resize_array(mask.astype(np.float32), size_hw) for mask in (labels > 0, is_similar))
    is_labeled = coverage > 0.5
    # Patches beside a label resemble it whatever they show, so only those farther off are counted.
    distance = cv2.distanceTransform((coverage == 0).view(np.uint8), cv2.DIST_L2, 3)
    is_far = distance > max(2, MIN_DISTANCE_PATCHES * patch_side * size_hw[0] / len(labels))
    if not is_labeled.any() or not is_far.any():
        return 0.0
    features = _compute_color_features(resize_array(pixels, size_hw), (0.7, 2, 5))
    deviations = np.abs(features[..., :3] - features[is_labeled, :3].mean(axis=0))
    scores = _score_pixels(np.dstack([features, deviations]), is_labeled)
    is_alike = (scores >= np.median(scores[is_labeled])) & (similar > 0.5)
    return float((is_alike & is_far).sum() / max(0.15, is_far.mean()) / max(1, is_labeled.sum() / 2))


def complete_labels(
    pixels: NDArray[np.uint8], labels: Labels, similarity: np.ndarray, width: float, is_thin: bool
) -> tuple[Labels, Mask] | None:
    """Return the (H, W) labels with pseudo-labels added, and where they can be trusted.

    Return None if color does not separate the labeled instances from their immediate surroundings.
    """
    is_labeled, features = labels > 0, _compute_color_features(pixels, (1, width / 8))
    foreground = is_labeled
    for _ in range(1 + REFIT_COUNT):
        scores = _score_pixels(features, foreground)
        foreground = scores > _find_threshold(scores, float(np.median(scores[is_labeled])))
    distance = cv2.distanceTransform((~is_labeled).view(np.uint8), cv2.DIST_L2, 3)
    is_surrounding = ~is_labeled & (distance <= max(2, RING_WIDTH * width))
    if foreground[is_labeled].mean() - foreground[is_surrounding].mean() < MIN_SEPARATION:
        return None
    if is_thin:
        candidates, area_range = label_regions(foreground), (width**2, np.inf)
    else:
        height = (compute_distance_transform(foreground) * (100 / width)).clip(max=255).astype(np.uint8)
        seeds = find_h_maxima(height, round(100 * SEED_PROMINENCE), 15, round(width))
        candidates = grow_seeds(seeds, height, foreground, round(4 * width))
        area_range = tuple(np.median(measure_areas(labels)) * np.array(AREA_RANGE))
    is_similar = similarity > ACCEPTANCE_SIMILARITY
    areas, similar_areas, labeled_areas = (
        np.bincount(candidates.ravel(), weights.ravel()) for weights in (foreground, is_similar, is_labeled)
    )
    is_accepted = (area_range[0] <= areas) & (areas <= area_range[1]) & (2 * similar_areas > areas)
    is_accepted &= is_thin | (4 * labeled_areas < areas)
    is_added = is_accepted[candidates] & (candidates > 0) & ~is_labeled
    return np.where(is_added, candidates + labels.max(), labels), is_labeled | is_added | ~foreground


def _compute_color_features(pixels: NDArray[np.uint8], sigmas: tuple[float, ...]) -> NDArray[np.float32]:
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab).astype(np.float32)
    return np.dstack([cv2.GaussianBlur(lab, (0, 0), sigma) for sigma in sigmas])


def _score_pixels(features: NDArray[np.float32], is_positive: Mask) -> NDArray[np.float32]:
    """Project (H, W, F) features on the discriminant between the positive pixels and all pixels."""
    samples = features.reshape(-1, features.shape[2])[::7]
    covariance = np.cov(samples.T) + np.eye(samples.shape[1])
    difference = features[is_positive].sum(axis=0) / max(1, int(is_positive.sum())) - samples.mean(axis=0)
    return features @ np.linalg.solve(covariance, difference).astype(np.float32)


def _find_threshold(scores: NDArray[np.float32], labeled_score: float) -> float:
    """Split the scores by 2-medians. The foreground's center is kept near the labeled pixels' score."""
    samples, threshold = scores.ravel()[::7], labeled_score
    for _ in range(5):
        is_above = samples > threshold
        if is_above.all() or not is_above.any():
            break
        foreground_score = min(labeled_score, (labeled_score + float(np.median(samples[is_above]))) / 2)
        threshold = (foreground_score + float(np.median(samples[~is_above]))) / 2
    return threshold
