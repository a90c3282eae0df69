"""Measure a 3D object from its cross sections, one slice at a time."""

import warnings

import numpy as np
from skimage.measure import marching_cubes, mesh_surface_area, moments

from masklike.core.result import Instance
from masklike.io.measurements.channels import ChannelStatistics
from masklike.io.measurements.objects import ChannelValues
from masklike.io.measurements.shapes import count_convex_pixels, find_hull_vertices
from masklike.io.measurements.units import Row, convert_units, round_significant
from masklike.io.slice_geometry import SliceGeometry

_UNITS = ("mm", "um")
_AXIS_NAMES = ("minor_axis", "middle_axis", "major_axis")


class VolumeObject:
    """The running sums of one object. Points are (column, row, slice) indices of voxel centers."""

    def __init__(self, geometry: SliceGeometry) -> None:
        self._geometry = geometry
        self._to_mm = np.eye(3) if geometry.to_mm is None else geometry.to_mm
        self._moments = np.zeros((4, 4))  # The sum of the outer products of (column, row, slice, 1).
        self._hull_points: list[np.ndarray] = []
        self._surface_area = 0.0
        self._previous: tuple[int, Instance] | None = None
        self._statistics = ChannelStatistics()

    def add_section(self, slice_index: int, instance: Instance, values: ChannelValues | None) -> None:
        """Add the object's cross section in a slice after the previous one, with that slice's values."""
        left, top = instance.box[:2]
        sums = moments(instance.crop.astype(np.uint8).T, order=2)  # sums[i, j] adds x ** i * y ** j.
        powers = np.array([(1, 0), (0, 1), (0, 0)])
        local_moments = sums[tuple(np.moveaxis(powers[:, None] + powers, 2, 0))]
        to_point = np.array([[1, 0, left], [0, 1, top], [0, 0, slice_index], [0, 0, 1]])
        self._moments += to_point @ local_moments @ to_point.T
        vertices = find_hull_vertices(instance.crop)
        self._hull_points.append(np.pad(vertices, ((0, 0), (0, 1)), constant_values=1) @ to_point[:3].T)
        if values is not None:
            self._statistics.add_samples(values[instance.window][instance.crop])
        adjacent = None
        if self._previous and self._previous[0] == slice_index - 1:
            adjacent = self._previous[1]
        elif self._previous:
            self._surface_area += self._compute_slab_area(self._previous[1], None)
        self._surface_area += self._compute_slab_area(adjacent, instance)
        self._previous = slice_index, instance

    def to_row(self) -> Row:
        """Return the cells of `objects_3d.csv`. Physical sizes are None if the spacing is unknown."""
        assert self._previous is not None
        geometry, voxel_count = self._geometry, round(self._moments[3, 3])
        centroid = self._moments[3] / voxel_count
        covariance = (self._moments / voxel_count - np.outer(centroid, centroid))[:3, :3]
        # The full axes of the ellipsoid with the same second moments, as scikit-image defines them.
        axes = np.sqrt(20 * np.linalg.eigvalsh(self._to_mm @ covariance @ self._to_mm.T).clip(0))
        points = np.concatenate(self._hull_points)
        voxel = geometry.to_voxel @ centroid
        world = [None] * 3 if geometry.affine is None else (geometry.affine @ voxel)[:3].round(4).tolist()
        volume = voxel_count * abs(np.linalg.det(self._to_mm))
        surface_area = self._surface_area + self._compute_slab_area(self._previous[1], None)
        sizes: Row = {
            "volume_ml": round_significant(volume / 1000),
            **convert_units("volume", volume, 3, _UNITS),
        }
        sizes |= convert_units("surface", surface_area, 2, _UNITS)
        for name, length in zip(_AXIS_NAMES, axes, strict=True):
            sizes |= convert_units(name, length, units=_UNITS)
        return {
            "class": self._previous[1].class_name,
            "track_id": self._previous[1].track_id,
            "first_slice": int(points[0, 2]),
            "last_slice": int(points[-1, 2]),
            "voxels": voxel_count,
            **{f"voxel_{axis}": round(float(voxel[index]), 3) for index, axis in enumerate("xyz")},
            **{f"world_{axis}_mm": value for axis, value in zip("xyz", world, strict=True)},
            **(dict.fromkeys(sizes) if geometry.to_mm is None else sizes),
            "solidity": round_significant(voxel_count / count_convex_pixels(points)),
            **self._statistics.to_row(),
        }

    def _compute_slab_area(self, lower: Instance | None, upper: Instance | None) -> float:
        """Return the area of the marching cubes surface between two adjacent slices."""
        sections = {index: each for index, each in enumerate((lower, upper)) if each is not None}
        boxes = np.array([section.box for section in sections.values()])
        origin = boxes[:, :2].min(axis=0) - 1
        slab = np.zeros((*(boxes[:, 2:].max(axis=0) + 1 - origin), 2), np.float32)
        for (index, section), box in zip(sections.items(), boxes - np.tile(origin, 2), strict=True):
            slab[box[0] : box[2], box[1] : box[3], index] = section.crop.T
        with warnings.catch_warnings():  # scikit-image 0.26 builds its tables with a deprecated NumPy call.
            warnings.filterwarnings("ignore", "Setting the shape", DeprecationWarning)
            vertices, faces, _, _ = marching_cubes(slab, 0.5)
        return float(mesh_surface_area(vertices @ self._to_mm.T, faces))
