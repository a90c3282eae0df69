"""The instances and scores of one image."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from masklike.core.errors import check_choice


@dataclass(frozen=True, eq=False)
class Instance:
    """One object. Its mask is stored cropped to its box, to save memory.

    Attributes:
        class_name: Its class.
        score: The confidence, from 0 to 1.
        box: (left, top, right, bottom) in pixels; right and bottom are exclusive.
        crop: (bottom - top, right - left) bool: the mask inside the box.
        size_hw: The whole image's height and width.
        track_id: The object's identity across the frames of a sequence; None in a single image.
    """

    class_name: str
    score: float
    box: tuple[int, int, int, int]
    crop: NDArray[np.bool_] = field(repr=False)
    size_hw: tuple[int, int] = field(repr=False)
    track_id: int | None = None

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_], class_name: str, score: float) -> Instance:
        """Create an instance from an (H, W) mask that has at least one pixel."""
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        left, top, right, bottom = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
        crop = mask[top:bottom, left:right].copy()
        return cls(class_name, score, (left, top, right, bottom), crop, (mask.shape[0], mask.shape[1]))

    @property
    def window(self) -> tuple[slice, slice]:
        """The box as an index into an (H, W) array."""
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """(H, W) bool on the image's pixel grid."""
        return _union_masks([self], self.size_hw)

    @property
    def area(self) -> int:
        """The number of pixels."""
        return int(np.count_nonzero(self.crop))


@dataclass(frozen=True, eq=False)
class Result:
    """The segmentation of one image. If no class is present, it has no instances.

    Attributes:
        size_hw: The upright image's height and width.
        scores: The presence score of each class, from 0 to 1, in the concept's order.
        instances: The separate objects, by descending score. Those of one class never overlap.
        preview: A small (h, w, 3) uint8 copy of the image, for showing the result in a notebook.
    """

    size_hw: tuple[int, int]
    scores: Mapping[str, float]
    instances: tuple[Instance, ...]
    preview: NDArray[np.uint8] | None = field(default=None, repr=False)

    @property
    def score(self) -> float:
        """The highest presence score of any class, from 0 to 1."""
        return max(self.scores.values())

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """(H, W) bool: the union of all instances."""
        return _union_masks(self.instances, self.size_hw)

    def mask_of(self, class_name: str) -> NDArray[np.bool_]:
        """Return the (H, W) bool union of one class's instances. An unknown name raises `MasklikeError`."""
        return _union_masks(self.instances_of(class_name), self.size_hw)

    def instances_of(self, class_name: str) -> tuple[Instance, ...]:
        """Return one class's instances, best first. An unknown name raises `MasklikeError`."""
        check_choice("class", class_name, self.scores)
        return tuple(instance for instance in self.instances if instance.class_name == class_name)

    def _repr_png_(self) -> bytes:
        from masklike.core.overlay import encode_preview_png  # Imports OpenCV.

        return encode_preview_png(self)


def _union_masks(instances: Iterable[Instance], size_hw: tuple[int, int]) -> NDArray[np.bool_]:
    mask = np.zeros(size_hw, dtype=bool)
    for instance in instances:
        mask[instance.window] |= instance.crop
    return mask
