"""Measure the instances in references, and augment each reference with mirrored and cropped views."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from masklike.methods.base import Reference, State
from masklike.methods.encoded_image import Box, EncodedImage, get_centered_box
from masklike.ops.labels import measure_width
from masklike.ops.maps import compute_bounding_boxes, compute_coverage

PATCHES_PER_INSTANCE = 2.0  # The width of an instance in a tile.
SMALL_WIDTH_PIXELS, SMALL_WIDTH_PATCHES = 80, 3.0  # Below either, larger images are searched in tiles.
CLOSE_UP_SCALE = 1.6  # Of the mask's bounding box.
MAX_FOREGROUND_CROPS, BACKGROUND_CROP_COUNT = 3, 2


@dataclass(frozen=True, eq=False)
class View:
    """A reference or a crop of it, with its labels on the encoder's grid."""

    image: EncodedImage
    coverage: Tensor  # (h, w): the foreground fraction of each patch.
    negative_coverage: Tensor  # (h, w): the same for `Reference.negative_mask`.
    reference: Reference
    instance_width_patches: float


def measure_instances(references: Sequence[Reference]) -> State:
    """Return the median instance's width, area and image fraction, and the tile side (0: no tiling)."""
    measurements = []
    for reference in references:
        if reference.box is None:
            continue
        left, top, right, bottom = reference.box
        mask = reference.mask[top:bottom, left:right].contiguous().numpy()
        areas = np.sort(cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:, cv2.CC_STAT_AREA])
        width, pixel_count = measure_width(mask), reference.mask.numel()
        area = areas[np.searchsorted(areas.cumsum(), areas.sum() / 2)]  # The median by pixel ignores specks.
        measurements.append((width, width / math.sqrt(pixel_count), area, area / pixel_count))
    if not measurements:
        return {"object_width": torch.tensor(0.0), "tile_side": torch.tensor(0.0)}
    width, relative_width, area, relative_area = np.median(measurements, axis=0)
    grid_side = len(references[0].image.features.last_block)
    is_small = width < SMALL_WIDTH_PIXELS or relative_width * grid_side < SMALL_WIDTH_PATCHES
    tile_side = compute_tile_side(width, references[0].image) if is_small else 0
    sizes = {
        "object_width": width,
        "object_area": area,
        "object_share": relative_area,
        "tile_side": tile_side,
    }
    return {name: torch.tensor(float(value)) for name, value in sizes.items()}


def compute_tile_side(instance_width: float, image: EncodedImage) -> int:
    """Return the side of a tile: a power of √2 times the encoder's input, so that classes can share tiles."""
    input_side, grid_side = image.encoder.side, len(image.features.last_block)
    exponent = max(-2, round(2 * math.log2(instance_width * grid_side / PATCHES_PER_INSTANCE / input_side)))
    return round(input_side * 2 ** (exponent / 2))


def generate_views(reference: Reference, sizes: State, augment: bool) -> Iterator[View]:
    """Yield the whole image and, with `augment`, its mirror image, a close-up and tile-sized crops."""
    image, (height, width) = reference.image, reference.mask.shape
    grid_hw = image.features.last_block.shape[:2]

    def create_view(crop: EncodedImage, box: Box) -> View:
        window, negative_mask = (slice(box[1], box[3]), slice(box[0], box[2])), reference.negative_mask
        coverage = compute_coverage(reference.mask[window], grid_hw)
        negative = 0 * coverage if negative_mask is None else compute_coverage(negative_mask[window], grid_hw)
        patch_side = math.sqrt((box[2] - box[0]) * (box[3] - box[1]) / coverage.numel())
        return View(crop, coverage, negative, reference, float(sizes["object_width"]) / patch_side)

    yield (whole := create_view(image, (0, 0, width, height)))
    if not augment:
        return
    if reference.box is not None:
        yield replace(
            whole,
            image=image.with_pixels(image.pixels[:, ::-1]),
            coverage=whole.coverage.flip(1),
            negative_coverage=whole.negative_coverage.flip(1),
        )
    boxes = [*_select_close_up(reference), *_select_tile_crops(reference, int(sizes["tile_side"]))]
    yield from map(create_view, image.iterate_crops(boxes), boxes, strict=True)


def _select_close_up(reference: Reference) -> list[Box]:
    """Return a square around the labeled region, unless it would cover more than half of the image."""
    mask = reference.mask if reference.box or reference.negative_mask is None else reference.negative_mask
    left, top, right, bottom = compute_bounding_boxes(mask).tolist()
    side = max(32.0, CLOSE_UP_SCALE * (max(right - left, bottom - top) + 1))
    box = get_centered_box((left + right + 1) / 2, (top + bottom + 1) / 2, side, mask.shape)
    return [box] if 2 * (box[2] - box[0]) * (box[3] - box[1]) <= mask.numel() else []


def _select_tile_crops(reference: Reference, side: int) -> list[Box]:
    """Return tile-sized squares that cover most of the foreground, and a few along the diagonal."""
    height, width = reference.mask.shape
    if not side or max(height, width) < 2 * side:
        return []
    row_count, column_count = math.ceil(height / (side / 4)), math.ceil(width / (side / 4))
    coverage = compute_coverage(reference.mask, (row_count, column_count)).numpy()
    uncovered = coverage.copy()
    centers: list[tuple[float, float]] = []
    while len(centers) < MAX_FOREGROUND_CROPS and uncovered.sum() > 0.2 * coverage.sum():
        row, column = np.unravel_index(cv2.GaussianBlur(uncovered, (0, 0), 1).argmax(), uncovered.shape)
        uncovered[max(0, row - 2) : row + 3, max(0, column - 2) : column + 3] = 0
        centers.append(((column + 0.5) * width / column_count, (row + 0.5) * height / row_count))
    if max(height, width) >= 4 * side or not centers:
        fractions = (np.arange(BACKGROUND_CROP_COUNT) + 0.5) / BACKGROUND_CROP_COUNT
        centers += [(fraction * width, fraction * height) for fraction in fractions]
    return [get_centered_box(x, y, side, (height, width)) for x, y in centers]
