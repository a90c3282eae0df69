"""The network's two inputs for an image: pixels at the working scale, and patch-level context."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

MIN_CONTRAST = 30.0  # Added to the standard deviation, in gray levels, so that noise is not amplified.


@dataclass(frozen=True, eq=False)
class HeadInput:
    """One image as the network takes it."""

    pixels: NDArray[np.uint8]  # (H, W, 3) at the working scale.
    context: Tensor  # (K, h, w), spanning the image.

    @cached_property
    def _statistics(self) -> tuple[Tensor, float]:
        means, deviations = cv2.meanStdDev(self.pixels)
        return torch.from_numpy(means).float().view(3, 1, 1), float(
            np.mean(deviations**2) ** 0.5
        ) + MIN_CONTRAST

    def normalize_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        """Convert an (h, w, 3) part of the image to (3, h, w), standardized by the image's statistics."""
        mean, deviation = self._statistics
        return (torch.from_numpy(pixels).permute(2, 0, 1) - mean) / deviation

    def sample_context(self, points_xy: Tensor) -> Tensor:
        """Interpolate the context at (h, w, 2) positions in working pixels, giving (K, h, w)."""
        grid = 2 * points_xy / torch.tensor(self.pixels.shape[1::-1]) - 1
        return F.grid_sample(self.context[None], grid[None], padding_mode="reflection", align_corners=False)[
            0
        ]
