"""Relate a query's pixel size to the references', from metadata or from the user."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from masklike.core.errors import InputError
from masklike.methods.base import Reference, State
from masklike.methods.default.pixel_head.geometry import get_instance_labels
from masklike.methods.encoded_image import EncodedImage
from masklike.ops.labels import measure_areas

MAX_METADATA_RATIO = 32  # Pixel sizes that differ more are taken to be in different units.
MAX_EXPLICIT_RATIO = 256  # The same for a pixel size from the user, which is then refused.


def measure_physical_sizes(references: Sequence[Reference]) -> State:
    """Return the median pixel size in millimeters (0 if unknown), and the median instance diameter."""
    positives = [reference for reference in references if reference.box]
    areas = [np.median(measure_areas(get_instance_labels(reference))) for reference in positives]
    return {
        "pixel_size": _measure_pixel_size(positives),
        "object_diameter": torch.tensor(2 * math.sqrt(np.median(areas) / math.pi)),
    }


def measure_image_sizes(references: Sequence[Reference]) -> State:
    """Return the median pixel size in millimeters (0 if unknown), and the median mean side in pixels."""
    sides = [math.sqrt(math.prod(reference.image.size_hw)) for reference in references]
    return {
        "pixel_size": _measure_pixel_size(references),
        "image_side": torch.tensor(float(np.median(sides))),
    }


def _measure_pixel_size(references: Sequence[Reference]) -> torch.Tensor:
    pixel_sizes = [reference.image.pixel_size for reference in references if reference.image.pixel_size]
    return torch.tensor(float(np.median(pixel_sizes or [0])))


def get_magnification(image: EncodedImage, state: State) -> float | None:
    """Return an object's size in the query over its size in the references, in pixels, or None if unknown."""
    if image.object_size:
        size_key = (
            "object_width" if state.get("is_thin") or "object_diameter" not in state else "object_diameter"
        )
        return image.object_size / float(state[size_key])
    reference_pixel_size = float(state.get("pixel_size", 0))
    if not (image.pixel_size and reference_pixel_size):
        return None
    ratio = reference_pixel_size / image.pixel_size
    if image.is_pixel_size_explicit and not 1 / MAX_EXPLICIT_RATIO < ratio < MAX_EXPLICIT_RATIO:
        raise InputError(
            f"pixel_size is {image.pixel_size:g} mm, and the examples' is {reference_pixel_size:g} mm. "
            "Give it in millimeters, or give object_size too."
        )
    return (
        ratio if image.is_pixel_size_explicit or 1 / MAX_METADATA_RATIO < ratio < MAX_METADATA_RATIO else None
    )
