"""Read and write NIfTI-1 and NIfTI-2 through nibabel."""

import gzip
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError, import_extra
from masklike.io.decoders.raw_image import RawImage
from masklike.io.read_options import ReadOptions
from masklike.io.volumes.buffers import allocate_zeros, read_array
from masklike.io.volumes.geometry import get_spacing, validate_affine
from masklike.io.volumes.volume import Volume

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # By xyzt_units code. Files without a unit use millimeters.
_SECONDS_PER_UNIT = {8: 1.0, 16: 1e-3, 24: 1e-6}
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "dim_info", "toffset", "qform_code", "sform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("srow_x", "srow_y", "srow_z"),
)


def read_nifti(path: Path, options: ReadOptions) -> Volume:
    """Read the header of a NIfTI file, compressed or not."""
    header = _read_header(path)
    sizes: tuple[int, ...] = header.get_data_shape()
    x_count, y_count, z_count, time_count, channel_count, *other_sizes = [*sizes, *[1] * 5]
    dtype = header.get_data_dtype()
    if len(sizes) < 2 or min(sizes) < 1 or max(other_sizes, default=1) > 1:
        raise InputError(f"its dimensions are {sizes}. Give x, y, z, time and channels at most.")
    if dtype.kind not in "iuf" and not dtype.names:
        raise InputError(f"its voxels are of type {dtype}. Save their magnitude.")
    unit_code = int(header["xyzt_units"])
    affine = np.diag([_MM_PER_UNIT.get(unit_code & 7, 1.0)] * 3 + [1.0]) @ header.get_best_affine()
    is_oriented = header["qform_code"] > 0 or header["sform_code"] > 0
    time_step = float(header["pixdim"][4]) * _SECONDS_PER_UNIT.get(unit_code & 56, 0)
    stored_shape = (channel_count, time_count, z_count, y_count, x_count)
    return Volume(
        path=path,
        format="nifti",
        shape=stored_shape[1:],
        channel_count=3 if dtype.names else channel_count,
        affine=affine if is_oriented else None,
        axis_spacings_mm=get_spacing(validate_affine(affine)),
        time_step_s=time_step if time_count > 1 and time_step > 0 else None,
        options=options,
        header=header,
        decode=lambda: _decode_voxels(path, header, stored_shape),
    )


def encode_nifti(labels: np.ndarray, volume: Volume, *, compress: bool) -> bytes:
    """Encode (T, Z, Y, X) `labels` with the geometry of `volume`, and with none of its other metadata."""
    nibabel = import_extra("nibabel", "volumes", "NIfTI")
    values = labels.T if len(labels) > 1 else labels[0].T
    if volume.format == "nifti":
        values = values.reshape(volume.header.get_data_shape()[:4]) if volume.channel_count == 1 else values
        is_version_2 = isinstance(volume.header, nibabel.Nifti2Header)
        image = (nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image)(values, None)
        for name in _GEOMETRY_FIELDS:
            image.header[name] = volume.header[name]
    else:
        image = nibabel.Nifti1Image(values, None)
        _set_geometry(image.header, volume)
    image.header.set_intent("label")
    if not compress:
        return bytes(image.to_bytes())
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=4, mtime=0) as compressed:
        image.to_stream(compressed)
    return buffer.getvalue()


def _set_geometry(header: Any, volume: Volume) -> None:
    header["pixdim"][1:5] = [size or 1 for size in (*volume.axis_spacings_mm, volume.time_step_s)]
    header.set_xyzt_units("mm", "sec" if volume.time_step_s else None)
    if volume.affine is not None:
        header.set_sform(volume.affine, "scanner")
        header.set_qform(volume.affine, "scanner")
        if not np.allclose(header.get_qform(), volume.affine, atol=1e-3):
            header["qform_code"] = 0  # A quaternion cannot express the shear of a tilted gantry.


def _open_file(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def _read_header(path: Path) -> Any:
    nibabel = import_extra("nibabel", "volumes", "NIfTI")
    with _open_file(path) as file:
        block = file.read(nibabel.Nifti2Header.sizeof_hdr)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(block):
            header = header_class(block[: header_class.sizeof_hdr])
            if header["magic"] == header_class.single_magic:
                return header
    raise InputError("it has no NIfTI header followed by voxels. Save it again as one .nii.gz file.")


def _decode_voxels(path: Path, header: Any, stored_shape: tuple[int, ...]) -> RawImage:
    """Return the (T, Z, Y, X, C) voxels, given their (C, T, Z, Y, X) shape in the file."""
    dtype = header.get_data_dtype()
    with _open_file(path) as file:
        file.seek(max(header.get_data_offset(), header.single_vox_offset))
        if dtype.names:  # RGB or RGBA.
            return RawImage(read_array(file, (*stored_shape[1:], dtype.itemsize), np.dtype("u1"))[..., :3])
        voxels = RawImage(np.moveaxis(read_array(file, stored_shape, dtype), 0, -1), is_multichannel=True)
    slope, intercept = header.get_slope_inter()
    if (slope, intercept) in ((None, None), (1, 0)):
        return voxels
    scaled = allocate_zeros(voxels.values.shape, np.promote_types(dtype, np.float32))
    for index in np.ndindex(scaled.shape[:2]):
        scaled[index] = voxels.values[index] * np.float64(slope) + intercept
    return replace(voxels, values=scaled)
