"""The class palette, and results drawn over their images."""

import colorsys
import io
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from masklike.core.result import Instance, Result

Pixels = NDArray[np.uint8]
Color = tuple[int, int, int]

_FILL_OPACITY = 0.4
_BASE_COLORS = (
    (0, 200, 255),
    (255, 140, 0),
    (240, 60, 200),
    (130, 230, 40),
    (255, 225, 25),
    (140, 100, 255),
    (240, 50, 50),
    (0, 190, 150),
)


@cache
def get_class_color(index: int) -> Color:
    """Return the RGB color of the class at `index`, from 0. The first 1,000 all differ, and none is black."""
    if index < len(_BASE_COLORS):
        return _BASE_COLORS[index]
    hue, saturation, value = (index * step % 1 for step in (0.618034, 0.414214, 0.732051))
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.5 + saturation / 2, 0.7 + 0.3 * value)
    return round(255 * red), round(255 * green), round(255 * blue)


def get_class_hex(index: int) -> str:
    """Return `get_class_color` as #rrggbb."""
    return f"#{bytes(get_class_color(index)).hex()}"


def draw_overlay(pixels: Pixels, result: Result, hex_colors: Mapping[str, str] | None = None) -> Pixels:
    """Tint and outline each object on a copy of (h, w, 3) `pixels`, which may be downscaled.

    `hex_colors` maps class names to #rrggbb colors that replace the default ones.
    """
    canvas = np.array(pixels, order="C")
    colors = {
        name: tuple(bytes.fromhex(((hex_colors or {}).get(name) or get_class_hex(index))[1:]))
        for index, name in enumerate(result.scores)
    }
    line_width = max(1, round(max(canvas.shape[:2]) / 600))
    kernel = np.ones((2 * line_width + 1,) * 2, np.uint8)
    for instance in reversed(result.instances):
        window, mask = _scale_instance(instance, canvas.shape[:2])
        region = canvas[window]
        fill = np.tile(np.array(colors[instance.class_name], np.uint8), (1, region.shape[1], 1))
        fill = np.repeat(fill, region.shape[0], axis=0)
        interior = cv2.erode(mask, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0)
        tinted = cv2.addWeighted(region, 1 - _FILL_OPACITY, fill, _FILL_OPACITY, 0)
        canvas[window] = cv2.copyTo(cv2.copyTo(tinted, interior, fill), mask, region.copy())
    return canvas


def downscale_image(pixels: Pixels, longest_side: int) -> Pixels:
    """Downscale an image so that no side exceeds `longest_side`. A smaller one is returned unchanged."""
    height, width = pixels.shape[:2]
    scale = longest_side / max(height, width)
    if scale >= 1:
        return pixels
    size_wh = max(1, round(width * scale)), max(1, round(height * scale))
    return np.asarray(cv2.resize(pixels, size_wh, interpolation=cv2.INTER_AREA))


def encode_preview_png(result: Result) -> bytes:
    """Encode the result, drawn over its preview or over gray, as PNG."""
    pixels = result.preview
    if pixels is None:
        scale = min(1, 512 / max(result.size_hw))
        pixels = np.full((*(max(1, round(side * scale)) for side in result.size_hw), 3), 64, np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(draw_overlay(pixels, result)).save(buffer, "PNG")
    return buffer.getvalue()


def _scale_instance(instance: Instance, size_hw: Sequence[int]) -> tuple[tuple[slice, slice], Pixels]:
    """Return an instance's window and 0/1 crop on a canvas of `size_hw`. Thin ones stay visible."""
    crop = np.ascontiguousarray(instance.crop).view(np.uint8)
    if tuple(size_hw) == tuple(instance.size_hw):
        return instance.window, crop
    rows, columns = (
        slice(span.start * new // old, -(-span.stop * new // old))
        for span, new, old in zip(instance.window, size_hw, instance.size_hw, strict=True)
    )
    size_wh = columns.stop - columns.start, rows.stop - rows.start
    coverage = cv2.resize(crop * np.uint8(255), size_wh, interpolation=cv2.INTER_AREA)
    return (rows, columns), (coverage >= min(32, coverage.max())).view(np.uint8)
