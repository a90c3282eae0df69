"""Read and write NRRD through pynrrd."""

import bz2
import gzip
import io
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError, import_extra
from masklike.io.decoders.raw_image import RawImage
from masklike.io.decoders.tiff_spacing import parse_length_unit
from masklike.io.read_options import ReadOptions
from masklike.io.volumes.buffers import read_array
from masklike.io.volumes.geometry import LPS_TO_RAS, get_spacing, validate_affine
from masklike.io.volumes.volume import Volume

_MAX_HEADER_BYTES = 16 << 20
_DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "gz": gzip.open, "bzip2": bz2.open, "bz2": bz2.open}
_SPACE_FIELDS = ("space", "space dimension", "space origin", "space units")
_AXIS_FIELDS = ("kinds", "space directions", "spacings", "units", "axis mins", "centerings")
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_TIME_KINDS = ("time", "list", *_SPATIAL_KINDS)  # 3D Slicer saves a sequence as a list.


def read_nrrd(path: Path, options: ReadOptions) -> Volume:
    """Read the header of a NRRD file."""
    nrrd = import_extra("nrrd", "volumes", "NRRD")
    with path.open("rb") as file:
        prefix = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    header, data_offset = nrrd.read_header(prefix), prefix.tell()
    if "data file" in header or "datafile" in header:
        raise InputError("its voxels are in a separate file. Save it as one .nrrd file.")
    axes = _name_axes(header)
    sizes = dict(zip(axes, header["sizes"].tolist(), strict=True))
    affine, spacings = _read_geometry(header, axes)
    return Volume(
        path=path,
        format="nrrd",
        shape=(sizes.get("t", 1), sizes.get("z", 1), sizes["y"], sizes["x"]),
        channel_count=sizes.get("c", 1),
        affine=affine,
        axis_spacings_mm=spacings,
        options=options,
        header=header,
        decode=lambda: _decode_voxels(path, header, data_offset, axes),
    )


def encode_nrrd(labels: np.ndarray, volume: Volume) -> bytes:
    """Encode (T, Z, Y, X) `labels` with the geometry of `volume`, and with none of its other metadata."""
    nrrd = import_extra("nrrd", "volumes", "NRRD")
    axes, header = _copy_geometry(volume.header) if volume.format == "nrrd" else _create_geometry(volume)
    values = labels.reshape([size for axis, size in zip("tzyx", labels.shape, strict=True) if axis in axes])
    order = [axis for axis in "tzyx" if axis in axes]
    values = values.transpose([order.index(axis) for axis in reversed(axes)])
    buffer = io.BytesIO()
    nrrd.write(buffer, values, header | {"encoding": "gzip"}, compression_level=4, index_order="C")
    return re.sub(rb"# on .*\n", b"", buffer.getvalue(), count=1)  # Equal labels give equal files.


