"""Upsample a (g, g) patch map to (G, G) = (6g, 6g), optionally along the image's color edges."""

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor

from masklike.ops.maps import resize_bilinear

UPSAMPLING_FACTOR = 6
KERNEL_RADIUS, SPATIAL_SIGMA = 2, 0.8  # In patches.
COLOR_SIGMA = 0.4  # In units of the image's color standard deviation.
LAB_WEIGHTS = (1.0, 2.0, 2.0)  # Shading changes lightness within an object more than it changes hue.


def upsample_bilinear(scores: Tensor) -> Tensor:
    """Upsample (g, g) to (G, G)."""
    return resize_bilinear(scores, (UPSAMPLING_FACTOR * len(scores),) * 2)


def convert_to_lab(pixels: Tensor) -> Tensor:
    """Convert (G, G, 3) uint8 RGB to (3, G, G) CIELAB, scaled by `LAB_WEIGHTS`."""
    lab = torch.from_numpy(cv2.cvtColor(pixels.numpy().astype("float32") / 255, cv2.COLOR_RGB2Lab))
    return lab.permute(2, 0, 1).contiguous() * lab.new_tensor(LAB_WEIGHTS)[:, None, None]


def upsample_joint_bilateral(scores: Tensor, colors: Tensor) -> Tensor:
    """Upsample (g, g) to (G, G). A pixel averages nearby patches of a similar (3, G, G) color."""
    pixels = (
        _compute_bilateral_weights(colors).mul_(_gather_neighbors(scores[None])[0]).sum(dim=0)
    )  # (36, g²)
    return F.pixel_shuffle(pixels.view(-1, *scores.shape), UPSAMPLING_FACTOR)[0]


def _compute_bilateral_weights(colors: Tensor) -> Tensor:
    """Return (25, 36, g²): the weight of each neighboring patch at each pixel of each patch."""
    colors = colors - colors.mean(dim=(1, 2), keepdim=True)
    colors = colors / (COLOR_SIGMA * (3 * colors.square().mean()).sqrt().clamp(min=1))
    pixel_colors = F.pixel_unshuffle(colors[:, None], UPSAMPLING_FACTOR)  # (3, 36, g, g)
    neighbor_colors = _gather_neighbors(pixel_colors.mean(dim=1))  # (3, 25, 1, g²)
    # -|a - b|² / 2 without the pixel's own term, which the softmax cancels.
    logits = _SPATIAL_LOGITS - neighbor_colors.square().sum(dim=0) / 2
    for neighbor_channel, pixel_channel in zip(neighbor_colors, pixel_colors.flatten(2), strict=True):
        logits = logits.addcmul(neighbor_channel, pixel_channel)
    return logits.softmax(dim=0)


def _gather_neighbors(maps: Tensor) -> Tensor:
    """Unfold (K, g, g) to (K, 25, 1, g²)."""
    padded = F.pad(maps[None], (KERNEL_RADIUS,) * 4, mode="replicate")
    return F.unfold(padded, 2 * KERNEL_RADIUS + 1).view(len(maps), -1, 1, maps[0].numel())


def _compute_spatial_logits() -> Tensor:
    """Return (25, 36, 1): the logarithm of the spatial Gaussian."""
    patches = torch.arange(-KERNEL_RADIUS, KERNEL_RADIUS + 1.0)
    pixels = (torch.arange(UPSAMPLING_FACTOR) + 0.5) / UPSAMPLING_FACTOR - 0.5
    offsets = torch.cartesian_prod(patches, patches)[:, None] - torch.cartesian_prod(pixels, pixels)
    return -offsets.square().sum(dim=2, keepdim=True) / (2 * SPATIAL_SIGMA**2)


_SPATIAL_LOGITS = _compute_spatial_logits()
