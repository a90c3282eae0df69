"""The network's context: the patch path's features and scores, computed window by window."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from masklike.methods.base import Reference, State
from masklike.methods.default.patch_classifier import PatchScores
from masklike.methods.encoded_image import Box, EncodedImage
from masklike.ops.features import compute_dot_products

COMPONENT_COUNT = 32  # Principal components of the patch features.
MAX_PROJECTION_SAMPLES = 1024
SMOOTHING_TEMPERATURE = 0.07


class PatchPath(Protocol):
    """The stages of the default method that the pixel path builds on."""

    @property
    def seed(self) -> int: ...

    @property
    def tiles(self) -> bool: ...

    def extract_features(self, image: EncodedImage, channel_mask: Tensor) -> Tensor: ...

    def fit_classifier(self, references: Sequence[Reference], channel_mask: Tensor) -> State: ...

    def score_patches(self, features: Tensor, state: State, baseline_similarity: float) -> PatchScores: ...

    def upsample_scores(self, image: EncodedImage, scores: Tensor) -> Tensor: ...


def compute_window_boxes(size_hw: Sequence[int], side: float) -> tuple[list[Box], int]:
    """Partition an image into equal windows of about this side. Return them row by row, and the row count."""
    rows, columns = (
        np.linspace(0, length, min(max(1, round(length / side)), length) + 1).round().astype(int).tolist()
        for length in size_hw
    )
    boxes = [
        (left, top, right, bottom) for top, bottom in pairwise(rows) for left, right in pairwise(columns)
    ]
    return boxes, len(rows) - 1


def iterate_windows(image: EncodedImage, boxes: Sequence[Box]) -> Iterator[EncodedImage]:
    """Yield the windows of a partition. A single window is the image itself, which keeps its features."""
    return iter([image]) if len(boxes) == 1 else image.iterate_crops(boxes)


def join_windows(maps: Sequence[Tensor], row_count: int) -> Tensor:
    """Arrange the (K, g, g) maps of the windows, given row by row, into one (K, h, w) map."""
    grid = torch.stack(list(maps)).unflatten(0, (row_count, -1))  # (rows, columns, K, g, g)
    return grid.permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def fit_projection(features: Sequence[Tensor]) -> State:
    """Return the mean (3C,) and the half-whitened principal axes (3C, 32) of (3, g, g, C) features."""
    samples = torch.cat([torch.cat(list(layers), dim=-1).flatten(0, 1) for layers in features])
    samples = samples[:: -(-len(samples) // MAX_PROJECTION_SAMPLES) | 1]  # An odd step covers every column.
    centered = samples - (mean := samples.mean(dim=0))
    # The Gram matrix of the samples is smaller than their covariance, and has the same eigenvalues.
    eigenvalues, eigenvectors = (x[..., -COMPONENT_COUNT:] for x in torch.linalg.eigh(centered @ centered.T))
    singular_values = eigenvalues.clamp(min=1e-3).sqrt()
    deviations = singular_values / len(samples) ** 0.5
    projection = centered.T @ eigenvectors / singular_values / (deviations * deviations[-1]).sqrt()
    return {"context_mean": mean, "context_projection": projection}


def compute_context(method: PatchPath, window: EncodedImage, state: State) -> tuple[Tensor, PatchScores]:
    """Return a window's (33, g, g) context (principal components, then foreground score) and patch scores."""
    features = method.extract_features(window, state["kept"])
    scores = method.score_patches(features, state, window.encoder.baseline_similarity)
    components = (torch.cat(list(features), dim=-1) - state["context_mean"]) @ state["context_projection"]
    smoothed = _smooth_scores(scores.foreground_score, features[-1])
    return torch.cat([components.permute(2, 0, 1), 4 * smoothed[None]]), scores


def _smooth_scores(scores: Tensor, features: Tensor) -> Tensor:
    """Average (g, g) scores with their self-attention over (g, g, C) unit features.

    On a reference, the raw scores nearly reproduce its labels, and the network would learn to copy them.
    """
    attention = (
        compute_dot_products(features, features.flatten(0, 1)).div_(SMOOTHING_TEMPERATURE).softmax(dim=-1)
    )
    return (scores + attention @ scores.flatten()) / 2
