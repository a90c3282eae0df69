"""Read and write ImageJ hyperstacks, OME-TIFF and plain multi-page TIFF as volumes."""

import io
import math
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError
from masklike.core.sampling import sample_evenly
from masklike.io.decoders.raw_image import RawImage
from masklike.io.decoders.tiff import TiffReader
from masklike.io.decoders.tiff_spacing import read_stack_spacing
from masklike.io.read_options import ReadOptions, format_option_name
from masklike.io.volumes.buffers import allocate_zeros
from masklike.io.volumes.volume import Volume

_WINDOW_FRAME_COUNT, _WINDOW_VALUES_PER_FRAME = 32, 1 << 19


@dataclass(frozen=True)
class StackHeader:
    """The (T, Z) frame index of each slice, and whether the file is OME-TIFF."""

    frame_indices: np.ndarray
    is_ome: bool


def read_stack(path: Path, options: ReadOptions) -> Volume:
    """Read a TIFF's axes and calibration."""
    frame_options = replace(options, channel=None, page=None)
    with closing(TiffReader(path, frame_options)) as reader:
        series_index, frame_indices = _arrange_frames(reader, options)
        if options.axis in ("t", "z") and 1 in frame_indices.shape:  # Files often mislabel their only axis.
            frame_indices = frame_indices.reshape((-1, 1) if options.axis == "t" else (1, -1))
        first = reader.read_frame(int(frame_indices[0, 0]), frame_options)
        spacings, time_step = read_stack_spacing(reader.file, series_index)
        header = StackHeader(frame_indices, reader.file.is_ome)
    sampled_indices = np.array([sample_evenly(frame_indices.ravel().tolist(), _WINDOW_FRAME_COUNT)])
    row_step = 1 + first.values.size // _WINDOW_VALUES_PER_FRAME
    return Volume(
        path=path,
        format="tiff",
        shape=(len(frame_indices), frame_indices.shape[1], *first.size_hw),
        channel_count=first.values.shape[2],
        axis_spacings_mm=spacings,
        time_step_s=time_step,
        options=options,
        header=header,
        decode=lambda: _decode_voxels(path, frame_indices, frame_options),
        decode_sample=lambda: _decode_voxels(path, sampled_indices, frame_options, row_step),
    )


def is_z_stack(path: Path) -> bool:
    """Return whether ImageJ or OME metadata declare a TIFF's pages to be slices of one volume."""
    import tifffile

    with tifffile.TiffFile(path, _multifile=False) as file:
        return bool(file.is_imagej or file.is_ome) and len(file.series) == 1 and "Z" in file.series[0].axes


def encode_stack(labels: np.ndarray, volume: Volume, *, is_ome: bool) -> bytes:
    """Encode (T, Z, Y, X) `labels` with the calibration of `volume`, as OME-TIFF or an ImageJ hyperstack."""
    import tifffile

    sizes_um = {axis: size * 1000 for axis, size in zip("XYZ", volume.axis_spacings_mm, strict=True) if size}
    is_ome |= labels.itemsize > 2  # ImageJ has no 32-bit integers.
    settings: dict[str, Any] = {"ome": is_ome, "imagej": not is_ome}
    metadata: dict[str, Any]
    if is_ome:
        metadata = {f"PhysicalSize{axis}": size for axis, size in sizes_um.items()}
        # A fixed UUID in place of a random one, so that equal labels give equal files.
        metadata |= {"TimeIncrement": volume.time_step_s, "UUID": "00000000-0000-0000-0000-000000000000"}
    else:
        metadata = {"spacing": sizes_um.get("Z"), "finterval": volume.time_step_s}
        if {"X", "Y"} <= sizes_um.keys():
            metadata["unit"], settings["resolution"] = "um", (1 / sizes_um["X"], 1 / sizes_um["Y"])
    settings["metadata"] = {"axes": "TZYX"} | {key: value for key, value in metadata.items() if value}
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, labels, photometric="minisblack", compression="zlib", maxworkers=1, **settings)
    return buffer.getvalue()


def _arrange_frames(reader: TiffReader, options: ReadOptions) -> tuple[int, np.ndarray]:
    """Return the index of the selected series, and the (T, Z) index of each of its frames."""
    frames = reader.frames
    groups = [list(group) for _, group in groupby(range(len(frames)), lambda index: id(frames[index].series))]
    series_index = 0
    if len(groups) > 1 and reader.file.is_ome and len(groups) < len(frames):
        choices = list(map(str, range(len(groups))))
        if options.series not in choices:
            raise InputError(
                f"it has {len(groups)} series. "
                f"Choose from 0 to {choices[-1]} with {format_option_name('series')}."
            )
        series_index = choices.index(options.series)
    elif len(groups) > 1 or frames[0].series is None:
        return 0, np.arange(len(frames))[None]
    indices, first = groups[series_index], frames[groups[series_index][0]]
    axes = zip(first.axes or first.series.axes, first.series.shape, strict=True)
    leading_axes = [(axis, size) for axis, size in axes if axis not in "YXCS" and size > 1]
    names, sizes = "".join(axis for axis, _ in leading_axes), [size for _, size in leading_axes]
    if len(names) > 2:
        raise InputError(f"its axes are {first.series.axes}. Give z, time and channels at most.")
    if math.prod(sizes) != len(indices) or len(names) < 2:
        return series_index, np.reshape(indices, (-1, 1) if names == "T" else (1, -1))
    grid = np.reshape(indices, sizes)
    return series_index, grid.T if names[1] == "T" or names[0] == "Z" else grid


def _decode_voxels(
    path: Path, frame_indices: np.ndarray, options: ReadOptions, row_step: int = 1
) -> RawImage:
    with closing(TiffReader(path, options)) as reader:
        first = reader.read_frame(int(frame_indices[0, 0]), options)
        values = allocate_zeros((*frame_indices.shape, *first.values[::row_step].shape), first.values.dtype)
        for position, index in np.ndenumerate(frame_indices):
            plane = reader.read_frame(int(index), options).values
            if (plane.shape, plane.dtype) != (first.values.shape, first.values.dtype):
                raise InputError(f"page {index} differs from the first in size or type. Give one stack.")
            values[position] = plane[::row_step]
    return replace(first, values=values, alpha=None, nodata=None)
