"""Read the labels of a keyframe, whose values identify objects across frames."""

import os
from dataclasses import replace

import numpy as np
from PIL import Image

from masklike.io.imagej_rois import is_roi_file
from masklike.io.images import ReadOptions, read_raw_image
from masklike.io.masks import MaskLike, is_binary_drawing, read_instance_labels, read_mask


def read_keyframe_labels(
    source: MaskLike, size_hw: tuple[int, int], options: ReadOptions = ReadOptions()
) -> np.ndarray:
    """Read labels as `read_instance_labels` does, but keep each object's value.

    Args:
        source: An (H, W) array of integers or booleans, a PIL image, or the path of a label image.
        size_hw: The height and width of the frames.
        options: The size limits.

    Returns:
        (H, W) integers: 0 for background, and otherwise the gray value, the palette index, or the color as
        0xRRGGBB. ImageJ ROIs are numbered from 1. A lossy or soft-edged mask is one object, 255.

    Raises:
        InputError: The labels are unreadable, negative or not integers, or differ from `size_hw`.
    """
    options = replace(options, channel=None, page=None)
    if not isinstance(source, str | os.PathLike | Image.Image):
        values = np.asarray(source)
        is_integral = (
            values.dtype.kind == "f" and np.isfinite(values).all() and (values == values.round()).all()
        )
        values = values.astype(np.int64) if is_integral or values.dtype == bool else values
        read_instance_labels(values, size_hw, options)  # Validates.
        return values
    if not is_roi_file(source) and is_binary_drawing(source, options):
        return read_mask(source, size_hw, options) * np.uint8(255)
    objects = read_instance_labels(source, size_hw, options)
    if is_roi_file(source):
        return objects
    values = np.where(objects[..., None] > 0, read_raw_image(source, options).values, 0).astype(np.int64)
    is_gray = (values == values[..., :1]).all()
    ids = values[..., 0] if is_gray else values[..., :3] @ (1 << 16, 1 << 8, 1)
    return np.where((objects > 0) & (ids == 0), ids.max() + 1, ids)  # Black on a transparent background.
