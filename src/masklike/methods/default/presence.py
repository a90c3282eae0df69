"""Estimate the probability that a class occurs in an image.

The odds against it are the sum of those from two logistic tests. One asks whether any patch resembles a
prototype, which rejects other scenes. The other asks whether the best match stands out from the references'
own background, which rejects images of the same kind. `benchmarks/presence.py` fits their weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from masklike.methods.base import State
from masklike.ops.discriminant import Moments, pool_covariances
from masklike.ops.maps import compute_peak
from masklike.ops.whitening import compute_whitened_norms, compute_whitened_templates, fit_whitening

RIDGE = 1.5


class Statistics(NamedTuple):
    """An image's evidence. The *match* is its patches above half of the peak score.

    The *residual* is the match's mean minus that of the image's lower half of scores, and likewise the
    references' foreground minus their background. *Early* values come from the first two layers.
    """

    similarity_peak: float  # The cosine to the nearest prototype. The first test uses only this.
    foreground_peak: float
    early_discriminant_peak: float
    early_residual_cosine: float  # Whitened, between the two residuals.
    late_residual_cosine: float
    late_distance_peak: float  # The logarithm of the whitened distance to the background's mean.
    early_similarity: float  # Of the peak to the foreground's mean: high if the whole image looks alike.
    scene_similarity: float  # Of the image's mean to the background's.
    query_uniformity: float  # The early cosine between the two means of its residual.
    reference_uniformity: float


WEIGHTS = Statistics(14.39, 2.01, 3.87, 8.22, 8.25, -6.92, -5.81, -5.64, -2.28, 2.85)
SIMILARITY_OFFSET, CONTRAST_OFFSET = -1.08, -3.89


def fit_presence_model(foreground: Moments, background: Moments) -> State:
    """Return the class means, each (3, C), and the (3, r, C) whitening."""
    return {
        "foreground_means": foreground.mean,
        "background_means": background.mean,
        "whitening": fit_whitening(pool_covariances(foreground, background), RIDGE),
    }


def compute_statistics(
    features: Tensor, score: Tensor, similarity: Tensor, state: State, baseline: float
) -> Statistics:
    """Summarize (3, N, C) unit features, and their (N,) foreground score and prototype similarity."""
    foreground, background, basis = state["foreground_means"], state["background_means"], state["whitening"]
    match, rest = (score - compute_peak(score) / 2).clamp(min=1e-9), (score <= score.median()).float()
    match_mean, rest_mean = ((weights / weights.sum()) @ features for weights in (match, rest))  # (3, C)
    residual, difference = (match_mean - rest_mean)[:, None], (foreground - background)[:, None]  # (3, 1, C)
    cosines = (residual * compute_whitened_templates(difference, basis)).sum(dim=-1)
    cosines /= compute_whitened_norms(residual, basis)
    distances = compute_whitened_norms(features[-1:] - background[-1], basis[-1:]).log()  # (1, N)
    return Statistics(
        _rescale_cosine(compute_peak(similarity), baseline),
        math.tanh(2 * compute_peak(score)),  # Scores are unbounded if the references have little background.
        math.tanh(compute_peak(features[1] @ state["weights"][1] + state["offsets"][1])),
        float(cosines[:2].mean()),
        _compute_cosine(residual[-1], difference[-1]),
        compute_peak(distances),
        _compute_cosine(features[0, score.topk(3).indices], foreground[0]),
        _rescale_cosine(_compute_cosine(features[-1].mean(dim=0), background[-1]), baseline),
        _compute_cosine(match_mean[:2], rest_mean[:2]),
        _compute_cosine(foreground[:2], background[:2]),
    )


def compute_contrast_logit(statistics: Statistics) -> float:
    """Return the logit of the second test, before negative images adapt it."""
    return CONTRAST_OFFSET + math.sumprod(WEIGHTS[1:], statistics[1:])


def compute_presence(statistics: Statistics, contrast_shift: float) -> float:
    """Return the sigmoid of the two tests' soft minimum."""
    first = SIMILARITY_OFFSET + WEIGHTS.similarity_peak * statistics.similarity_peak
    logits = torch.tensor([first, compute_contrast_logit(statistics) + contrast_shift])
    return float(logits.neg().logsumexp(dim=0).neg().sigmoid())


def _compute_cosine(first: Tensor, second: Tensor) -> float:
    """Return the mean cosine between (..., C) vectors."""
    return float(torch.cosine_similarity(first, second, dim=-1).mean())


def _rescale_cosine(cosine: float, baseline: float) -> float:
    """Map the encoder's cosine for unrelated content to 0, and keep 1."""
    return (cosine - baseline) / (1 - baseline)
