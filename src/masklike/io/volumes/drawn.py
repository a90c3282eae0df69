"""Find the slices of a label volume that are drawn, and the axis along which they were drawn."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.volumes.volume import Volume, VolumeSlices

_SPATIAL_AXES = "zyx"
_MIN_SHEET_VOXELS, _MIN_SHEET_FRACTION = 12, 0.6
_MIN_AXIS_FRACTION = 0.02
_MAX_SLAB_THICKNESS = 5


class DrawnSlices(Mapping[int, np.ndarray]):
    """The (H, W) labels of each drawn slice, by its index in `slices`. Other slices are unlabeled.

    Attributes:
        slices: The volume's slices along the axis on which the labels were drawn.
    """

    def __init__(self, slices: VolumeSlices, labels: np.ndarray, indices: Sequence[int]) -> None:
        self.slices, self._labels, self._indices = slices, labels, dict.fromkeys(indices)

    def __getitem__(self, index: int) -> np.ndarray:
        if index not in self._indices:
            raise KeyError(index)
        return np.array(self.slices.select(self._labels, index), order="C")

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


@dataclass(frozen=True)
class _AxisProfile:
    """Counts of labeled voxels for the (T, N) slices along one axis."""

    labeled: np.ndarray
    run_starts: np.ndarray  # Those whose predecessor along the axis is unlabeled.
    in_sheet: np.ndarray  # Those with labeled neighbors along both other axes, and none along this one.

    @property
    def thickness(self) -> float:
        """The mean length of a run of labeled voxels."""
        return float(self.labeled.sum() / self.run_starts.sum())

    @property
    def is_sheet(self) -> np.ndarray:
        """Whether each slice holds an area that is one voxel thick, as drawing on one slice leaves."""
        return self.in_sheet >= np.maximum(_MIN_SHEET_VOXELS, _MIN_SHEET_FRACTION * self.labeled)

    @property
    def has_sheets(self) -> bool:
        """Whether such slices hold more than a stray fragment of the labels."""
        return bool(self.in_sheet[self.is_sheet].sum() >= _MIN_AXIS_FRACTION * self.labeled.sum())


def find_drawn_slices(labels: np.ndarray, volume: Volume, axis: str | None = None) -> DrawnSlices:
    """Return the slices that hold any label.

    Args:
        labels: (T, Z, Y, X) integers, as `read_label_volume` returns.
        volume: The volume that they label.
        axis: As in `Volume.get_slices`. By default it is `volume.options.axis`, or else the axis along which
            the labels are thin. For a fully labeled volume, that is the axis of acquisition.

    Raises:
        InputError: Nothing is drawn, or not along `axis`, or along several axes while `axis` is not given.
    """
    slices, is_axis_given = volume.get_slices(axis), bool(axis or volume.options.axis)
    is_drawn = np.array([slices.select(labels, index).any() for index in range(len(slices))])
    if not is_drawn.any():
        raise InputError(f"The label volume of {volume.path} is empty. Draw at least one slice.")
    if slices.axis != "t":
        profiles = _compute_profiles(labels)
        sheet_axes = [name for name, profile in profiles.items() if profile.has_sheets]
        drawn_along = f"The labels of {volume.path} are drawn on slices along {' and '.join(sheet_axes)}"
        if not is_axis_given:
            if len(sheet_axes) > 1:
                raise InputError(f"{drawn_along}. Choose the slices to use with --axis.")
            slices = volume.get_slices(
                sheet_axes[0] if sheet_axes else _find_thin_axis(profiles, slices.axis)
            )
        elif sheet_axes and slices.axis not in sheet_axes:
            raise InputError(f"{drawn_along}, but --axis selects {slices.axis}. Omit --axis.")
        if len(sheet_axes) > 1:
            warnings.warn(f"{drawn_along}. Only those along {slices.axis} are used.", MasklikeWarning, 2)
        is_drawn = profiles[slices.axis].is_sheet if len(sheet_axes) > 1 else profiles[slices.axis].labeled
    return DrawnSlices(slices, labels, np.flatnonzero(is_drawn).tolist())


def _find_thin_axis(profiles: Mapping[str, _AxisProfile], default_axis: str) -> str:
    """Return the axis along which a few adjacent or small slices were drawn, or else `default_axis`."""
    axis = min(
        profiles, key=lambda name: (profiles[name].thickness, np.count_nonzero(profiles[name].labeled))
    )
    thin, default = profiles[axis], profiles[default_axis]
    is_slab = thin.thickness <= min(_MAX_SLAB_THICKNESS, default.thickness / 2)
    is_sparse = 2 * np.count_nonzero(thin.labeled) <= np.count_nonzero(default.labeled)
    return axis if (is_slab and is_sparse) or thin.thickness == 1 < default.thickness else default_axis


def _compute_profiles(labels: np.ndarray) -> dict[str, _AxisProfile]:
    """Count labeled voxels along z, y and x, holding three planes at a time."""
    time_count, z_count, *size_hw = labels.shape
    counts = [np.zeros((3, time_count, size), np.int64) for size in labels.shape[1:]]
    for time_index, z_index in np.ndindex(time_count, z_count):
        if not labels[time_index, z_index].any():
            continue
        block = np.zeros((3, size_hw[0] + 2, size_hw[1] + 2), bool)
        for offset in range(max(0, 1 - z_index), min(3, z_count + 1 - z_index)):
            block[offset, 1:-1, 1:-1] = labels[time_index, z_index + offset - 1] != 0
        plane = block[1, 1:-1, 1:-1]
        before = block[0, 1:-1, 1:-1], block[1, :-2, 1:-1], block[1, 1:-1, :-2]
        after = block[2, 1:-1, 1:-1], block[1, 2:, 1:-1], block[1, 1:-1, 2:]
        has_neighbor = [first | second for first, second in zip(before, after, strict=True)]
        for axis in range(3):
            in_sheet = plane & ~has_neighbor[axis] & has_neighbor[axis - 1] & has_neighbor[axis - 2]
            masks = np.stack([plane, plane & ~before[axis], in_sheet])
            if axis:
                counts[axis][:, time_index] += np.count_nonzero(masks, axis=3 - axis)
            else:
                counts[0][:, time_index, z_index] = [np.count_nonzero(mask) for mask in masks]
    return {name: _AxisProfile(*axis_counts) for name, axis_counts in zip(_SPATIAL_AXES, counts, strict=True)}
