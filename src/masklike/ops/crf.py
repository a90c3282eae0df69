"""INSID3's boundary refinement: a two-class dense CRF that decides a band around the boundary."""

import math

import torch
from scipy.ndimage import binary_dilation, binary_erosion
from torch import Tensor

BAND_RADIUS = 5
ITERATION_COUNT = 10
# Weight, spatial sigma at 1024², color sigma.
KERNELS = ((20.0, 24.0, 0.03), (3.0, 8.0, math.inf))


def refine_boundary(mask: Tensor, pixels: Tensor) -> Tensor:
    """Move the boundary of an (S, S) bool mask to the edges in (S, S, 3) uint8 pixels.

    An approximation: each kernel is sampled at 13 x 13 offsets within two sigmas and scaled to sum to 1,
    and pixels outside the band keep their labels throughout.
    """
    side = len(mask)
    steps = torch.arange(-BAND_RADIUS, BAND_RADIUS + 1)
    disc = (steps[:, None] ** 2 + steps**2 <= BAND_RADIUS**2).numpy()
    core = torch.from_numpy(binary_erosion(mask.numpy(), disc))
    band = torch.from_numpy(binary_dilation(mask.numpy(), disc)) & ~core
    points_xy, colors = band.nonzero(), pixels.flatten(0, 1) / 255  # (B, 2), (S², 3)

    neighbors, weights = [], []
    offsets = torch.cartesian_prod(*[torch.linspace(-2, 2, 13)] * 2)  # (169, 2) in sigmas.
    for weight, spatial_sigma, color_sigma in KERNELS:
        others = (points_xy[:, None] + (offsets * spatial_sigma * side / 1024).round().long()).clamp(
            0, side - 1
        )
        indices = others[..., 0] * side + others[..., 1]  # (B, 169)
        contrast = (colors[indices] - colors[band.flatten(), None]).square().sum(dim=-1) / color_sigma**2
        neighbors.append(indices)
        weights.append(weight * (-(offsets.square().sum(dim=1) + contrast) / 2).softmax(dim=1))
    indices, kernel = torch.cat(neighbors, dim=1), torch.cat(weights, dim=1)

    margin = torch.where(band, 0.0, torch.where(core, 1.0, -1.0))  # Foreground minus background probability.
    for _ in range(ITERATION_COUNT):
        # A Frank-Wolfe step of size 1 under a unit L2 regulariser is a projection onto the simplex.
        margin[band] = (kernel * margin.flatten()[indices]).sum(dim=1).clamp(-1, 1)
    return margin > 0
