"""Compare the pixel path with the patch path on held-out parts of the references, and tune the decoder."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from masklike.methods.default.pixel_head.context import PatchPath, join_windows
from masklike.methods.default.pixel_head.decoding import SEED_THRESHOLDS, decode_instances, predict_maps
from masklike.methods.default.pixel_head.inputs import HeadInput
from masklike.methods.default.pixel_head.network import Weights
from masklike.methods.default.pixel_head.preparation import PreparedReference
from masklike.methods.default.pixel_head.samples import TrainingImage
from masklike.ops.labels import Labels, count_matches, label_regions
from masklike.ops.maps import compute_peak, resize_array

HELD_OUT_QUANTILES = (0.15, 0.3, 0.65, 0.8)  # Of the foreground: the start and end of each stripe.
FOREGROUND_THRESHOLDS = sorted(range(16, 225, 8), key=lambda x: abs(x - 128))  # Of 255. The first wins ties.
DEFAULT_SEED_BONUS = 0.005  # Other seed thresholds must beat the default by this much.
MIN_VALIDATION_SCORE = 0.5
MIN_VALIDATION_GAIN = 0.05  # Over the patch path, which generalizes better when the two are close.
MIN_PSEUDO_LABEL_SCORE = 0.7  # Pseudo-labels follow color, which makes them easy to predict.
# The patch path cannot match the width of lines under this many patches, so it is the worse fallback there.
MAX_NARROW_PATCHES, MIN_NARROW_SCORE, MIN_NARROW_RATIO = 0.5, 0.25, 0.8
MAX_TIE_PATCHES = 1.0  # For narrower lines, the patch path's held-out score overstates its score on queries.


def select_held_out_stripes(labels: Labels) -> NDArray[np.bool_]:
    """Return (H, W): two stripes across the foreground's longer extent."""
    coordinates = np.nonzero(labels)
    axis = int(np.ptp(coordinates[1]) > np.ptp(coordinates[0]))
    edges = np.quantile(coordinates[axis], HELD_OUT_QUANTILES)
    return np.broadcast_to(
        np.digitize(np.indices(labels.shape, sparse=True)[axis], edges) % 2 == 1, labels.shape
    )


def hide_patch_score(inputs: HeadInput) -> HeadInput:
    """Zero the last context channel, through which the held-out labels would leak."""
    return replace(inputs, context=torch.cat([inputs.context[:-1], 0 * inputs.context[-1:]]))


def predict_patch_labels(method: PatchPath, reference: PreparedReference) -> Labels:
    """Threshold the patch path's scores. It was fitted on the held-out part too, which favors it."""
    scores, row_count = reference.image.inputs.context[-1], reference.row_count
    grids = [grid for row in scores.chunk(row_count) for grid in row.split(len(row), dim=1)]
    maps = [
        method.upsample_scores(window.image, grid)[None]
        for window, grid in zip(reference.windows, grids, strict=True)
    ]
    upsampled = resize_array(join_windows(maps, row_count)[0].numpy(), reference.image.labels.shape)
    return label_regions(upsampled > compute_peak(scores) / 2)


def score_labels(predictions: Sequence[Labels], images: Sequence[TrainingImage], is_thin: bool) -> float:
    """Return the Dice score on the images' known pixels, for instances averaged with the F1 score."""
    dice = _compute_dice([labels > 0 for labels in predictions], images)
    if is_thin:
        return dice
    counts = [
        count_matches(x[y.is_known], y.labels[y.is_known]) for x, y in zip(predictions, images, strict=True)
    ]
    matched, total = np.sum(counts, axis=0)
    return float(dice + matched / max(total, 1)) / 2


def compute_required_score(patch_score: float, line_width_patches: float, is_pseudo_labeled: bool) -> float:
    """Return the held-out score that the pixel path needs. `line_width_patches` is infinite for instances."""
    if is_pseudo_labeled:
        return max(MIN_PSEUDO_LABEL_SCORE, patch_score + MIN_VALIDATION_GAIN)
    if line_width_patches < MAX_NARROW_PATCHES:
        return max(MIN_NARROW_SCORE, MIN_NARROW_RATIO * patch_score)
    min_gain = 0 if line_width_patches < MAX_TIE_PATCHES else MIN_VALIDATION_GAIN
    return max(MIN_VALIDATION_SCORE, patch_score + min_gain)


def select_foreground_threshold(
    all_maps: Sequence[NDArray[np.uint8]], images: Sequence[TrainingImage]
) -> int:
    """Return the one of `FOREGROUND_THRESHOLDS` with the highest Dice score."""
    return max(
        FOREGROUND_THRESHOLDS,
        key=lambda threshold: _compute_dice([maps[0] > threshold for maps in all_maps], images),
    )


def calibrate_line_width(weights: Weights, images: Sequence[TrainingImage]) -> Weights:
    """Shift the foreground's bias so that 0.5 is the best threshold. Training alone makes lines too wide."""
    threshold = select_foreground_threshold([predict_maps(weights, x.inputs) for x in images], images)
    bias = weights["output.bias"].detach().clone()
    bias.view(2, -1)[0] -= math.log(threshold / (255 - threshold))
    return weights | {"output.bias": bias}


def select_seed_thresholds(
    weights: Weights, images: Sequence[TrainingImage], min_area: float
) -> tuple[int, int]:
    """Return the pair of `SEED_THRESHOLDS` that reproduces the references best."""
    all_maps = [predict_maps(weights, image.inputs, use_flip=False) for image in images]

    def score_thresholds(thresholds: tuple[int, int]) -> float:
        predictions = [decode_instances(maps, False, min_area, thresholds)[0] for maps in all_maps]
        return score_labels(predictions, images, False) + DEFAULT_SEED_BONUS * (
            thresholds == SEED_THRESHOLDS[0]
        )

    return max(SEED_THRESHOLDS, key=score_thresholds)


def _compute_dice(masks: Sequence[NDArray[np.bool_]], images: Sequence[TrainingImage]) -> float:
    pairs = [(mask[x.is_known], x.labels[x.is_known] > 0) for mask, x in zip(masks, images, strict=True)]
    total = sum(np.count_nonzero(mask) for pair in pairs for mask in pair)
    return float(2 * sum(np.count_nonzero(actual & expected) for actual, expected in pairs) / max(total, 1))
