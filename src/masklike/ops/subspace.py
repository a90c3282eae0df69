"""Estimate a nuisance subspace of the features, and project it out."""

import math

import torch
from scipy.linalg import eigh
from torch import Tensor


def compute_principal_directions(features: Tensor, count: int) -> Tensor:
    """Return (C, s): the first s = min(count, N, C - 1) right singular vectors of (N, C) features."""
    channels = features.shape[1]
    count = min(count, len(features), channels - 1)  # Removing all C would leave nothing.
    if count == 0:
        return features.new_zeros(channels, 0)
    # They are the last eigenvectors of the C x C Gram matrix, at a cost that hardly grows with N.
    _, vectors = eigh((features.T @ features).numpy(), subset_by_index=(channels - count, channels - 1))
    return torch.from_numpy(vectors).flip(1)


def compute_background_basis(background: Tensor, rank: float) -> Tensor:
    """Return REBASE's (C, ceil(rank * n)) orthonormal basis for (n, C) background patches."""
    return compute_principal_directions(background, math.ceil(rank * len(background)))


def project_out_subspace(features: Tensor, basis: Tensor) -> Tensor:
    """Remove from (..., C) its component in the span of the orthonormal columns of (..., C, s)."""
    return features - features @ basis @ basis.mT
