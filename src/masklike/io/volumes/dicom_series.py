"""Assemble a DICOM series, or a multi-frame file, into a volume by the positions of its frames."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from masklike.core.errors import InputError
from masklike.io.decoders import translate_read_errors
from masklike.io.decoders.dicom import DicomReader
from masklike.io.decoders.raw_image import RawImage
from masklike.io.read_options import ReadOptions, format_option_name
from masklike.io.volumes.buffers import allocate_zeros
from masklike.io.volumes.dicom_headers import MAX_DICOM_FILES, DicomFrame, iter_dicom_files, read_frames
from masklike.io.volumes.geometry import LPS_TO_RAS, get_spacing, validate_affine
from masklike.io.volumes.volume import Volume

_DIRECTION_TOLERANCE = 1e-3
_SAME_POSITION_MM = 1e-3
_POSITION_TOLERANCE = 0.1  # In slices. One missing slice displaces another by at least a third.
_MAX_LISTED_SERIES = 10


def read_series(path: Path, options: ReadOptions) -> Volume:
    """Read the headers of a directory of DICOM files, or of one file. `header` is the (T, Z) frames."""
    frames = _select_series(_read_all_series(path), options.series)
    _check_consistency(frames)
    grid = _sort_frames(frames)
    affine = compute_affine(grid[0])
    return Volume(
        path=path,
        format="dicom",
        shape=(len(grid), len(grid[0]), *frames[0].shape[:2]),
        channel_count=frames[0].shape[2],
        affine=affine,
        axis_spacings_mm=get_spacing(affine),
        options=options,
        header=grid,
        decode=lambda: _decode_voxels(grid, options),
    )


def index_slice_files(directory: Path) -> dict[Path, tuple[int, int]]:
    """Map each file of a directory's consistent series to its z and time index, as in `read_series`."""
    positions: dict[Path, tuple[int, int]] = {}
    with suppress(InputError):
        for frames in _read_all_series(directory):
            with suppress(InputError):
                _check_consistency(frames)
                for time_index, row in enumerate(_sort_frames(frames)):
                    positions |= {frame.path: (z_index, time_index) for z_index, frame in enumerate(row)}
    return positions


def compute_affine(frames: Sequence[DicomFrame]) -> np.ndarray:
    """Return the RAS affine of sorted frames, or raise an error if they are not evenly spaced."""
    first, positions = frames[0], np.array([frame.position for frame in frames])
    step = _get_normal(first) * (first.thickness or 1)
    if len(frames) > 1:
        step = (positions[-1] - positions[0]) / (len(frames) - 1)
        errors = positions - positions[0] - np.outer(range(len(frames)), step)
        if np.linalg.norm(errors, axis=1).max() > _POSITION_TOLERANCE * np.linalg.norm(step):
            distances = np.linalg.norm(np.diff(positions, axis=0), axis=1)
            usual = np.quantile(distances, 0.5, method="lower")
            index = int(np.abs(distances - usual).argmax())
            raise InputError(
                f"its slices have a gap or uneven spacing: {_describe(frames[index])} and "
                f"{_describe(frames[index + 1])} are {distances[index]:.4g} mm apart, and others "
                f"{usual:.4g} mm. Add the missing files, or resample the series."
            )
    affine = np.eye(4)
    affine[:3, :2] = np.reshape(first.orientation, (2, 3)).T * first.spacing_xy
    affine[:3, 2], affine[:3, 3] = step, positions[0]
    return validate_affine(LPS_TO_RAS @ affine)


def _read_all_series(path: Path) -> list[list[DicomFrame]]:
    """Return the frames of each series of a directory or file."""
    files = list(islice(iter_dicom_files(path), MAX_DICOM_FILES + 1))
    if len(files) > MAX_DICOM_FILES:
        raise InputError(f"it has more than {MAX_DICOM_FILES:,} DICOM files. Give one series' directory.")
    groups: dict[object, list[DicomFrame]] = defaultdict(list)
    for frame in (frame for file in files for frame in read_frames(file)):
        groups[frame.series[2] or frame.series].append(frame)  # Anonymizers may erase the UID.
    if not groups:
        raise InputError("it has no DICOM image with a patient position. Give a CT, MR or PET series.")
    return list(groups.values())