def _copy_geometry(source: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the axes of a header without its channels, and its fields that locate voxels."""
    axes = _name_axes(source)
    indices = [index for index, axis in enumerate(axes) if axis != "c"]
    header = {key: source[key] for key in _SPACE_FIELDS if key in source}
    header |= {key: np.asarray(source[key])[indices] for key in _AXIS_FIELDS if key in source}
    return axes.replace("c", ""), header


def _create_geometry(volume: Volume) -> tuple[str, dict[str, Any]]:
    """Return the axes and the fields that locate a volume's voxels, in LPS as ITK writes them."""
    time_axis_count = int(volume.shape[0] > 1)
    header: dict[str, Any] = {"kinds": ["domain"] * 3 + ["list"] * time_axis_count}
    if volume.affine is not None:
        affine = LPS_TO_RAS @ volume.affine + 0.0  # The sum turns -0 into 0.
        header["space"], header["space origin"] = "left-posterior-superior", affine[:3, 3]
        header["space directions"] = np.vstack([affine[:3, :3].T, np.full((time_axis_count, 3), np.nan)])
    elif any(volume.axis_spacings_mm):
        header["spacings"] = [size or np.nan for size in volume.axis_spacings_mm] + [np.nan] * time_axis_count
    return "xyz" + "t" * time_axis_count, header


def get_segment_names(header: Mapping[str, Any]) -> dict[int, str]:
    """Return the name of each label value of a 3D Slicer segmentation. Empty for any other header."""
    prefixes = [
        key.removesuffix("LabelValue") for key in header if re.fullmatch(r"Segment\d+_LabelValue", key)
    ]
    return {int(header[f"{prefix}LabelValue"]): header.get(f"{prefix}Name", "") for prefix in prefixes}


def _name_axes(header: Mapping[str, Any]) -> str:
    """Return a letter of "xyztc" for each axis, from the fastest to the slowest."""
    axis_count = len(header["sizes"])
    kinds = [str(kind).lower() for kind in header.get("kinds", ["domain"] * axis_count)]
    if "space directions" in header:
        is_spatial = np.isfinite(header["space directions"]).all(axis=1).tolist()
    else:
        is_spatial = [kind in _SPATIAL_KINDS for kind in kinds]
    spatial_letters = iter("xyzt")
    axes = "".join(
        next(spatial_letters, "t") if spatial else "t" if kind in _TIME_KINDS else "c"
        for kind, spatial in zip(kinds, is_spatial, strict=True)
    )
    if "y" not in axes or len(set(axes)) < axis_count:
        raise InputError(f"its axes are {', '.join(kinds)}. Give x, y, z, time and channels at most.")
    return axes


def _read_geometry(
    header: Mapping[str, Any], axes: str
) -> tuple[np.ndarray | None, tuple[float | None, ...]]:
    """Return the affine, if the header names a patient space, and the (x, y, z) voxel size in millimeters."""
    indices = [axes.index(axis) for axis in "xyz" if axis in axes]
    if "space directions" not in header:
        spacings, units = header.get("spacings", [np.nan] * len(axes)), header.get("units", [""] * len(axes))
        sizes = [abs(float(spacings[index])) * _parse_unit(units[index]) for index in indices]
        return None, (*(size if 0 < size < math.inf else None for size in sizes), None)[:3]
    directions = header["space directions"][indices, :3]
    scale = _parse_unit(header.get("space units", [""])[0])
    if directions.shape != (3, 3):
        return None, (*(np.linalg.norm(directions, axis=1) * scale).tolist(), None)[:3]
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = scale * directions.T, scale * header.get("space origin", np.zeros(3))[:3]
    space = header.get("space", "").lower()
    letters = "".join(word[:1] for word in space.split("-")) if "-" in space else space
    # ITK and 3D Slicer read any space that is not anatomical as LPS.
    to_ras = {"ras": np.eye(4), "las": np.diag([-1.0, 1, 1, 1])}.get(letters[:3], LPS_TO_RAS)
    return to_ras @ validate_affine(affine), get_spacing(affine)


def _parse_unit(unit: str) -> float:
    """Return a unit's length in millimeters: 1 if there is none, and NaN if it is not a length."""
    try:
        return parse_length_unit(unit or "mm")
    except KeyError:
        return 1.0 if unit.lower() in ("pixel", "pixels", "???") else math.nan


def _decode_voxels(path: Path, header: Mapping[str, Any], data_offset: int, axes: str) -> RawImage:
    import nrrd

    encoding, shape = header["encoding"], tuple(header["sizes"].tolist()[::-1])
    has_skip = any(header.get(key) for key in ("lineskip", "line skip", "byteskip", "byte skip"))
    with path.open("rb") as file:
        file.seek(data_offset)
        if encoding in _DECOMPRESSORS and has_skip:
            raise InputError("its compressed voxels follow skipped bytes. Save it again with 3D Slicer.")
        if has_skip or encoding not in ("raw", *_DECOMPRESSORS):
            values = nrrd.read_data(header, file, index_order="C")
        else:  # pynrrd would hold three copies, and decompress any amount of data before it checks the size.
            stream = _DECOMPRESSORS[encoding](file) if encoding in _DECOMPRESSORS else file
            values = read_array(stream, shape, nrrd.reader._determine_datatype(header))
    missing_axes = "".join(axis for axis in "tzyxc" if axis not in axes)
    values = values.reshape(*shape, *[1] * len(missing_axes))
    is_color = any("color" in str(kind).lower() for kind in header.get("kinds", ()))
    ordered = values.transpose([(axes[::-1] + missing_axes).index(axis) for axis in "tzyxc"])
    return RawImage(ordered, is_multichannel=not (is_color and ordered.shape[4] == 3))
