"""Decode a manually edited mask file to class numbers, using the mask that was written as context."""

import io
from collections import Counter
from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from masklike.core.errors import InputError
from masklike.core.overlay import get_class_color
from masklike.io.decoders import translate_read_errors
from masklike.io.decoders.raw_image import RawImage
from masklike.io.decoders.still import read_still
from masklike.io.read_options import ReadOptions

type ClassMap = NDArray[np.unsignedinteger]

_BLOCK_PIXELS = 1 << 20
_MAX_EXTRA_COLORS = 12  # A file with more colors than this, besides its classes, has soft edges.
_MIN_PAINT_LEVEL = 8  # Lower grays are numbers from a script, not paint.
_MAX_DARK_LEVEL, _MIN_LIGHT_LEVEL = 104, 152
_MAX_COLOR_DISTANCE = 60


def decode_class_map(data: bytes, name: str, written: ClassMap, class_count: int) -> ClassMap:
    """Return the (H, W) class numbers of a mask file, from 1, with 0 for background.

    Transparent and dark pixels are background. Other pixels are class numbers or class colors.

    Raises:
        InputError: The file is unreadable, has another size, or has a value that matches no class.
    """
    with translate_read_errors(f"the edited mask {name}"):
        image = read_still(
            io.BytesIO(data), ReadOptions(max_pixels=max(written.size, ReadOptions.max_pixels))
        )
    if image.size_hw != written.shape:
        raise InputError(f"The mask {name} differs in size from its image. Restore its size, or delete it.")
    counts: Counter[int] = Counter()
    for _, block in _pack_pixels(image):
        counts.update(dict(zip(*(x.tolist() for x in np.unique_counts(block)), strict=True)))
        if len(counts) > 1 << 16:
            raise InputError(f"The mask {name} has the colors of a photo. Restore it, or delete it.")
    keys = np.array(sorted(counts), np.uint32)
    colors = np.stack([keys >> shift & 255 for shift in (0, 8, 16)], axis=1).astype(np.float32)
    # Many values that are all dark are instance numbers, not the edge of a brush.
    is_soft = len(keys) > class_count + _MAX_EXTRA_COLORS and int(colors.max()) > _MAX_DARK_LEVEL
    numbers, is_certain = _classify_colors(colors, class_count, is_soft)

    def apply_table(table: np.ndarray) -> ClassMap:
        class_map = np.empty_like(written)
        for rows, block in _pack_pixels(image):
            class_map[rows] = table[np.searchsorted(keys, block)]
        return class_map

    if image.palette is not None:
        indices = keys >> 24
        is_inverted = class_count == 1 and indices.tolist() == [0, 255] and numbers.tolist() == [1, 0]
        # Fiji can invert or replace a palette and keep the indices. Other editors reorder it.
        if is_inverted and 2 * np.count_nonzero(apply_table(numbers) != written) > written.size:
            return apply_table(1 - numbers)
        if indices.max() <= class_count and (indices == numbers)[is_certain].all():
            return apply_table(indices)
        if not image.palette[0].any():  # Indices beyond the end of a palette are displayed as black.
            is_certain &= (indices == 0) | colors.any(axis=1)
    # A soft edge blends colors in thin bands. A solid region of a blend could be meant either way.
    uncertain = keys[~is_certain]
    if is_soft:
        uncertain = _find_solid_keys(image, uncertain)
    if len(uncertain):
        *color, index = uncertain[:1].view(np.uint8).tolist()
        value = f"index {index}" if index else f"value {color[0] if len(set(color)) == 1 else tuple(color)}"
        values = "white" if class_count == 1 else f"class colors or the numbers 1 to {class_count}"
        raise InputError(
            f"The edited mask {name} is ambiguous: the {value} matches no class. "
            f"Paint objects in {values} and the background in black, or delete the file."
        )
    return apply_table(numbers)


