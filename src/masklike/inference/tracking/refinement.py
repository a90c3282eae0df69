"""Move a coarse outline onto the frame's color edges."""

import cv2
import numpy as np
from scipy.special import expit

from masklike.inference.tracking.patches import Patch
from masklike.inference.tracking.tracks import Pixels

COLOR_WEIGHT = 1.0  # The most that a logit changes.
MIN_COLOR_DISTANCE = 0.01 * 255**2  # Squared. Smaller differences between the two sides have little effect.
MIN_SUPPORT = 0.02  # The least share of a neighborhood that each side must have.


def refine_outline(logits: Patch, pixels: Pixels, radius: int) -> Patch:
    """Raise each logit if its pixel's color is nearer to the object's within `radius` than to the rest's."""
    colors, probabilities = pixels[logits.window].astype(np.float32), expit(logits.values)
    kernel_size, distances, supports = (2 * radius + 1,) * 2, [], []
    for weights in (probabilities**2, (1 - probabilities) ** 2):
        supports.append(cv2.blur(weights, kernel_size))
        differences = colors - cv2.blur(colors * weights[..., None], kernel_size) / (
            supports[-1][..., None] + 1e-4
        )
        distances.append(np.einsum("ijk,ijk->ij", differences, differences))
    inside, outside = distances
    votes = (
        (outside - inside) / (outside + inside + MIN_COLOR_DISTANCE) * (np.minimum(*supports) > MIN_SUPPORT)
    )
    return Patch(logits.box, logits.values + COLOR_WEIGHT * votes)
