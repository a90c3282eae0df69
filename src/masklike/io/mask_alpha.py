"""Interpret a mask's transparency: as its shape, as the background of a layer, or as erased pixels."""

from dataclasses import replace

import numpy as np

from masklike.core.errors import InputError
from masklike.io.decoders.raw_image import RawImage
from masklike.io.intensity import iter_row_blocks, scale_to_uint8
from masklike.io.mask_labels import (
    COLOR_TOLERANCE,
    MASK_STACK_MESSAGE,
    Labels,
    count_rows,
    get_border_pixels,
    tabulate_values,
)
from masklike.io.mask_quantization import MAX_CLUSTERS, quantize_if_soft

_MAX_ERASED_FRACTION = 0.05  # Transparency over less of the image than this is never the background.


def apply_alpha(labels: Labels, raw_image: RawImage, *, exact_values: bool) -> Labels:
    """Combine the color `labels` of `raw_image` with its alpha channel. Overwrites `labels.index`."""
    alpha = raw_image.alpha
    if alpha is None or alpha.min() == alpha.max():
        is_blank = alpha is not None and len(labels.areas) == 1 and not alpha.any()
        return replace(labels, transparent_row=0) if is_blank else labels
    if alpha.dtype.kind != "f" and alpha.max() == 1:
        raise InputError(MASK_STACK_MESSAGE)
    alpha = scale_to_uint8(alpha[..., None])[..., 0]
    max_alpha = int(alpha.max())
    if len(labels.areas) > 1 and alpha.min() > max_alpha // 10:
        return labels  # Translucent strokes on an opaque background.

    is_transparent = alpha <= max_alpha // 2
    solid_areas = _count_solid_pixels(labels, alpha, 0.95 * max_alpha)
    dominant = np.argsort(-solid_areas)[: min(MAX_CLUSTERS, np.count_nonzero(solid_areas))]
    is_flat = solid_areas[dominant].sum() >= 0.95 * solid_areas.sum()
    is_multicolor = np.ptp(labels.colors[dominant], axis=0).max() > COLOR_TOLERANCE
    black_area = solid_areas[labels.is_black].sum()
    transparent_area = np.count_nonzero(is_transparent)
    black_border = labels.is_black[get_border_pixels(labels.index)] & ~get_border_pixels(is_transparent)
    is_mostly_black = 2 * black_area > solid_areas.sum()
    has_black_background = black_area >= transparent_area or (is_mostly_black and black_border.mean() >= 0.1)
    is_layer = get_border_pixels(is_transparent).mean() > 0.5 and not has_black_background

    if not is_layer and len(dominant) > 1 and (is_multicolor or black_area):
        plain_area = black_area + solid_areas[labels.is_white].sum()
        is_mask = is_flat or plain_area >= 0.4 * solid_areas.sum()
        if is_mask and (plain_area or transparent_area < _MAX_ERASED_FRACTION * alpha.size):
            return _mark_erased(labels, is_transparent)
    has_indices = raw_image.palette is not None or _has_class_indices(labels, dominant)
    if (is_multicolor and (is_flat or is_mostly_black)) or (exact_values and has_indices):
        labels = _merge_edge_colors(labels, _count_solid_pixels(labels, alpha, max_alpha))
        return _add_transparent_label(labels, is_transparent)

    # One color or a photo cutout: alpha is the shape.
    labels = quantize_if_soft(
        tabulate_values(alpha[..., None], None), is_lossy=False, exact_values=exact_values
    )
    if labels.is_quantized and len(labels.areas) == 2:  # Alpha is lossless, so its maximum is exact.
        areas, levels = (
            np.array([transparent_area, alpha.size - transparent_area]),
            np.array([0.0, max_alpha]),
        )
        return Labels(
            (~is_transparent).view(np.uint8),
            areas,
            levels[:, None].repeat(3, axis=1),
            levels,
            is_quantized=True,
        )
    return labels


def _count_solid_pixels(labels: Labels, alpha: np.ndarray, min_alpha: float) -> np.ndarray:
    """Return each label's (N,) area away from soft edges, where premultiplication changes the colors."""
    max_alpha = int(alpha.max())
    areas = np.zeros(len(labels.areas))
    for rows in iter_row_blocks(alpha):
        block = alpha[rows]
        is_solid = block >= min_alpha
        corner = block[:-2, :-2]
        is_uniform = (corner == block[2:, :-2]) & (corner == block[:-2, 2:]) & (corner == block[2:, 2:])
        is_solid[:-2, :-2] |= is_uniform & (corner > max_alpha // 2)  # Translucent paint.
        areas += np.bincount(labels.index[rows][is_solid], minlength=len(areas))
    return areas


def _has_class_indices(labels: Labels, rows: np.ndarray) -> bool:
    """Return whether `rows` are several dark gray values, which differ too little to pass as colors."""
    return len(rows) > 1 and bool(np.all(labels.numbers[rows] <= COLOR_TOLERANCE))


def _merge_edge_colors(labels: Labels, solid_areas: np.ndarray) -> Labels:
    """Assign each color that occurs only in soft edges to the solid color that it is a darker copy of."""
    solid_rows = np.flatnonzero(solid_areas)
    if len(solid_rows) > MAX_CLUSTERS:
        return labels
    colors, solid_colors = labels.colors[:, None], labels.colors[solid_rows]
    opacities = (colors * solid_colors).sum(axis=2) / np.square(solid_colors).sum(axis=1).clip(1)
    distances = np.linalg.norm(colors - opacities.clip(0.5, 1)[..., None] * solid_colors, axis=2)
    is_edge = (solid_areas == 0) & (distances.min(axis=1) <= COLOR_TOLERANCE)
    targets = np.where(is_edge, solid_rows[distances.argmin(axis=1)], np.arange(len(colors)))
    return replace(labels, index=targets.astype(labels.index.dtype)[labels.index])


def _mark_erased(labels: Labels, is_erased: np.ndarray) -> Labels:
    """Exclude erased pixels from every label. For the choice of foreground, they count as background."""
    border = get_border_pixels(labels.index)[~get_border_pixels(is_erased)]
    border_areas = np.bincount(border, minlength=len(labels.areas))
    is_visible = count_rows(labels.index, len(labels.areas), ~is_erased) > 0
    black_rows = np.flatnonzero(labels.is_black & is_visible)
    labels.index[is_erased] = black_rows[0] if len(black_rows) else (border_areas + is_visible).argmax()
    return replace(_drop_unused_rows(labels), erased=is_erased)


def _add_transparent_label(labels: Labels, is_transparent: np.ndarray) -> Labels:
    """Make the transparent pixels a label of their own, in row 0."""
    index = labels.index
    index += 1
    index[is_transparent] = 0
    colors, numbers = np.vstack([(0, 0, 0), labels.colors]), np.append(0, labels.numbers)
    has_transparent_row = bool(is_transparent.any())
    labels = Labels(index, np.zeros(len(numbers)), colors, numbers)
    return replace(_drop_unused_rows(labels), transparent_row=0 if has_transparent_row else None)


def _drop_unused_rows(labels: Labels) -> Labels:
    areas = count_rows(labels.index, len(labels.areas))
    is_used = areas > 0
    index = (is_used.cumsum() - 1).clip(0).astype(labels.index.dtype)[labels.index]
    return Labels(index, areas[is_used], labels.colors[is_used], labels.numbers[is_used])
