"""Run the trained network over an image of any size, and decode its two outputs to instances."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from masklike.core.cancellation import raise_if_cancelled
from masklike.methods.default.pixel_head.inputs import HeadInput
from masklike.methods.default.pixel_head.network import (
    CONTEXT_STRIDE,
    RECEPTIVE_RADIUS,
    STRIDE,
    Weights,
    run_network,
)
from masklike.ops.labels import Labels, find_h_maxima, grow_seeds, iterate_blocks, label_regions

BLOCK_SIDE = 768
# The prominence and height that a peak of the normalized distance needs to be a seed, out of 255.
SEED_THRESHOLDS = ((20, 115), (8, 80), (8, 115), (40, 115), (20, 140))
SEED_RADIUS, WATERSHED_RADIUS = 24, 192  # In working pixels.


@torch.no_grad()
def predict_maps(weights: Weights, inputs: HeadInput, use_flip: bool = True) -> NDArray[np.uint8]:
    """Return (2, H, W) from 0 to 255: the foreground probability and the normalized distance.

    Blocks overlap by the receptive field, so their borders leave no seams. `use_flip` averages with the
    prediction on the image rotated by 180 degrees.
    """
    maps = np.empty((2, *inputs.pixels.shape[:2]), np.uint8)
    for block, padded, interior in iterate_blocks(maps.shape[1:], BLOCK_SIDE, RECEPTIVE_RADIUS):
        raise_if_cancelled()
        height, width = inputs.pixels[padded].shape[:2]
        # Training crops are reflected at the image's border, so the network has learned that continuation.
        bottom, right = STRIDE + -height % STRIDE, STRIDE + -width % STRIDE
        pixels = cv2.copyMakeBorder(inputs.pixels[padded], STRIDE, bottom, STRIDE, right, cv2.BORDER_REFLECT)
        rows, columns = (
            torch.arange(CONTEXT_STRIDE / 2, length, CONTEXT_STRIDE) + span.start - STRIDE
            for span, length in zip(padded, pixels.shape[:2], strict=True)
        )
        context = inputs.sample_context(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2))[
            None
        ]
        normalized = inputs.normalize_pixels(pixels)[None]
        output = run_network(weights, normalized, context).sigmoid_()
        if use_flip:
            output.lerp_(
                run_network(weights, normalized.flip(2, 3), context.flip(2, 3)).sigmoid_().flip(2, 3), 0.5
            )
        output = output[0, :, STRIDE : STRIDE + height, STRIDE : STRIDE + width]
        maps[:, *block] = output[:, *interior].mul_(255).round_().byte().numpy()
    return maps


def decode_instances(
    maps: NDArray[np.uint8],
    is_thin: bool,
    min_area: float,
    seed_thresholds: Sequence[int] = SEED_THRESHOLDS[0],
) -> tuple[Labels, NDArray[np.float32]]:
    """Split the foreground by a watershed from the peaks of the distance or, for lines, into regions.

    Returns:
        (H, W) labels without instances under `min_area`, and a score in [0, 1] for each label value: the
        mean foreground probability, which for instances is averaged with the peak distance.
    """
    probability, distance = maps
    foreground = probability > 127
    if is_thin:
        labels = label_regions(foreground)
    else:
        distance = distance * foreground
        seeds = find_h_maxima(distance, seed_thresholds[0], seed_thresholds[1], SEED_RADIUS)
        labels = grow_seeds(seeds, distance, foreground, WATERSHED_RADIUS)
    label_values = labels[foreground]
    areas = np.bincount(label_values, minlength=1)
    scores = np.bincount(label_values, probability[foreground], minlength=1) / areas.clip(min=1) / 255
    if not is_thin:
        peaks = np.zeros(len(areas), np.uint8)
        np.maximum.at(peaks, label_values, distance[foreground])
        scores = (scores + peaks / 255) / 2
    labels[foreground] = label_values * (areas >= min_area)[label_values]
    return labels, scores.astype(np.float32)
