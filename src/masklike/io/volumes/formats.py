"""Select the reader or writer of a volume's format."""

import os
from itertools import islice
from pathlib import Path

import numpy as np

from masklike.core.atomic import write_atomic
from masklike.core.errors import InputError
from masklike.io import decoders
from masklike.io.read_options import ReadOptions
from masklike.io.volumes.dicom_headers import iter_dicom_files, read_frames
from masklike.io.volumes.dicom_series import read_series
from masklike.io.volumes.nifti import encode_nifti, read_nifti
from masklike.io.volumes.nrrd import encode_nrrd, read_nrrd
from masklike.io.volumes.tiff_stack import encode_stack, read_stack
from masklike.io.volumes.volume import Volume

_NIFTI_SUFFIXES, _NRRD_SUFFIXES = (".nii", ".nii.gz"), (".nrrd", ".nhdr")
_MAX_PROBED_FILES = 32


def has_scan_suffix(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is named as a NIfTI or NRRD file."""
    return os.fspath(path).lower().endswith(_NIFTI_SUFFIXES + _NRRD_SUFFIXES)


def is_volume(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a NIfTI or NRRD file, a TIFF of several frames, or DICOM with positions."""
    path = Path(path)
    try:
        with decoders.translate_read_errors(str(path)):
            if path.is_dir() or decoders.is_dicom(path):
                files = islice(iter_dicom_files(path), _MAX_PROBED_FILES)
                frames = (frame for file in files for frame in read_frames(file))
                return len(list(islice(frames, 2))) == 2
            if path.suffix.lower() in decoders.TIFF_SUFFIXES:
                return decoders.count_file_frames(path, ReadOptions()) > 1
    except InputError:
        return path.is_dir()  # `read_volume` names the file of the series that cannot be read.
    return has_scan_suffix(path)


def read_volume(path: str | os.PathLike[str], options: ReadOptions = ReadOptions()) -> Volume:
    """Read the geometry of a scan or stack. Its voxels are decoded on first use.

    Args:
        path: A NIfTI, NRRD, TIFF or multi-frame DICOM file, or the directory of a DICOM series.
        options: The series, slice axis, channel, intensity range and size limits.

    Raises:
        InputError: The volume is missing, corrupt, inconsistent or over a limit in `options`.
    """
    path = Path(path)
    name = path.name.lower()
    with decoders.translate_read_errors(str(path)):
        if path.is_dir() or decoders.is_dicom(path):
            return read_series(path, options)
        decoders.read_header(path)  # Rejects a missing or empty file.
        if name.endswith(_NIFTI_SUFFIXES):
            return read_nifti(path, options)
        if name.endswith(_NRRD_SUFFIXES):
            return read_nrrd(path, options)
        if path.suffix.lower() in decoders.TIFF_SUFFIXES:
            return read_stack(path, options)
        raise InputError("it is not a volume. Give a NIfTI, NRRD or TIFF file, or a DICOM directory.")


def validate_labels(labels: np.ndarray, volume: Volume) -> np.ndarray:
    """Return `labels` as (T, Z, Y, X) of the smallest unsigned type, or raise an error."""
    labels = np.asarray(labels)
    labels = labels[None] if labels.ndim == 3 else labels
    if labels.shape != volume.shape:
        raise InputError(f"labels has shape {labels.shape}; expected (T, Z, Y, X) {volume.shape}.")
    if labels.dtype.kind not in "biu" or labels.min() < 0 or (max_label := int(labels.max())) >= 2**32:
        raise InputError(f"labels has type {labels.dtype}, or is out of range. Give 32-bit unsigned values.")
    if labels.dtype == (dtype := np.min_scalar_type(max_label)):
        return labels
    converted = volume.create_labels(dtype)
    converted[...] = labels
    return converted


def encode_label_volume(name: str, labels: np.ndarray, volume: Volume) -> bytes:
    """Return the content of the label file `name`. See `write_label_volume`."""
    labels, lower_name = validate_labels(labels, volume), name.lower()
    if lower_name.endswith(_NIFTI_SUFFIXES):
        return encode_nifti(labels, volume, compress=lower_name.endswith(".gz"))
    if lower_name.endswith(".nrrd"):
        return encode_nrrd(labels, volume)
    if Path(lower_name).suffix in decoders.TIFF_SUFFIXES:
        is_ome = ".ome." in lower_name or (volume.format == "tiff" and volume.header.is_ome)
        return encode_stack(labels, volume, is_ome=is_ome)
    raise InputError(f"Cannot write a label volume as {name}. Use .nii.gz, .nii, .nrrd or .tif.")


def write_label_volume(path: str | os.PathLike[str], labels: np.ndarray, volume: Volume) -> None:
    """Write labels atomically, with the grid, affine and calibration of a volume.

    Args:
        path: A `.nii.gz`, `.nii`, `.nrrd` or `.tif` file. `volume.label_name` has the volume's own format.
        labels: (T, Z, Y, X) non-negative integers, or (Z, Y, X) for one time point.
        volume: The volume that was labeled.

    Raises:
        MasklikeError: `labels` does not fit `volume`, or the file cannot be written.
    """
    write_atomic(Path(path), encode_label_volume(Path(path).name, labels, volume))
