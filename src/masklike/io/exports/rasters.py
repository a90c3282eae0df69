"""Rasterize a result as class labels, instance labels or an overlay."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from masklike.core.overlay import Pixels, downscale_image, draw_overlay, get_class_color, get_class_hex
from masklike.core.result import Result
from masklike.io.exports.encoders import encode_jpeg, encode_palette, encode_png
from masklike.io.exports.strips import STREAMED_PIXELS, STRIP_HEIGHT, encode_png_strips, encode_tiff_strips
from masklike.io.instance_labels import slice_crop

OVERLAY_SIDE = 1024  # Longest side of a saved overlay: enough to judge a mask, and quick to write.
_TRACK_PALETTE = bytes(3) + b"".join(bytes(get_class_color(index)) for index in range(255))


def encode_mask_png(
    result: Result, colors: Mapping[str, str] | None = None, class_ids: Mapping[str, int] | None = None
) -> bytes:
    """Encode one class as a 0/255 PNG, and several as a palette PNG, or 16-bit if an id exceeds 255.

    `colors` (#rrggbb) and `class_ids` are by class name. The default ids count the classes from 1.
    """
    if len(result.scores) == 1:
        return _encode_label_png(result, [255] * len(result.instances), np.uint8)
    class_ids = class_ids or {name: number for number, name in enumerate(result.scores, 1)}
    values = [class_ids[instance.class_name] for instance in result.instances]
    if (max_id := max(class_ids.values(), default=0)) > 255:
        return _encode_label_png(result, values, np.uint16)
    palette = [bytes(3)] * (max_id + 1)
    for index, name in enumerate(result.scores):
        palette[class_ids[name]] = bytes.fromhex(((colors or {}).get(name) or get_class_hex(index))[1:])
    return _encode_label_png(result, values, np.uint8, b"".join(palette))


def encode_instance_labels(result: Result) -> tuple[str, bytes]:
    """Number the instances from 1 in order. Return the suffix and data of a 16-bit PNG or a 32-bit TIFF."""
    values = range(1, len(result.instances) + 1)
    if len(values) > np.iinfo(np.uint16).max:
        return ".tif", encode_tiff_strips(iterate_label_strips(result, values, np.uint32), result.size_hw)
    return ".png", _encode_label_png(result, values, np.uint16)


def _encode_label_png(result: Result, values: Sequence[int], dtype: type, palette_rgb: bytes = b"") -> bytes:
    if math.prod(result.size_hw) > STREAMED_PIXELS:
        return encode_png_strips(iterate_label_strips(result, values, dtype), result.size_hw, palette_rgb)
    (labels,) = iterate_label_strips(result, values, dtype, result.size_hw[0])
    return encode_palette(labels, palette_rgb) if palette_rgb else encode_png(labels)


def rasterize_tracks(result: Result) -> NDArray[np.unsignedinteger]:
    """Return (H, W) track ids on 0."""
    return rasterize_instances(result, [instance.track_id or 0 for instance in result.instances])


def encode_track_labels(result: Result) -> tuple[str, bytes]:
    """Return the suffix and data of the track ids as a palette PNG, a 16-bit PNG or a 32-bit TIFF."""
    values = [instance.track_id or 0 for instance in result.instances]
    if (max_id := max(values, default=0)) > np.iinfo(np.uint16).max:
        return ".tif", encode_tiff_strips(iterate_label_strips(result, values, np.uint32), result.size_hw)
    if max_id > 255:
        return ".png", _encode_label_png(result, values, np.uint16)
    return ".png", _encode_label_png(result, values, np.uint8, _TRACK_PALETTE)


def get_class_numbers(result: Result) -> list[int]:
    """Return each instance's class number, counted from 1 in the concept's order."""
    values = {name: number for number, name in enumerate(result.scores, 1)}
    return [values[instance.class_name] for instance in result.instances]


def rasterize_instances(result: Result, values: Sequence[int]) -> NDArray[np.unsignedinteger]:
    """Return (H, W) `values` on 0. Smaller instances are on top, so that nested ones stay visible."""
    return next(
        iterate_label_strips(result, values, np.min_scalar_type(max(values, default=0)), result.size_hw[0])
    )


def iterate_label_strips(
    result: Result, values: Sequence[int], dtype: type | np.dtype, strip_height: int = STRIP_HEIGHT
) -> Iterator[NDArray[np.unsignedinteger]]:
    """Yield the rows of `rasterize_instances` in (`strip_height`, W) strips."""
    (height, width), instances = result.size_hw, result.instances
    order = np.array(sorted(range(len(values)), key=lambda index: (-instances[index].area, -index)), int)
    tops, bottoms = (np.array([instances[index].box[side] for index in order]) for side in (1, 3))
    for top in range(0, height, strip_height):
        strip = np.zeros((min(strip_height, height - top), width), dtype)
        for index in order[(tops < top + len(strip)) & (bottoms > top)].tolist():
            instance = instances[index]
            window = slice(max(0, instance.box[1] - top), instance.box[3] - top), instance.window[1]
            np.copyto(
                strip[window], values[index], where=slice_crop(instance, (0, top, width, top + len(strip)))
            )
        yield strip


def encode_overlay_jpeg(
    pixels: Pixels, result: Result, longest_side: int = OVERLAY_SIDE, colors: Mapping[str, str] | None = None
) -> bytes:
    """Encode the overlay as a JPEG without metadata. `pixels` may be downscaled."""
    return encode_jpeg(draw_overlay(downscale_image(pixels, longest_side), result, colors), quality=85)
