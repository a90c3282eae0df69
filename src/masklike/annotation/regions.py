"""Restrict examples to the rectangle that the user has labeled completely."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from masklike.annotation.geometry import Box
from masklike.core.errors import InputError
from masklike.core.example import Example
from masklike.io.images import DecodedImage, ImageLike, ReadOptions, read_image


def check_region(region: Box | None, size_hw: tuple[int, int]) -> None:
    """Raise `InputError` unless `region` is None or a non-empty box within the image."""
    height, width = size_hw
    if region and not (0 <= region[0] < region[2] <= width and 0 <= region[1] < region[3] <= height):
        raise InputError(f"Region {region} is outside the {width} x {height} image. Reopen the image.")


def crop_image(source: ImageLike, region: Box, read_options: ReadOptions) -> DecodedImage:
    """Return the full-resolution pixels within `region`, with the image's pixel spacing."""
    image, (left, top, right, bottom) = read_image(source, read_options), region
    pixels = image.pixels[top:bottom, left:right].copy()
    return DecodedImage(pixels, (pixels.shape[0], pixels.shape[1]), image.spacing_xy_mm)


def crop_examples(examples: Sequence[Example], region: Box, read_options: ReadOptions) -> list[Example]:
    """Crop the examples of one image to `region`. Drop those whose labels all lie outside it."""
    (left, top, right, bottom), image, cropped = region, None, []
    for example in examples:
        arrays: dict[str, Any] = {
            name: np.asarray(array)[top:bottom, left:right].copy()
            for name in ("mask", "instance_labels")
            if (array := getattr(example, name)) is not None
        }
        if all(array.any() for array in arrays.values()):
            image = image or crop_image(example.image, region, read_options)
            cropped.append(replace(example, image=image, **arrays))
    return cropped
