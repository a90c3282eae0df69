"""Map a raster's pixels to its coordinate system, and measure them on the ground."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from masklike.core.errors import InputError
from masklike.io.geo.gdal import import_rasterio, transform_points

WGS84 = "EPSG:4326"
_WGS84_RADIUS_M, _WGS84_ECCENTRICITY_SQUARED = 6_378_137.0, 0.00669437999014
_MAX_PROJECTION_ERROR = 0.01  # In area. Within it, a projection's own unit is taken as ground distance.
_MAX_AREA_VARIATION = 0.05  # Between the center and the corners. Beyond it, no single pixel size is right.


@dataclass(frozen=True)
class Georeference:
    """The position of a raster in the world.

    Attributes:
        transform: GDAL's affine (a, b, c, d, e, f): x = a * column + b * row + c, and y likewise.
        crs_wkt: The coordinate system, or "" if the file states none.
        crs_name: Its authority code, such as "EPSG:32616", or "" if it has none.
        unit: The unit of its coordinates, such as "metre" or "degree", or "".
    """

    transform: tuple[float, ...]
    crs_wkt: str = ""
    crs_name: str = ""
    unit: str = ""

    @classmethod
    def from_dataset(cls, dataset: Any) -> Georeference | None:
        """Return a rasterio dataset's georeference, or None if it has no usable affine transform."""
        transform, crs = dataset.transform, dataset.crs
        if transform.is_identity or not 0 < abs(transform.determinant) < math.inf:
            return None
        if not crs:
            return cls(tuple(transform)[:6])
        return cls(
            tuple(transform)[:6], crs.to_wkt(), ":".join(crs.to_authority() or ()), crs.units_factor[0]
        )

    @property
    def matrix(self) -> np.ndarray:
        """`transform` as (2, 3)."""
        return np.reshape(self.transform, (2, 3))

    def to_world(self, points_xy: np.ndarray) -> np.ndarray:
        """Convert (N, 2) pixel coordinates, in which the first pixel spans 0 to 1, to world coordinates."""
        return np.asarray(points_xy @ self.matrix[:, :2].T + self.matrix[:, 2])

    def to_pixels(self, points_xy: np.ndarray) -> np.ndarray:
        """Invert `to_world`."""
        return np.asarray((points_xy - self.matrix[:, 2]) @ np.linalg.inv(self.matrix[:, :2]).T)

    def scale_pixels(self, factors_xy: tuple[float, float]) -> Georeference:
        """Return the georeference of the same area with pixels that are larger by `factors_xy`."""
        return replace(self, transform=tuple((self.matrix * (*factors_xy, 1)).ravel().tolist()))

    def measure_spacing(self, size_hw: tuple[int, int]) -> tuple[float, float] | None:
        """Return a pixel's ground width and height in millimeters, or None if unknown or not uniform.

        Degrees, and projections that distort areas such as Web Mercator, are measured at the center.
        """
        if not self.crs_wkt:
            return None
        crs = import_rasterio().crs.CRS.from_wkt(self.crs_wkt)
        steps = None if crs.is_geographic else self.matrix[:, :2].T * crs.units_factor[1]
        if (ground_steps := self._measure_ground_steps(size_hw)) is not None:
            areas = np.abs(np.linalg.det(ground_steps))
            if steps is None or np.abs(areas / abs(np.linalg.det(steps)) - 1).max() > _MAX_PROJECTION_ERROR:
                steps = ground_steps[0] if np.abs(areas / areas[0] - 1).max() <= _MAX_AREA_VARIATION else None
        if steps is None:
            return None
        lengths = np.hypot(*steps.T)
        # Scale a sheared pixel's sides so that their product is its area.
        width, height = 1000 * lengths * math.sqrt(abs(np.linalg.det(steps)) / lengths.prod())
        return float(f"{width:.12g}"), float(f"{height:.12g}")

    def _measure_ground_steps(self, size_hw: tuple[int, int]) -> np.ndarray | None:
        """Return (5, 2, 2) meters east and north per column and per row, at the center and the corners."""
        positions = np.array([(0.5, 0.5), (0, 0), (0, 1), (1, 0), (1, 1)]) * np.subtract(size_hw[::-1], 1)
        points = (positions[:, None] + [(0, 0), (1, 0), (0, 1)]).reshape(-1, 2)
        try:
            angles = np.radians(transform_points(self.crs_wkt, WGS84, self.to_world(points))).reshape(5, 3, 2)
        except InputError:  # A local coordinate system, or another planet.
            return None
        if not np.isfinite(angles).all():
            return None
        latitudes = angles[:, :1, 1]
        scale = 1 - _WGS84_ECCENTRICITY_SQUARED * np.sin(latitudes) ** 2
        radii = np.stack([np.cos(latitudes), (1 - _WGS84_ECCENTRICITY_SQUARED) / scale], axis=2)
        differences = (angles[:, 1:] - angles[:, :1] + np.pi) % (2 * np.pi) - np.pi
        return np.asarray(differences * radii * _WGS84_RADIUS_M / np.sqrt(scale)[..., None])
