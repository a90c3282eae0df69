"""A scan or stack with its geometry, and its slices along one axis."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from masklike.core.errors import InputError, check_choice
from masklike.io.decoders import translate_read_errors
from masklike.io.decoders.raw_image import RawImage
from masklike.io.read_options import SLICE_AXES, ReadOptions, format_option_name
from masklike.io.volumes.buffers import allocate_zeros
from masklike.io.volumes.geometry import PATIENT_PLANES, find_patient_axes, get_plane_name
from masklike.io.volumes.window import compute_volume_window

ARRAY_AXES = "tzyx"
_MIN_THICK_AXIS_RATIO = 1.15


@dataclass(frozen=True, eq=False, kw_only=True)
class Volume:
    """A scan or stack. Its voxels are decoded on first use.

    Attributes:
        path: The file, or the directory of a DICOM series.
        format: The kind of file.
        shape: (T, Z, Y, X) in the file's order. Label arrays have this shape.
        channel_count: The number of values per voxel.
        affine: (4, 4) map from voxel (x, y, z, 1) to RAS millimeters, or None without patient coordinates.
        axis_spacings_mm: The voxel size along x, y and z, each None if the file does not state it.
        time_step_s: The interval between time points, if the file states it.
        options: The options that it was read with.
        header: The format's own metadata, for writers.
        decode: Returns a `RawImage` whose `values` are (T, Z, Y, X, C). Use `values`, which is cached.
        decode_sample: Returns a part of the same to compute windows from, if the format has random access.
    """

    path: Path
    format: Literal["nifti", "nrrd", "tiff", "dicom"]
    shape: tuple[int, int, int, int]
    channel_count: int = 1
    affine: np.ndarray | None = None
    axis_spacings_mm: tuple[float | None, ...] = (None, None, None)
    time_step_s: float | None = None
    options: ReadOptions
    header: Any = field(default=None, repr=False)
    decode: Callable[[], RawImage] = field(repr=False)
    decode_sample: Callable[[], RawImage] | None = field(default=None, repr=False)
    _cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, init=False, repr=False)

    def __post_init__(self) -> None:
        self.options.check_size(*self.shape[2:])
        self.options.check_frame_count(self.shape[0] * self.shape[1])
        if (value_count := math.prod(self.shape) * self.channel_count) > self.options.max_voxels:
            raise InputError(
                f"it has {value_count:,} voxel values, over the limit of {self.options.max_voxels:,}. "
                f"Crop it, or raise {format_option_name('max_voxels')}."
            )

    @property
    def values(self) -> np.ndarray:
        """The read-only (T, Z, Y, X, C) values, after the file's rescaling and before any window."""
        return self._get_cached("voxels", self._decode_voxels).values

    @property
    def spacing_xyz_mm(self) -> tuple[float, float, float] | None:
        """The voxel size, or None unless the file states all three."""
        x_size, y_size, z_size = self.axis_spacings_mm
        return (x_size, y_size, z_size) if x_size and y_size and z_size else None

    @property
    def label_name(self) -> str:
        """The file name of its label volume: its own, or a NIfTI name for DICOM."""
        path = Path(os.path.abspath(self.path))  # noqa: PTH100  # A symlink keeps its own name.
        if self.format != "dicom":
            return path.name
        return f"{path.stem if path.suffix.lower() == '.dcm' else path.name}.nii.gz"

    def create_labels(self, dtype: DTypeLike = np.uint16) -> np.ndarray:
        """Return (T, Z, Y, X) zeros."""
        with translate_read_errors(str(self.path)):
            return allocate_zeros(self.shape, dtype)

    def get_slices(self, axis: str | None = None) -> VolumeSlices:
        """Return the slices along an axis.

        Args:
            axis: "x", "y", "z" or "t" of the file, or "axial", "coronal" or "sagittal". The default is
                `options.axis`, or else the axis of acquisition.

        Raises:
            InputError: `axis` is unknown, or is a patient plane of a file without patient coordinates.
        """
        axis = axis or self.options.axis or ARRAY_AXES[self._find_acquisition_axis()]
        check_choice("axis", axis, SLICE_AXES)
        if axis in PATIENT_PLANES:
            if self.affine is None:
                raise InputError(f"{self.path} has no {axis} plane. Choose x, y, z or t with --axis.")
            axis = ARRAY_AXES[find_patient_axes(self.affine)[0][PATIENT_PLANES.index(axis)]]
        return VolumeSlices(self, axis)

    def get_display_image(self) -> RawImage:
        """Return the windows and other display attributes that all slices share, without values."""
        return self._get_cached("display", self._add_windows)

    def _find_acquisition_axis(self) -> int:
        """Return the array axis with the thickest slices. That of an isotropic scan is the axial one."""
        if self.shape[1] == 1:
            return 0 if self.shape[0] > 1 else 1
        if self.format in ("dicom", "tiff"):
            return 1
        if 1 in self.shape[1:]:
            return self.shape.index(1, 1)
        spacings = (self.spacing_xyz_mm or (1, 1, 1))[::-1]
        if max(spacings) >= _MIN_THICK_AXIS_RATIO * sorted(spacings)[1]:
            return 1 + spacings.index(max(spacings))
        return find_patient_axes(self.affine)[0][0]

    def _get_cached(self, key: str, compute: Callable[[], RawImage]) -> RawImage:
        """Compute a value once for all threads. Cache an error too, or each slice would decode the file."""
        with self._lock:
            if key not in self._cache:
                try:
                    self._cache[key] = compute()
                except InputError as error:
                    self._cache[key] = type(error)(str(error))  # Without the traceback and its arrays.
            cached: RawImage | InputError = self._cache[key]
        if isinstance(cached, InputError):
            raise type(cached)(str(cached))
        return cached

    def _decode_voxels(self) -> RawImage:
        with translate_read_errors(str(self.path)):
            voxels = self.decode()
        voxels.values.flags.writeable = False
        return voxels

    def _add_windows(self) -> RawImage:
        with translate_read_errors(str(self.path)):
            voxels = (
                self.decode_sample()
                if self.decode_sample
                else self._get_cached("voxels", self._decode_voxels)
            )
        display = replace(voxels, values=np.empty((0, 0, self.channel_count), voxels.values.dtype))
        is_scan = self.format != "tiff" and (voxels.is_multichannel or self.channel_count == 1)
        if voxels.window or (voxels.values.dtype in (np.uint8, bool) and not is_scan):
            return display
        # In patient orientation, the sample does not depend on the order in which the file stores voxels.
        axes, steps = find_patient_axes(self.affine)
        values = voxels.values.transpose(0, *axes, 4)[:, :: steps[0], :: steps[1], :: steps[2]]
        if not voxels.is_multichannel:
            return replace(display, window=compute_volume_window(values, is_scan=is_scan))
        channels = np.split(values, self.channel_count, axis=4)
        windows = tuple(compute_volume_window(channel, is_scan=is_scan) for channel in channels)
        return replace(display, channel_windows=windows)


