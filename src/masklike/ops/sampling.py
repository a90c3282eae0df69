"""Deterministic sampling of prompt points and feature vectors."""

import numpy as np
import torch
from torch import Tensor

from masklike.ops.maps import compute_distance_transform, normalize_min_max


def sample_farthest_points(points: Tensor, scores: Tensor, count: int, distance_weight: float) -> Tensor:
    """Run score-weighted farthest-point sampling, starting at the highest score.

    Args:
        points: (N, 2) candidates, N > 0.
        scores: (N,) in [0, 1].
        count: The most points to select.
        distance_weight: 0 selects by score alone, and 1 by distance alone.

    Returns:
        (K, 2) of the points.
    """
    x, y = points.T.contiguous()
    diagonal = torch.hypot(x.max() - x.min(), y.max() - y.min()).clamp(min=1e-6)
    score_term = (1 - distance_weight) * scores
    selected = [scores.argmax()]
    distance = torch.full_like(scores, torch.inf)
    for _ in range(min(count, len(points)) - 1):
        score_term[selected[-1]] = -torch.inf
        distance = torch.minimum(distance, torch.hypot(x - x[selected[-1]], y - y[selected[-1]]))
        selected.append((distance_weight * distance / diagonal + score_term).argmax())
    return points[torch.stack(selected)]


def sample_interior_points(region: np.ndarray, scores: np.ndarray, count: int) -> Tensor:
    """Return (count, 2) pixel centers spread over the high-scoring interior of an (h, w) bool region."""
    distance = compute_distance_transform(region)
    interior = (distance >= 0.35 * distance.max()) & (scores >= np.median(scores[region]) - 0.05)
    rows, columns = np.nonzero(interior if interior.any() else region)
    points = torch.from_numpy(np.stack([columns, rows], axis=1)) + 0.5
    point_scores = normalize_min_max(torch.from_numpy(scores[rows, columns]))
    selected = sample_farthest_points(points, point_scores, count, 0.5)
    return selected[torch.arange(count) % len(selected)]


def select_representatives(descriptors: Tensor, count: int, best_similarity: Tensor) -> list[int]:
    """Select indices of (N, C) unit descriptors by greedy facility location on cosine similarity.

    `best_similarity` is each descriptor's (N,) cosine to what is already selected, or -1.
    """
    similarity = descriptors @ descriptors.T
    selected: list[int] = []
    for _ in range(min(count, len(descriptors))):
        gain = torch.maximum(similarity, best_similarity).sum(dim=1)
        gain[selected] = -torch.inf
        selected.append(int(gain.argmax()))
        best_similarity = torch.maximum(best_similarity, similarity[selected[-1]])
    return selected
