"""Read a label volume onto the grid of the volume that it labels."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from masklike.core.errors import InputError
from masklike.io.decoders import translate_read_errors
from masklike.io.read_options import ReadOptions
from masklike.io.volumes.dicom_seg_reader import read_dicom_seg, read_segment_names
from masklike.io.volumes.formats import read_volume
from masklike.io.volumes.geometry import align_to_grid
from masklike.io.volumes.nrrd import get_segment_names
from masklike.io.volumes.volume import Volume

_INTEGER_TOLERANCE = 0.01  # nibabel scales floats to the range of the integer type that a header asks for.
_EXPORT_REMEDY = "Export the labels with the image as their reference volume."


def read_label_volume(path: str | os.PathLike[str], volume: Volume) -> np.ndarray:
    """Read the labels of a volume. A file that stores the same grid in another orientation is reoriented.

    Args:
        path: A NIfTI, NRRD or TIFF label volume, a 3D Slicer `.seg.nrrd` or a DICOM SEG.
        volume: The volume that it labels.

    Returns:
        (T, Z, Y, X) unsigned integers in the voxel order of `volume`. 0 is background or unlabeled.

    Raises:
        InputError: The file cannot be read, has values that are not labels, or is on another grid.
    """
    path = Path(path)
    with translate_read_errors(str(path)):
        if read_segment_names(path):
            return read_dicom_seg(path, volume)
        source = read_volume(path, replace(volume.options, series=None))
        is_segmentation = source.format == "nrrd" and bool(get_segment_names(source.header))
        if is_segmentation and source.shape[0] * source.channel_count > 1:
            raise InputError("its segments are in several layers. Export them as one label map in 3D Slicer.")
        if source.channel_count > 1:
            raise InputError(f"it has {source.channel_count} channels. Give one integer label per voxel.")
        values, window = _align_grid(source, volume, allow_crop=is_segmentation)
        labels = volume.create_labels(np.min_scalar_type(_find_max_label(values)))
        for index in np.ndindex(values.shape[:2]):
            labels[window][index] = values[index].round() if values.dtype.kind == "f" else values[index]
        return labels


def read_label_names(path: Path, options: ReadOptions = ReadOptions()) -> dict[int, str]:
    """Return the name of each value of a 3D Slicer segmentation or a DICOM SEG. Empty for other files."""
    with translate_read_errors(str(path)):
        is_nrrd = path.suffix.lower() == ".nrrd"
        names = get_segment_names(read_volume(path, options).header) if is_nrrd else read_segment_names(path)
    # A label map SEG describes its background as segment 0.
    return {value: name.strip() or str(value) for value, name in names.items() if value}


def find_label_values(labels: np.ndarray) -> list[int]:
    """Return the sorted nonzero values of (T, Z, Y, X) `labels`."""
    planes = (labels[index] for index in np.ndindex(labels.shape[:2]))
    return sorted({value for plane in planes for value in np.unique(plane[plane != 0]).tolist()})


def _align_grid(source: Volume, volume: Volume, *, allow_crop: bool) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Return the (T, Z, Y, X) values of `source` in the axis order of `volume`, and the region they cover."""
    size_error = InputError(
        f"it has {_format_size(source)} voxels, but {volume.path} has {_format_size(volume)}. "
        + _EXPORT_REMEDY
    )
    if volume.affine is None:
        # Stacks often do not record whether their only leading axis is z or time.
        is_swapped = 1 in volume.shape[:2] and source.shape == (*volume.shape[1::-1], *volume.shape[2:])
        if source.shape != volume.shape and not is_swapped:
            raise size_error
        return source.values.reshape(volume.shape), ()
    if source.affine is None:
        raise InputError(f"it has no patient coordinates to match with {volume.path}. {_EXPORT_REMEDY}")
    if source.shape[0] != volume.shape[0] or not (allow_crop or sorted(source.shape) == sorted(volume.shape)):
        raise size_error
    for scale in (1, 1e-3, 1e3):  # Most tools copy an affine in micrometers or meters without its unit.
        affine = np.diag([scale, scale, scale, 1]) @ source.affine
        if aligned := align_to_grid(source.values[..., 0], affine, volume.affine, volume.shape):
            return aligned
    raise InputError(
        f"its affine {_format_affine(source.affine)} differs from that of {volume.path}, "
        f"{_format_affine(volume.affine)}. {_EXPORT_REMEDY}"
    )


def _find_max_label(values: np.ndarray) -> int:
    """Return the maximum of (T, Z, Y, X) `values`, or raise an error if one of them is not a label."""
    max_label = 0
    for index in np.ndindex(values.shape[:2]):
        plane = values[index]
        if plane.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                is_integer = np.abs(plane - plane.round()) <= _INTEGER_TOLERANCE
            if not is_integer.all():
                raise InputError(f"it has the value {plane[~is_integer][0]:g}. Give integer labels.")
        low, high = round(float(plane.min())), round(float(plane.max()))
        if low < 0 or high >= 2**32:
            raise InputError(
                f"it has the value {low if low < 0 else high}. Give labels from 0 to {2**32 - 1}."
            )
        max_label = max(max_label, high)
    return max_label


def _format_size(volume: Volume) -> str:
    return "x".join(map(str, volume.shape[::-1] if volume.shape[0] > 1 else volume.shape[:0:-1]))


def _format_affine(affine: np.ndarray) -> str:
    return "[" + "; ".join(" ".join(f"{value + 0:.5g}" for value in row) for row in affine[:3].round(4)) + "]"
