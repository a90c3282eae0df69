"""NubbleDrop (Xu and Chen, 2024): zero a few feature channels before matching."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from masklike.ops.features import l2_normalize

# The paper's 0.0004 is for 1,024 channels. The mean square of a unit vector's C channels is 1 / C.
SUBMERGENCE_VARIANCE = 0.0004 * 1024


def draw_channel_mask(count: int, fraction: float, seed: list[int]) -> Tensor:
    """Return (C,) float: 0 for round(fraction * C) channels drawn from `seed`, and 1 for the rest."""
    channel_mask = torch.ones(count)
    channel_mask[np.random.default_rng(seed).permutation(count)[: round(fraction * count)]] = 0
    return channel_mask


def shuffle_per_patch(channel_mask: Tensor, grid_hw: Sequence[int]) -> Tensor:
    """Return (h, w, C): another permutation of the (C,) mask at each patch, seeded by the mask itself."""
    values = channel_mask.numpy()
    generator = np.random.default_rng(np.flatnonzero(values == 0))
    return torch.from_numpy(generator.permuted(np.tile(values, (*grid_hw, 1)), axis=-1))


def trim_channels(features: Tensor, count: int) -> Tensor:
    """Zero the `count` channels of largest magnitude in each (..., C) vector."""
    if count == 0:
        return features
    return features.scatter(-1, features.abs().topk(min(count, features.shape[-1]), dim=-1).indices, 0.0)


def diagnose_channels(features: Tensor, is_foreground: Tensor) -> list[str]:
    """Return the names of the paper's three warning signs that a reference's features show.

    Args:
        features: (N, C) patch features.
        is_foreground: (N,) bool.
    """
    features = l2_normalize(features)
    similarity = (features @ features.T).fill_diagonal_(-torch.inf)
    signs = {
        "mismatch": not is_foreground[similarity[is_foreground].argmax(dim=1)].all(),
        "dominant channel": bool(features.abs().max() > 0.5),
        "submergence": bool(features.abs().var(dim=1).mean() > SUBMERGENCE_VARIANCE / features.shape[1]),
    }
    return [name for name, is_present in signs.items() if is_present]
