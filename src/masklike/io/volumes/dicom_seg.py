"""Write DICOM Segmentation objects through highdicom."""

import io
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from masklike import __version__
from masklike.core.atomic import write_atomic
from masklike.core.errors import InputError, MasklikeWarning, import_extra
from masklike.io.volumes.dicom_headers import read_dataset
from masklike.io.volumes.formats import validate_labels
from masklike.io.volumes.labels import find_label_values
from masklike.io.volumes.volume import Volume

# Required attributes that may be empty, which anonymizers often remove.
_EMPTY_ATTRIBUTES = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
_SERIES_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
_MAX_LABEL_BYTES = 64
_MAX_SEGMENTS = 1000  # Each segment has a frame for every slice that it touches.
_SERIES_NUMBER = 9000  # Viewers list it after the acquired series.


def write_dicom_seg(
    path: str | os.PathLike[str], labels: np.ndarray, volume: Volume, names: Mapping[int, str] | None = None
) -> None:
    """Write labels atomically as a binary DICOM SEG, which repeats the series' patient and study attributes.

    Args:
        path: The output file.
        labels: (1, Z, Y, X) or (Z, Y, X) non-negative integers. The values that occur or are in `names`
            become segments 1, 2, ... in ascending order.
        volume: The DICOM series that was labeled.
        names: The segment label of each value. The default is the value.

    Raises:
        MasklikeError: `volume` is not a DICOM series of one time point, or the file cannot be written.
    """
    write_atomic(Path(path), encode_dicom_seg(labels, volume, names))


def encode_dicom_seg(labels: np.ndarray, volume: Volume, names: Mapping[int, str] | None = None) -> bytes:
    """Return the content of the file that `write_dicom_seg` writes."""
    highdicom = import_extra("highdicom", "dicom-seg", "DICOM SEG")
    if volume.format != "dicom" or volume.shape[0] > 1:
        raise InputError(f"{volume.path} is not a DICOM series of one time point. Write a label volume.")
    labels, names = validate_labels(labels, volume), names or {}
    values = sorted({*find_label_values(labels), *names} - {0}) or [1]
    if len(values) > _MAX_SEGMENTS:
        raise InputError(
            f"{len(values):,} segments exceed the limit of {_MAX_SEGMENTS:,}. Write a label volume."
        )
    sources = _read_sources(volume)
    frames = volume.header[0]
    numbers = volume.create_labels(np.min_scalar_type(len(values)))[0]
    for z_index, frame in enumerate(frames):  # The planes of a multi-frame file are in its own order.
        plane_index = frame.index if len(sources) == 1 else z_index
        numbers[plane_index] = np.searchsorted([0, *values], labels[0, z_index])
    buffer = io.BytesIO()
    # The warning would print the patient's name.
    warnings.filterwarnings("ignore", "The string .* is unlikely to represent the intended person name")
    try:
        highdicom.seg.Segmentation(
            sources,
            numbers,
            "BINARY",
            [_describe_segment(n, names.get(value) or str(value)) for n, value in enumerate(values, 1)],
            series_instance_uid=highdicom.UID(),
            series_number=_SERIES_NUMBER,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="masklike",
            manufacturer_model_name="masklike",
            software_versions=__version__,
            device_serial_number="1",
            content_label="MASKLIKE",
            series_description="masklike segmentation",
            specific_character_set="ISO_IR 192",
            omit_empty_frames=bool(numbers.any()),
        ).save_as(buffer)
    except (AttributeError, TypeError, ValueError) as error:
        detail = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"DICOM SEG cannot refer to {volume.path} ({detail}). Write a label volume."
        ) from error
    return buffer.getvalue()


def _read_sources(volume: Volume) -> list[Any]:
    """Return the series' headers in z order, with the attributes that highdicom requires."""
    from pydicom.uid import generate_uid

    sources = [read_dataset(path) for path in dict.fromkeys(frame.path for frame in volume.header[0])]
    series_uids, missing = {keyword: generate_uid(None) for keyword in _SERIES_UIDS}, set()
    sources[0].decode()  # Its text is copied to a file with another character set.
    for source in sources:
        for keyword in _EMPTY_ATTRIBUTES:
            source.setdefault(keyword, "")
        for keyword, uid in (series_uids | {"SOPInstanceUID": generate_uid(None)}).items():
            if not source.get(keyword):
                setattr(source, keyword, uid)
                missing.add(keyword)
        if not source.get("SOPClassUID"):
            source.SOPClassUID = source.file_meta.get("MediaStorageSOPClassUID")
    _set_geometry(sources, volume)
    if missing:
        message = (
            f"{volume.path} lacks {', '.join(sorted(missing))}, so viewers may not link its DICOM SEG to it."
        )
        warnings.warn(message, MasklikeWarning, stacklevel=4)
    return sources


def _set_geometry(sources: list[Any], volume: Volume) -> None:
    """State the measured slice spacing where highdicom copies it from. Headers often omit or misstate it."""
    import highdicom
    import pydicom

    x_size, y_size, z_size = (
        pydicom.valuerep.DSfloat(size or 1, auto_format=True) for size in volume.axis_spacings_mm
    )
    for source in sources:
        source.SliceThickness = source.SpacingBetweenSlices = z_size
        if "PerFrameFunctionalGroupsSequence" in source:
            (shared,) = source.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()]
            shared.PixelMeasuresSequence = highdicom.PixelMeasuresSequence((y_size, x_size), z_size, z_size)
            shared.PlaneOrientationSequence = highdicom.PlaneOrientationSequence(
                "PATIENT", volume.header[0][0].orientation
            )
            source.SharedFunctionalGroupsSequence = [shared]


def _describe_segment(number: int, name: str) -> Any:
    import highdicom
    from pydicom.sr.coding import Code

    tissue = Code("85756007", "SCT", "Tissue")
    family = Code("123110", "DCM", "Artificial Intelligence")
    label = re.sub(r"[\\\x00-\x1f]", " ", name).encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")
    algorithm = highdicom.AlgorithmIdentificationSequence("masklike", family, __version__)
    return highdicom.seg.SegmentDescription(number, label, tissue, tissue, "SEMIAUTOMATIC", algorithm)