def _select_series(all_series: list[list[DicomFrame]], selector: str | None) -> list[DicomFrame]:
    """Return the frames of the series that has `selector` as its number, description or UID."""
    if selector is None:
        matches = [series for series in all_series if len(series) > 1] or all_series
    else:
        matches = [series for series in all_series if selector in series[0].series]
    if len(matches) == 1:
        return matches[0]
    listed = matches or all_series
    # The first of the number, the description and the UID that identifies each series.
    column = next((i for i in (0, 1) if len({s[0].series[i] for s in listed} - {""}) == len(listed)), 2)
    choices = ", ".join(
        f"{series[0].series[column]!r} ({series[0].series[1] or 'unnamed'}, {len(series)} slices)"
        for series in listed[:_MAX_LISTED_SERIES]
    )
    problem = f"it has {len(matches)} series" if matches else f"it has no series {selector!r}"
    raise InputError(f"{problem}. Choose one with {format_option_name('series')}: {choices}.")


def _check_consistency(frames: list[DicomFrame]) -> None:
    first = frames[0]
    for frame in frames:
        for name, is_equal in (
            ("orientations", np.allclose(frame.orientation, first.orientation, atol=_DIRECTION_TOLERANCE)),
            ("sizes", frame.shape == first.shape),
            ("pixel spacings", np.allclose(frame.spacing_xy, first.spacing_xy, rtol=1e-3)),
        ):
            if not is_equal:
                raise InputError(
                    f"its slices have mixed {name}: {_describe(frame)} differs from {_describe(first)}. "
                    "Put each stack in its own directory."
                )


def _sort_frames(frames: list[DicomFrame]) -> list[list[DicomFrame]]:
    """Return the (T, Z) frames, with z increasing along the slice normal."""
    distances = np.array([frame.position for frame in frames]) @ _get_normal(frames[0])
    order = np.argsort(distances, kind="stable")
    splits = np.flatnonzero(np.diff(distances[order]) > _SAME_POSITION_MM) + 1
    groups = [[frames[index] for index in group] for group in np.split(order, splits)]
    largest = max(groups, key=len)
    if len(largest) == 1:
        return [[group[0] for group in groups]]
    for column in range(len(frames[0].times)):
        if all(len({frame.times[column] for frame in group} - {None}) == len(largest) for group in groups):
            ordered = [sorted(group, key=lambda frame: frame.times[column] or 0) for group in groups]
            return [list(row) for row in zip(*ordered, strict=True)]
    raise InputError(
        f"it has duplicate slices: {_describe(largest[0])} and {_describe(largest[1])} are at the same "
        "position. Remove copies, and put each echo or acquisition in its own directory."
    )


def _get_normal(frame: DicomFrame) -> np.ndarray:
    return np.cross(frame.orientation[:3], frame.orientation[3:])


def _describe(frame: DicomFrame) -> str:
    return f"frame {frame.index} of {frame.path.name}" if frame.index else frame.path.name


def _decode_voxels(grid: list[list[DicomFrame]], options: ReadOptions) -> RawImage:
    """Return the (T, Z, Y, X, C) rescaled values, with the median of the frames' windows."""
    positions_by_path = defaultdict(list)
    for time_index, z_index in np.ndindex(len(grid), len(grid[0])):
        positions_by_path[grid[time_index][z_index].path].append((time_index, z_index))
    shape, windows = (len(grid), len(grid[0]), *grid[0][0].shape), []
    values: np.ndarray | None = None
    for path, positions in positions_by_path.items():
        with translate_read_errors(str(path)):
            reader = DicomReader(path, options)
            for time_index, z_index in positions:
                image = reader.read_modality_frame(grid[time_index][z_index].index, options)
                if values is None or not np.can_cast(image.values.dtype, values.dtype):
                    values = _widen_array(values, shape, image.values.dtype)
                values[time_index, z_index] = image.values
                windows += [image.window] if image.window else []
    assert values is not None
    low, high = np.median(windows, axis=0).tolist() if windows else (0, 0)
    return replace(image, values=values, nodata=None, window=(low, high) if windows else None)


def _widen_array(values: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a copy of `values` that can also hold `dtype`. Each file has its own rescaling."""
    if values is None:
        return allocate_zeros(shape, dtype)
    widened = allocate_zeros(shape, np.promote_types(values.dtype, dtype))
    widened[...] = values
    return widened
