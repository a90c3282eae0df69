"""Serve the slices of volume files as frames, so that runs treat them like the pages of any other file."""

import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from masklike.core.errors import InputError
from masklike.io import decoders
from masklike.io.decoders.raw_image import RawImage
from masklike.io.read_options import ReadOptions
from masklike.io.volumes.formats import has_scan_suffix, is_volume, read_volume
from masklike.io.volumes.tiff_stack import is_z_stack
from masklike.io.volumes.volume import Volume, VolumeSlices

_GRID_OPTIONS = ("axis", "series", "max_pixels", "max_frames", "max_voxels")
_CACHE_LOCK = threading.Lock()


def is_read_as_volume(path: Path, options: ReadOptions) -> bool:
    """Return whether a file's frames are the slices of `read_volume`, instead of its stored pages."""
    is_resliced = bool(options.axis or options.series) and path.suffix.lower() in decoders.TIFF_SUFFIXES
    return has_scan_suffix(path) or (is_resliced and _is_stack(path, _get_fingerprint(path)))


def decode_frame(path: Path, index: int | None, options: ReadOptions, min_side: int | None) -> RawImage:
    """Decode a frame of any file, as `decoders.decode_frame` does. The slices of a volume share a window."""
    if is_read_as_volume(path, options):
        with _CACHE_LOCK:
            slices = _read_slices(path.absolute(), _get_grid_options(options), _get_fingerprint(path))
        if index is None:
            index = options.page if len(slices) > 1 else 0
        return slices[decoders.validate_index(index, len(slices))].read_raw_image(options)
    raw_image = decoders.decode_frame(path, index, options, min_side)
    if options.intensity_range or raw_image.values.dtype in (np.uint8, bool) or not decoders.is_tiff(path):
        return raw_image
    with _CACHE_LOCK:
        display = _read_stack_display(path.absolute(), _get_grid_options(options), _get_fingerprint(path))
    if display is None:
        return raw_image
    return replace(raw_image, window=display.window, channel_windows=display.channel_windows)


def index_stored_frames(volume: Volume) -> dict[tuple[Path, int], int] | None:
    """Map each stored frame to its slice along z. Return None if a run's frames are the volume's slices."""
    if volume.format == "dicom":
        frames = (frame for row in volume.header for frame in row)
        return {(frame.path, frame.index): index for index, frame in enumerate(frames)}
    if is_read_as_volume(volume.path, volume.options):
        return None
    return {(volume.path, int(frame)): index for index, frame in enumerate(volume.header.frame_indices.flat)}


def _get_grid_options(options: ReadOptions) -> ReadOptions:
    return ReadOptions(**{name: getattr(options, name) for name in _GRID_OPTIONS})


def _get_fingerprint(path: Path) -> object:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(maxsize=2)  # The threads of a run straddle two files.
def _read_slices(path: Path, options: ReadOptions, _fingerprint: object) -> VolumeSlices:
    return read_volume(path, options).get_slices()


@lru_cache(maxsize=16)
def _is_stack(path: Path, _fingerprint: object) -> bool:
    return is_volume(path)


@lru_cache(maxsize=16)
def _read_stack_display(path: Path, options: ReadOptions, _fingerprint: object) -> RawImage | None:
    """Return the windows of an ImageJ or OME z-stack, or None if the file's pages may be unrelated."""
    with suppress(InputError):  # The file has several series, or a damaged page that reports its own error.
        if is_z_stack(path):
            return read_volume(path, replace(options, max_voxels=2**63)).get_display_image()
    return None
