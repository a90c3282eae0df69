"""Measure how much a region of an instance's size differs in color from its surroundings."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from masklike.core.sampling import sample_evenly
from masklike.methods.base import Reference, State
from masklike.methods.encoded_image import EncodedImage
from masklike.ops.maps import compute_coverage, scale_size
from masklike.ops.upsampling import convert_to_lab

CELLS_PER_INSTANCE = 4  # The width of an instance in the map.
CENTER_SIGMA, SURROUND_SIGMA = 0.25, 1.0  # In instance widths.
MAX_CELL_COUNT = 4_000_000
MAX_REFERENCE_COUNT = 16


def measure_saliency(references: Sequence[Reference], state: State) -> State:
    """Return the foreground's mean saliency in the reference where it is lowest: about half of its peak."""
    means = []
    for reference in sample_evenly([x for x in references if x.box], MAX_REFERENCE_COUNT):
        saliency = compute_saliency(reference.image, float(state["object_width"]))
        if saliency is None:
            return {}
        coverage = compute_coverage(reference.mask, saliency.shape)
        means.append((saliency * coverage).sum() / coverage.sum())
    return {"object_saliency": torch.stack(means).min()}


def compute_saliency(image: EncodedImage, instance_width: float) -> Tensor | None:
    """Return the (h, w) norm of a difference of Gaussians in CIELAB, or None above `MAX_CELL_COUNT`."""
    scale = min(1.0, CELLS_PER_INSTANCE / instance_width)
    if math.prod(size_hw := scale_size(image.size_hw, scale)) > MAX_CELL_COUNT:
        return None
    colors = convert_to_lab(torch.tensor(image.resize_full_pixels(size_hw))).numpy()  # (3, h, w)
    center, surround = (
        np.stack([cv2.GaussianBlur(plane, (0, 0), sigma * instance_width * scale) for plane in colors])
        for sigma in (CENTER_SIGMA, SURROUND_SIGMA)
    )
    return torch.from_numpy(np.linalg.norm(center - surround, axis=0))