@dataclass(frozen=True)
class VolumeSlice:
    """A reference to one slice, which every function that takes an image accepts."""

    slices: VolumeSlices
    index: int

    def read_raw_image(self, options: ReadOptions) -> RawImage:
        """Return the original values with the volume's windows, or with `options.intensity_range`."""
        display = self.slices.volume.get_display_image()
        if options.intensity_range and (display.window or display.channel_windows):
            display = replace(display, window=options.intensity_range, channel_windows=None)
        values = self.slices.read_values(self.index)
        options.check_size(*values.shape[:2])
        return replace(display, values=values, spacing_xy_mm=self.slices.spacing_xy_mm)


class VolumeSlices(Sequence[VolumeSlice]):
    """The slices of a volume along one axis, in the file's order, for each time point in turn.

    Slices of a scan are transposed and flipped to the radiological convention, so that they do not depend on
    how the file stores them. The images of a DICOM series stay as they are.

    Attributes:
        volume: The volume.
        axis: "x", "y", "z" or "t".
    """

    def __init__(self, volume: Volume, axis: str) -> None:
        self.volume, self.axis = volume, axis
        self._array_axis = ARRAY_AXES.index(axis)
        self._spatial_axis = self._array_axis or 1
        is_stored_plane = volume.format == "dicom" and self._spatial_axis == 1
        axes, steps = find_patient_axes(None if is_stored_plane else volume.affine)
        (self._row_axis, self._row_step), (self._column_axis, self._column_step) = (
            pair for pair in zip(axes, steps, strict=True) if pair[0] != self._spatial_axis
        )

    def __len__(self) -> int:
        return self.volume.shape[0] * self.volume.shape[self._spatial_axis]

    @overload
    def __getitem__(self, index: int) -> VolumeSlice: ...
    @overload
    def __getitem__(self, index: slice) -> list[VolumeSlice]: ...
    def __getitem__(self, index: int | slice) -> VolumeSlice | list[VolumeSlice]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [VolumeSlice(self, each) for each in selected]
        return VolumeSlice(self, selected)

    @property
    def plane(self) -> str | None:
        """The nearest of "axial", "coronal" and "sagittal". None along time or without an affine."""
        if self.volume.affine is None or not self._array_axis:
            return None
        return get_plane_name(self.volume.affine, self._array_axis)

    @property
    def size_hw(self) -> tuple[int, int]:
        """The height and width of each slice."""
        return self.volume.shape[self._row_axis], self.volume.shape[self._column_axis]

    @property
    def spacing_xy_mm(self) -> tuple[float, float] | None:
        """The width and height of a slice's pixel, if the file states them."""
        width, height = (self._get_spacing(axis) for axis in (self._column_axis, self._row_axis))
        return (width, height) if width and height else None

    @property
    def step_mm(self) -> float | None:
        """The distance between consecutive slices. None if it is unknown, or along time."""
        return self._get_spacing(self._array_axis) if self._array_axis else None

    @property
    def runs(self) -> list[range]:
        """The ranges of consecutive slices: one per time point, or one per z if the axis is time."""
        length = self.volume.shape[self._array_axis]
        return [range(start, start + length) for start in range(0, len(self), length)]

    def get_position(self, index: int) -> tuple[int, int]:
        """Return a slice's time index, and its index along the axis (along z if the axis is time)."""
        run_index, offset = divmod(range(len(self))[index], self.volume.shape[self._array_axis])
        return (run_index, offset) if self._array_axis else (offset, run_index)

    def select(self, array: np.ndarray, index: int) -> np.ndarray:
        """Return the (H, W, ...) view, not a copy, of a (T, Z, Y, X, ...) array that matches a slice."""
        if array.shape[:4] != self.volume.shape:
            raise InputError(f"The array has shape {array.shape}; expected (T, Z, Y, X) {self.volume.shape}.")
        ordered = np.moveaxis(array, (self._spatial_axis, self._row_axis, self._column_axis), (1, 2, 3))
        view: np.ndarray = ordered[self.get_position(index)]
        return view[:: self._row_step, :: self._column_step]

    def read_values(self, index: int) -> np.ndarray:
        """Return a slice's (H, W, C) original values."""
        return np.array(self.select(self.volume.values, index), order="C")

    def get_voxel(self, index: int, x: float, y: float) -> tuple[float, float, float]:
        """Return the (x, y, z) voxel coordinates of a slice's pixel. Pixel centers are integers."""
        height, width = self.size_hw
        coordinates = {
            self._spatial_axis: float(self.get_position(index)[1]),
            self._row_axis: y if self._row_step > 0 else height - 1 - y,
            self._column_axis: x if self._column_step > 0 else width - 1 - x,
        }
        return coordinates[3], coordinates[2], coordinates[1]

    def _get_spacing(self, array_axis: int) -> float | None:
        return self.volume.axis_spacings_mm[3 - array_axis]
