"""Linear discriminant analysis between two weighted sets of features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FOREGROUND_COVARIANCE_WEIGHT = 0.25  # In the pooled covariance; the background has the remainder.
# Added to the covariance's diagonal, in units of its mean, and divided by the number of references.
RIDGE, MIN_RIDGE = 1.5, 0.25


class Moments(NamedTuple):
    """The mean (L, C) and covariance (L, C, C) of L layers."""

    mean: Tensor
    covariance: Tensor


def compute_moments(features: Tensor, weights: Tensor) -> Moments:
    """Return the moments of (L, N, C) features with (N,) weights; zeros without samples."""
    weights = weights / weights.sum().clamp(min=1e-12)
    mean = weights @ features
    scaled = (features - mean[:, None]).mul_(weights.sqrt()[:, None]).numpy()
    # NumPy detects that these products are symmetric, and does half the work.
    return Moments(mean, torch.from_numpy(np.stack([layer.T @ layer for layer in scaled])))


def pool_covariances(foreground: Moments, background: Moments) -> Tensor:
    """Return the (L, C, C) within-class covariance."""
    return torch.lerp(background.covariance, foreground.covariance, FOREGROUND_COVARIANCE_WEIGHT)


def fit_discriminant(
    foreground: Moments, background: Moments, reference_count: int = 1
) -> tuple[Tensor, Tensor]:
    """Return weights (L, C) and offsets (L,) that map the background mean to 0 and the foreground mean to 1.

    Each direction is scaled down by its within-class variance: a soft version of REBASE's projection.
    """
    covariance = pool_covariances(foreground, background)
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    ridge = max(RIDGE / reference_count, MIN_RIDGE)
    diagonal += ridge * diagonal.mean(dim=1, keepdim=True) + 1e-5  # The constant handles uniform images.
    difference = foreground.mean - background.mean
    weights = torch.cholesky_solve(difference[..., None], torch.linalg.cholesky(covariance))[..., 0]
    weights = weights / (weights * difference).sum(dim=1, keepdim=True).clamp(min=1e-6)
    return weights, -(weights * background.mean).sum(dim=1)
