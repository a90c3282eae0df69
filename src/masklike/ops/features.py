"""Normalization and similarity of feature vectors."""

import torch.nn.functional as F
from torch import Tensor


def l2_normalize(features: Tensor) -> Tensor:
    """Scale (..., C) vectors to unit length. Zero vectors stay zero."""
    return F.normalize(features, dim=-1)


def compute_dot_products(grid: Tensor, vectors: Tensor) -> Tensor:
    """Return the (h, w, n) dot products of an (h, w, C) grid with (n, C) vectors."""
    # On AMD CPUs, PyTorch's convolution is twice as fast as its matrix product.
    return F.conv2d(grid[:, None].permute(0, 3, 1, 2), vectors[..., None, None])[:, :, 0].mT
