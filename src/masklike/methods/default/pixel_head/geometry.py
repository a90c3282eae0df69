"""Measure the labeled structures, and derive the working scale from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from masklike.methods.base import Reference, State
from masklike.ops.labels import Labels, label_regions, measure_areas, measure_width

INSTANCE_WIDTH_RANGE, LINE_WIDTH = (16, 32), 8  # In working pixels.
MIN_ELONGATION = 10  # The area of a thin structure over its squared width.
MAX_LINE_PATCHES, MAX_INSTANCE_PATCHES = 2, 5  # Wider structures are resolved by the patch grid.
MAX_THICK_FRACTION = 0.3  # Of the foreground of a thin structure.
MAX_WINDOW_SIDE = 640  # In working pixels.


@dataclass(frozen=True)
class Geometry:
    """The size and kind of the labeled structures. Lengths are in the references' pixels."""

    width: float
    is_thin: bool
    image_side: float  # The geometric mean of a reference's sides.

    @classmethod
    def from_state(cls, state: State) -> Geometry:
        return cls(float(state["object_width"]), bool(state["is_thin"]), float(state["image_side"]))

    def to_state(self) -> State:
        values = {"object_width": self.width, "is_thin": self.is_thin, "image_side": self.image_side}
        return {key: torch.tensor(value) for key, value in values.items()}

    @property
    def working_scale(self) -> float:
        if self.is_thin:
            return min(1, math.sqrt(LINE_WIDTH / self.width))
        return min(3, float(np.clip(self.width, *INSTANCE_WIDTH_RANGE)) / self.width)

    @property
    def window_side(self) -> float:
        return min(self.image_side, MAX_WINDOW_SIDE / self.working_scale)

    def measure_width_in_patches(self, grid_side: int) -> float:
        return self.width * grid_side / self.image_side

    def is_finer_than_patches(self, grid_side: int) -> bool:
        """Return whether the structures are narrow enough for the pixel path to be worth validating."""
        max_width = MAX_LINE_PATCHES if self.is_thin else MAX_INSTANCE_PATCHES
        return self.measure_width_in_patches(grid_side) < max_width


def has_thick_parts(references: Sequence[Reference], grid_side: int) -> bool:
    """Return whether much of a typical reference's foreground is wider than a patch, as in land cover."""
    fractions = []
    for reference in references:
        mask = reference.mask.numpy()
        radius = math.sqrt(mask.size) / grid_side / 2
        is_core = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 3) > radius
        is_thick = cv2.distanceTransform((~is_core).view(np.uint8), cv2.DIST_L2, 3) <= radius
        fractions.append(is_thick[mask].mean())
    return bool(np.median(fractions) > MAX_THICK_FRACTION)


def get_instance_labels(reference: Reference) -> Labels:
    """Return the reference's instance labels or, without any, the connected regions of its mask."""
    return (
        label_regions(reference.mask.numpy())
        if reference.instance_labels is None
        else reference.instance_labels.numpy()
    )


def measure_geometry(references: Sequence[Reference]) -> Geometry:
    """Return the medians over the positive references."""
    rows = []
    for reference in references:
        labels = get_instance_labels(reference)
        width, areas = measure_width(labels), measure_areas(labels)
        mean_area = (areas.astype(float) ** 2).sum() / areas.sum()  # Of the instance under a random pixel.
        rows.append((width, mean_area / width**2, math.sqrt(labels.size)))
    width, elongation, image_side = np.median(rows, axis=0).tolist()
    return Geometry(width, elongation > MIN_ELONGATION, image_side)
