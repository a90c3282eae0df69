"""The position of a sequence's pixels in the volume that they are slices of."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class SliceGeometry:
    """Linear maps from the (column, row, slice) index of a pixel's center.

    Attributes:
        to_mm: (3, 3) map of an index offset to an offset in millimeters, or None if the spacing is unknown.
        to_voxel: (4, 4) homogeneous map to the (x, y, z) voxel index in the file.
        affine: (4, 4) homogeneous map from that voxel index to RAS millimeters, or None if there is none.
    """

    to_mm: np.ndarray | None
    to_voxel: np.ndarray = field(default_factory=lambda: np.eye(4))
    affine: np.ndarray | None = None
