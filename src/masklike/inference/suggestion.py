"""Describe an image for `Segmenter.suggest`, which selects descriptors by facility location."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from masklike.methods.base import Method, State
from masklike.methods.encoded_image import EncodedImage
from masklike.ops.features import l2_normalize
from masklike.ops.maps import compute_peak, resize_bilinear


def describe_scene(image: EncodedImage) -> tuple[Tensor, float]:
    """Return the image's (C,) unit mean feature, and -1, since no example resembles it yet."""
    return l2_normalize(l2_normalize(image.features.normed).mean(dim=(0, 1))), -1.0


def describe_matches(
    method: Method[Any], states: Mapping[str, State], image: EncodedImage
) -> tuple[Tensor, float]:
    """Return the (C,) unit mean feature of the predicted foreground, and its cosine to the examples."""
    features = l2_normalize(image.features.normed)  # (g, g, C)
    total, similarity = torch.zeros(features.shape[-1]), 0.0
    for state in states.values():
        scores = method.score_image(image, state)
        score, cosines = (
            resize_bilinear(x, features.shape[:2]) for x in (scores.foreground_score, scores.similarity)
        )
        weights = (score - compute_peak(score) / 2).clamp(min=1e-9)
        weights *= max(scores.presence, 1e-6) / weights.sum()
        total += weights.flatten() @ features.flatten(0, 1)
        similarity += float((weights * cosines).sum())
    return l2_normalize(total), min(1.0, similarity / max(float(total.norm()), 1e-12))
