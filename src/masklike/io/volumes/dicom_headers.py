"""Find the DICOM files of a directory, and read the position and series of each of their frames."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError, import_extra
from masklike.io import decoders
from masklike.io.decoders.dicom import get_frame_attributes
from masklike.io.decoders.raw_image import TRUNCATED_MESSAGE

MAX_DICOM_FILES = 100_000
_OTHER_IMAGE_SUFFIXES = decoders.STILL_SUFFIXES | decoders.ANIMATION_SUFFIXES | decoders.TIFF_SUFFIXES
_DERIVED_MODALITIES = ("SEG", "RTDOSE")


@dataclass(frozen=True, slots=True, kw_only=True)
class DicomFrame:
    """The geometry of one frame, in LPS millimeters."""

    path: Path
    index: int
    series: tuple[str, str, str]  # Number, description and UID.
    position: tuple[float, ...]  # The center of the first pixel.
    orientation: tuple[float, ...]  # The unit vectors along a row and along a column.
    spacing_xy: tuple[float, ...]
    thickness: float | None
    shape: tuple[int, int, int]  # (H, W, C)
    times: tuple[float | None, ...]  # Attributes that can order the frames at one position.


def iter_dicom_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, else its DICOM files, or those below it if it holds no image itself."""
    if not path.is_dir():
        yield path
        return
    for depth, (directory, subdirectories, names) in enumerate(os.walk(path)):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        has_images = False
        for name in sorted(names):
            file = Path(directory, name)
            if name.startswith(".") or name.upper() == "DICOMDIR":
                continue
            if file.suffix.lower() in _OTHER_IMAGE_SUFFIXES:
                has_images = True
            elif file.suffix.lower() in decoders.DICOM_SUFFIXES or decoders.is_dicom(file):
                has_images = True
                yield file
        if has_images and not depth:
            return


def read_dataset(path: Path) -> Any:
    """Read a DICOM file up to its pixel data."""
    pydicom = import_extra("pydicom", "dicom", "DICOM")
    if not decoders.is_dicom(path):
        raise InputError("it is not a DICOM file. Copy it again from its source, or remove it.")
    return pydicom.dcmread(path, force=True, stop_before_pixels=True)


def read_frames(path: Path) -> list[DicomFrame]:
    """Return a file's frames that have a position. Localizers, reports and segmentations have none."""
    with decoders.translate_read_errors(str(path)):
        return _list_frames(path, read_dataset(path))


def find_slice_series(path: Path) -> tuple[Path, str | None] | None:
    """Return the directory and the series of a file that holds one DICOM slice, else None."""
    frames = read_frames(path) if decoders.is_dicom(path) else []
    if len(frames) != 1:
        return None
    number, description, uid = frames[0].series
    return path.parent, uid or number or description or None


def _list_frames(path: Path, dataset: Any) -> list[DicomFrame]:
    image_type = dataset.get("ImageType") or ()
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID")
    is_image = not dataset or (sop_class and "Image Storage" in sop_class.name)
    if is_image and "BitsAllocated" not in dataset:  # Otherwise a series would silently lose an end slice.
        raise InputError(TRUNCATED_MESSAGE)
    if "Rows" not in dataset or dataset.get("Modality") in _DERIVED_MODALITIES or "LOCALIZER" in image_type:
        return []
    if "MOSAIC" in image_type:
        raise InputError("it is a mosaic of slices. Convert the series to NIfTI with dcm2niix.")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count > 1 and len(dataset.get("PerFrameFunctionalGroupsSequence") or ()) != frame_count:
        return []
    return [frame for index in range(frame_count) if (frame := read_frame(path, dataset, index))]


def get_series_identifiers(dataset: Any) -> tuple[str, str, str]:
    """Return the series' number, description and UID, each "" if it is absent."""
    number, description, uid = (
        "" if (value := dataset.get(f"Series{name}")) is None else str(value)
        for name in ("Number", "Description", "InstanceUID")
    )
    return number, description, uid


def read_frame(path: Path, dataset: Any, index: int) -> DicomFrame | None:
    """Return the geometry of one frame of `dataset`, or None if it is incomplete."""

    def get_numbers(sequence: str, keyword: str) -> tuple[float, ...]:
        value = get_frame_attributes(dataset, index, sequence).get(keyword)
        return () if value is None or value == "" else tuple(map(float, np.ravel(value)))

    position = get_numbers("PlanePositionSequence", "ImagePositionPatient")
    orientation = get_numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = get_numbers("PixelMeasuresSequence", "PixelSpacing")
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2):
        return None
    times = (
        get_numbers("FrameContentSequence", "TemporalPositionIndex"),
        get_numbers("FrameContentSequence", "TemporalPositionIdentifier"),
        get_numbers("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
        get_numbers("CardiacSynchronizationSequence", "TriggerTime"),
    )
    is_color = (
        dataset.get("SamplesPerPixel") == 3 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR"
    )
    return DicomFrame(
        path=path,
        index=index,
        series=get_series_identifiers(dataset),
        position=position,
        orientation=orientation,
        spacing_xy=spacing[::-1],
        thickness=next(iter(get_numbers("PixelMeasuresSequence", "SliceThickness")), None),
        shape=(dataset.Rows, dataset.Columns, 3 if is_color else 1),
        times=tuple(next(iter(time), None) for time in times),
    )
