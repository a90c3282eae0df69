"""Resize, normalize and measure 2-D maps. Leading axes are batch axes."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def normalize_min_max(values: Tensor) -> Tensor:
    """Scale all values jointly into [0, 1)."""
    return (values - values.min()) / (values.max() - values.min() + 1e-6)


def standardize_values(values: Tensor) -> Tensor:
    """Scale all values jointly to mean 0 and standard deviation 1. A constant map gives zeros."""
    return (values - values.mean()) / values.std(correction=min(1, values.numel() - 1)).clamp(min=1e-6)


def resize_bilinear(maps: Tensor, size_hw: Sequence[int], *, align_corners: bool = False) -> Tensor:
    """Resize (..., h, w) to (..., H, W) float, without antialiasing."""
    flat = maps.float().reshape(-1, 1, *maps.shape[-2:])
    resized = F.interpolate(flat, tuple(size_hw), mode="bilinear", align_corners=align_corners)
    return resized.view(*maps.shape[:-2], *size_hw)


def resize_nearest(maps: Tensor, size_hw: Sequence[int]) -> Tensor:
    """Resize (..., h, w) to (..., H, W). Output index i reads input index floor(i * h / H)."""
    rows, columns = (
        torch.arange(new) * old // new for old, new in zip(maps.shape[-2:], size_hw, strict=True)
    )
    return maps[..., rows, :][..., columns]


def scale_size(size_hw: Sequence[int], scale: float) -> tuple[int, int]:
    """Return the size at this scale, at least 1 x 1."""
    return max(1, round(size_hw[0] * scale)), max(1, round(size_hw[1] * scale))


def resize_array(array: np.ndarray, size_hw: Sequence[int]) -> np.ndarray:
    """Resize by area averaging or, when enlarging, bilinearly."""
    if array.shape[:2] == tuple(size_hw):
        return np.require(array, requirements=["C", "W"])
    interpolation = cv2.INTER_AREA if size_hw[0] < len(array) else cv2.INTER_LINEAR
    return cv2.resize(array, (size_hw[1], size_hw[0]), interpolation=interpolation)


def compute_coverage(mask: Tensor, grid_hw: Sequence[int]) -> Tensor:
    """Return the fraction of each cell of an (h, w) grid that an (H, W) mask covers."""
    rows, columns = map(_compute_area_weights, mask.shape, grid_hw, strict=True)
    return (rows @ mask.float() @ columns.T).clamp(0, 1)


def _compute_area_weights(pixel_count: int, cell_count: int) -> Tensor:
    """Return (cells, pixels): the fraction of each cell in each pixel. Integer edges keep zeros exact."""
    pixels, cells = torch.arange(pixel_count) * cell_count, torch.arange(cell_count)[:, None] * pixel_count
    overlap = torch.minimum(pixels + cell_count, cells + pixel_count) - torch.maximum(pixels, cells)
    return overlap.clamp(min=0) / pixel_count


def erode_mask(mask: Tensor) -> Tensor:
    """Erode an (h, w) bool mask with a 4-neighborhood. Pixels outside the map count as set."""
    padded = F.pad(mask, (1, 1, 1, 1), value=True)
    return mask & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to the background or the border of an (h, w) bool mask."""
    return cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1].copy()


def unravel_xy(indices: Tensor, width: int) -> Tensor:
    """Convert (...) flat indices into a map to (..., 2) float columns and rows."""
    return torch.stack([indices % width, indices // width], dim=-1).float()


def normalize_xy(coordinates: Tensor, size_hw: Sequence[int]) -> Tensor:
    """Divide (..., 2) points or (..., 4) boxes by the width and height of their map."""
    return coordinates / coordinates.new_tensor([size_hw[1], size_hw[0]]).repeat(coordinates.shape[-1] // 2)


def compute_bounding_boxes(masks: Tensor) -> Tensor:
    """Return the inclusive (..., 4) float boxes x0, y0, x1, y1 of (..., h, w) bool masks."""
    as_bytes = masks.view(torch.uint8)  # `amax` on bytes is many times faster than `any`.
    profiles = as_bytes.amax(dim=-2), as_bytes.amax(dim=-1)
    firsts = [profile.argmax(dim=-1) for profile in profiles]
    lasts = [profile.shape[-1] - 1 - profile.flip(-1).argmax(dim=-1) for profile in profiles]
    return torch.stack([*firsts, *lasts], dim=-1).float()


def union_logits(logits: Tensor, size_hw: Sequence[int]) -> Tensor:
    """Upsample (N, m, m) logits one at a time and return their (H, W) maximum; -1 if N is 0."""
    union = logits.new_full(tuple(size_hw), -1.0) if len(logits) == 0 else resize_bilinear(logits[0], size_hw)
    for other in logits[1:]:
        union = torch.maximum(union, resize_bilinear(other, size_hw))
    return union


def compute_peak(values: Tensor) -> float:
    """Return the mean of a map's three highest cells."""
    return float(values.flatten().topk(3).values.mean())


def find_peak_xy(values: Tensor | np.ndarray, size_hw: Sequence[int]) -> tuple[float, float]:
    """Return the center of an (h, w) map's highest cell, in the pixels of the image that the map spans."""
    row_count, column_count = values.shape
    row, column = divmod(int(values.argmax()), column_count)
    return (column + 0.5) * size_hw[1] / column_count, (row + 0.5) * size_hw[0] / row_count
