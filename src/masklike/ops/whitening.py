"""Whitening by a low-rank approximation of a covariance, which costs a sixth of the full one to apply."""

import torch
from torch import Tensor

from masklike.ops.features import compute_dot_products

MAX_RANK = 128
POWER_ITERATIONS = 2


def fit_whitening(covariance: Tensor, ridge: float) -> Tensor:
    """Return an (L, r, C) basis U such that x·y - (Ux)·(Uy) is the dot product of whitened vectors.

    Whitening shrinks the r directions of largest variance to the mean variance of the others.

    Args:
        covariance: (L, C, C)
        ridge: Added to every variance, in units of their mean.
    """
    channel_count = covariance.shape[-1]
    rank = min(MAX_RANK, channel_count // 2)
    basis = torch.randn(channel_count, rank, generator=torch.Generator().manual_seed(0))
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(covariance @ basis).Q
    variances, rotation = torch.linalg.eigh(basis.mT @ covariance @ basis)  # (L, r), (L, r, r)
    total = covariance.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
    remainder = (total - variances.sum(dim=1, keepdim=True)) / (channel_count - rank)
    shift = ridge * total / channel_count + 1e-6  # The constant handles uniform images.
    shrinkage = (1 - (remainder + shift) / (variances + shift)).clamp(min=0).sqrt()
    return (basis @ rotation * shrinkage[:, None]).mT.contiguous()


def compute_whitened_norms(vectors: Tensor, basis: Tensor) -> Tensor:
    """Return the (L, N) whitened lengths of (L, N, C) centered vectors."""
    removed = torch.stack([compute_dot_products(x[None], u)[0] for x, u in zip(vectors, basis, strict=True)])
    return (vectors.square().sum(dim=-1) - removed.square().sum(dim=-1)).clamp(min=1e-8).sqrt()


def compute_whitened_templates(vectors: Tensor, basis: Tensor) -> Tensor:
    """Map (L, N, C) centered vectors to templates: x·t over x's whitened length is their whitened cosine."""
    return (vectors - vectors @ basis.mT @ basis) / compute_whitened_norms(vectors, basis)[..., None]
