"""Training samples: labeled images at the working scale, and randomly augmented crops of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from masklike.methods.default.pixel_head.inputs import HeadInput
from masklike.methods.default.pixel_head.network import CONTEXT_STRIDE
from masklike.ops.labels import Labels, compute_normalized_distance, measure_areas

BATCH_SIZE, CROP_SIDE = 4, 80
# The logarithm of a crop's side in the source over `CROP_SIDE`. Lines vary more in width than instances do.
INSTANCE_LOG_ZOOM, THIN_LOG_ZOOM = (-0.4, 0.4), (-1.3, 1.0)
COLOR_JITTER, LOG_GAIN_JITTER, MAX_NOISE = 0.3, 0.4, 0.1
CHANNEL_DROPOUT, CONTEXT_DROPOUT = 0.3, 0.1
MAX_NEGATIVE_FRACTION = 0.25  # Of the crops. The number of steps depends only on the positive images.
WEIGHT_UNIT = 64  # The uint8 value of a loss weight of 1.
_SAMPLING_CELL = 8


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """A reference, or a part of one, at the working scale."""

    inputs: HeadInput
    labels: Labels  # (H, W)
    is_known: NDArray[np.bool_]  # (H, W): False where a pixel may belong to an unlabeled instance.

    @cached_property
    def is_positive(self) -> bool:
        return bool(self.labels.any())

    @cached_property
    def targets(self) -> NDArray[np.uint8]:
        """(H, W, 4): the foreground, the normalized distance, the distance's loss weight, and `is_known`."""
        areas = np.bincount(self.labels.ravel())
        median_area = np.median(measure_areas(self.labels)) if len(areas) > 1 else 1
        weights = (median_area / areas.clip(min=1)).clip(0.25, 8) ** 0.5  # Small instances count too.
        weights[0] = 1
        distance = compute_normalized_distance(self.labels)
        planes = (
            255 * (self.labels > 0),
            255 * distance,
            WEIGHT_UNIT * weights[self.labels],
            255 * self.is_known,
        )
        return np.stack([plane.astype(np.uint8) for plane in planes], axis=2)

    @cached_property
    def crop_probabilities(self) -> NDArray[np.float64]:
        """(h, w) over coarse cells: half of the crops are centered on foreground, and half anywhere."""
        size_wh = [-(-length // _SAMPLING_CELL) for length in self.labels.shape[::-1]]
        cells = cv2.resize(self.targets, size_wh, interpolation=cv2.INTER_AREA).astype(np.float64)
        foreground = cells[..., 0] * cells[..., 2] * cells[..., 3]
        probabilities = foreground / max(foreground.sum(), 1) + 1 / foreground.size
        return probabilities / probabilities.sum()


def sample_batch(
    images: Sequence[TrainingImage], is_thin: bool, generator: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return augmented pixels (B, 3, S, S), context (B, K, S/4, S/4) and targets (B, 4, S, S) in [0, 1]."""
    is_positive = np.array([image.is_positive for image in images])
    crops = [
        _sample_crop(images[index], THIN_LOG_ZOOM if is_thin else INSTANCE_LOG_ZOOM, generator)
        for index in _draw_image_indices(is_positive, generator)
    ]
    pixels, context, targets = map(torch.stack, zip(*crops, strict=True))

    def draw_normal(*shape: int) -> Tensor:
        return torch.from_numpy(generator.standard_normal((BATCH_SIZE, *shape), np.float32))

    def draw_uniform(*shape: int) -> Tensor:
        return torch.from_numpy(generator.random((BATCH_SIZE, *shape), np.float32))

    color_jitter = COLOR_JITTER / math.sqrt(min(is_positive.sum(), 4))  # More positives show real variation.
    color_matrices = (torch.eye(3) + color_jitter / 2 * draw_normal(3, 3)) * (
        LOG_GAIN_JITTER * draw_normal(1, 1)
    ).exp()
    pixels = torch.einsum("bij,bjhw->bihw", color_matrices, pixels)
    pixels += color_jitter * (draw_normal(3, 1, 1) + draw_normal(1, 1, 1))
    pixels += MAX_NOISE * draw_uniform(1, 1, 1) * draw_normal(1, CROP_SIDE, CROP_SIDE)
    is_kept = (draw_uniform(context.shape[1], 1, 1) > CHANNEL_DROPOUT) & (
        draw_uniform(1, 1, 1) > CONTEXT_DROPOUT
    )
    return pixels, context * is_kept / (1 - CHANNEL_DROPOUT), targets


def _draw_image_indices(is_positive: NDArray[np.bool_], generator: np.random.Generator) -> NDArray[np.int64]:
    """Draw a batch's images uniformly, unless the negative ones would exceed `MAX_NEGATIVE_FRACTION`."""
    if 1 - is_positive.mean() <= MAX_NEGATIVE_FRACTION:
        return generator.integers(len(is_positive), size=BATCH_SIZE)
    probabilities = np.where(
        is_positive,
        (1 - MAX_NEGATIVE_FRACTION) / is_positive.sum(),
        MAX_NEGATIVE_FRACTION / (~is_positive).sum(),
    )
    return generator.choice(len(is_positive), BATCH_SIZE, p=probabilities)


def _sample_crop(
    image: TrainingImage, log_zoom: tuple[float, float], generator: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Cut one randomly rotated, mirrored, stretched and scaled crop."""
    probabilities = image.crop_probabilities
    row, column = divmod(
        generator.choice(probabilities.size, p=probabilities.ravel()), probabilities.shape[1]
    )
    angle, zoom = generator.uniform(0, 2 * math.pi), math.exp(generator.uniform(*log_zoom))
    stretch = generator.choice([-1, 1]) * math.exp(generator.uniform(-0.1, 0.1))
    linear = (
        zoom
        * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        * [stretch, 1]
    )
    center = (np.array([column, row]) + 0.5) * _SAMPLING_CELL + generator.uniform(
        -0.25, 0.25, 2
    ) * zoom * CROP_SIDE
    matrix = np.column_stack([linear, center - 0.5 - linear @ np.full(2, (CROP_SIDE - 1) / 2)])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    pixels, targets = (
        cv2.warpAffine(array, matrix, (CROP_SIDE, CROP_SIDE), flags=flags, borderMode=cv2.BORDER_REFLECT)
        for array in (image.inputs.pixels, image.targets)
    )
    offsets = np.arange(CONTEXT_STRIDE / 2, CROP_SIDE, CONTEXT_STRIDE) - CROP_SIDE / 2
    points_xy = np.stack(np.meshgrid(offsets, offsets), axis=2) @ linear.T + center
    context = image.inputs.sample_context(torch.from_numpy(points_xy).float())
    return image.inputs.normalize_pixels(pixels), context, torch.from_numpy(targets).permute(2, 0, 1) / 255