def _classify_colors(colors: np.ndarray, class_count: int, is_soft: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the most likely class number of (N, 3) colors, and whether it is certain."""
    levels, chroma = colors.max(axis=1), np.ptp(colors, axis=1)
    is_dark = (levels <= _MAX_DARK_LEVEL) & (chroma <= _MAX_DARK_LEVEL / 3)
    if class_count == 1:
        numbers, is_certain = (levels > 127).astype(int), is_dark | (levels >= _MIN_LIGHT_LEVEL)
    else:
        legend = np.array([get_class_color(index) for index in range(class_count)], np.float32)
        if not chroma.any():  # Converted to grayscale.
            distances = np.abs(levels[:, None] - legend @ [0.299, 0.587, 0.114])
            is_class = (distances <= 1).sum(axis=1) == 1
            numbers = (distances.argmin(axis=1) + 1) * is_class
        else:
            squared_norms, products = np.square(legend).sum(axis=1), colors @ legend.T
            distances = np.square(colors).sum(axis=1)[:, None] - 2 * products + squared_norms
            is_class = distances.min(axis=1) <= _MAX_COLOR_DISTANCE**2
            # A blend with black keeps its hue, and belongs to the class if it is at least half as bright.
            is_used = np.isin(np.arange(class_count), distances.argmin(axis=1)[is_class])
            by_hue = (products / np.sqrt(squared_norms) * is_used).argmax(axis=1)
            is_bright = products[np.arange(len(colors)), by_hue] >= squared_norms[by_hue] / 2
            numbers = np.where(is_class, distances.argmin(axis=1) + 1, (by_hue + 1) * is_bright)
        is_certain = is_dark | is_class
    if is_soft:
        return numbers, is_certain
    is_number = (chroma == 0) & (levels <= class_count)
    is_unknown_number = (chroma == 0) & (levels < _MIN_PAINT_LEVEL)
    if class_count > 1 and (is_number & (levels > 0)).any():
        is_unknown_number = chroma == 0  # Beside class numbers, no gray is paint.
    return np.where(is_number, levels, numbers).astype(int), is_number | (is_certain & ~is_unknown_number)


def _find_solid_keys(image: RawImage, keys: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Return one of `keys` that fills a 5 x 5 square, or an empty array."""
    for _, block in _pack_pixels(image) if len(keys) else ():
        is_flat = (block[1:, 1:] == block[:-1, 1:]) & (block[1:, 1:] == block[1:, :-1])
        is_flat &= np.isin(block[1:, 1:], keys)
        if is_flat.any():
            kernel = np.ones((4, 4), np.uint8)
            solid = cv2.erode(is_flat.view(np.uint8), kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0)
            if solid.any():
                return np.asarray(block[1:, 1:][solid > 0][:1])
    return keys[:0]


def _pack_pixels(image: RawImage) -> Iterator[tuple[slice, NDArray[np.uint32]]]:
    """Yield blocks of rows as the bytes R, G, B and palette index, composited on black."""
    height, width = image.size_hw
    step = max(16, _BLOCK_PIXELS // width)
    for rows in (slice(top, top + step) for top in range(0, height, step)):
        values = image.values[rows]
        packed = np.zeros((*values.shape[:2], 4), np.uint8)
        if image.palette is None:
            packed[..., :3] = _convert_to_uint8(values)
        else:
            packed[..., :3], packed[..., 3] = image.palette[values[..., 0]], values[..., 0]
        if image.alpha is not None:
            alpha = _convert_to_uint8(image.alpha[rows])
            is_translucent = alpha < 255
            pixels, opacity = packed[is_translucent], alpha[is_translucent, None]
            pixels[:, :3] = pixels[:, :3].astype(np.uint16) * opacity // 255
            pixels[:, 3:] *= opacity > 127
            packed[is_translucent] = pixels
        yield rows, packed.view(np.uint32)[..., 0]


def _convert_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale 16-bit paint and keep small numbers. A value that is neither becomes an ambiguous mid gray."""
    if values.dtype.itemsize == 1:
        return values * np.uint8(255) if values.dtype == bool else values
    is_paint = (values >= 256 * _MIN_PAINT_LEVEL) & (values < 1 << 16)
    is_number = (values >= 0) & (values < 256) & (values % 1 == 0)
    return np.select([is_number, is_paint], [values, values // 256], 128).astype(np.uint8)
