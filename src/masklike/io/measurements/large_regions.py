"""Measure an object that spans a large raster, for which scikit-image needs about 30 bytes per pixel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

STRIP_PIXELS = 4_000_000  # A larger crop is measured in strips.
_PERIMETER_HALO = 4  # The rows that a boundary pixel's weight depends on.


class RegionProperties(NamedTuple):
    """The attributes of scikit-image's region properties that the tables use."""

    centroid: tuple[float, float]
    perimeter: float
    axis_major_length: float
    axis_minor_length: float


def iterate_strips(crop: np.ndarray) -> Iterator[slice]:
    """Yield the rows of an (h, w) mask in strips of about `STRIP_PIXELS`."""
    height = max(_PERIMETER_HALO, STRIP_PIXELS // crop.shape[1])
    return (slice(top, min(top + height, len(crop))) for top in range(0, len(crop), height))


def measure_large_region(crop: np.ndarray, pixel_height: float) -> RegionProperties:
    """Return what `regionprops` does for an (h, w) bool mask whose pixels are 1 wide."""
    import cv2
    from skimage.measure import perimeter

    moments = cv2.moments(np.ascontiguousarray(crop).view(np.uint8))
    area, product = moments["m00"], moments["mu11"] * pixel_height
    covariance = np.array([[moments["mu20"], product], [product, moments["mu02"] * pixel_height**2]]) / area
    minor, major = (4 * math.sqrt(max(0, value)) for value in np.linalg.eigvalsh(covariance))
    # Each cut adds the same false boundary to the strips as to their overlap, so subtracting that is exact.
    length = sum(
        perimeter(crop[rows.start : rows.stop + _PERIMETER_HALO])
        - (perimeter(crop[rows.stop : rows.stop + _PERIMETER_HALO]) if rows.stop < len(crop) else 0)
        for rows in iterate_strips(crop)
    )
    return RegionProperties(
        (moments["m01"] / area * pixel_height, moments["m10"] / area), length, major, minor
    )
