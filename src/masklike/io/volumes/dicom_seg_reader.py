"""Read a DICOM Segmentation object onto the grid of a volume."""

from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError
from masklike.io import decoders
from masklike.io.decoders import dicom_codecs
from masklike.io.decoders.dicom import get_frame_attributes
from masklike.io.volumes.dicom_headers import read_dataset, read_frame
from masklike.io.volumes.dicom_series import compute_affine
from masklike.io.volumes.geometry import align_to_grid
from masklike.io.volumes.volume import Volume


def read_segment_names(path: Path) -> dict[int, str]:
    """Return the label of each segment number. Empty unless `path` is a DICOM SEG."""
    segments = read_dataset(path).get("SegmentSequence", ()) if decoders.is_dicom(path) else ()
    return {int(segment.SegmentNumber): str(segment.get("SegmentLabel", "")) for segment in segments}


def read_dicom_seg(path: Path, volume: Volume) -> np.ndarray:
    """Return (1, Z, Y, X) segment numbers. Where segments overlap, the higher number wins."""
    import pydicom

    dataset = pydicom.dcmread(path)
    if volume.affine is None or volume.shape[0] > 1:
        raise InputError(f"{volume.path} is not a scan of one time point. Give a label volume instead.")
    volume.options.check_size(dataset.Rows, dataset.Columns)
    volume.options.check_frame_count(int(dataset.NumberOfFrames))
    labels = volume.create_labels(np.min_scalar_type(max(read_segment_names(path))))
    decoder = dicom_codecs.get_decoder(dataset.file_meta.TransferSyntaxUID)
    for index, (pixels, _) in enumerate(decoder.iter_array(dataset)):
        frame, numbers = read_frame(path, dataset, index), _get_numbers(dataset, index, pixels)
        aligned = frame and align_to_grid(
            numbers[None, None], compute_affine([frame]), volume.affine, volume.shape
        )
        if not aligned:
            raise InputError(
                f"frame {index} is not on the grid of {volume.path}. Give the series it refers to."
            )
        values, window = aligned
        np.maximum(labels[window], values, out=labels[window], casting="unsafe")
    return labels


def _get_numbers(dataset: Any, index: int, pixels: np.ndarray) -> np.ndarray:
    """Return the (H, W) segment numbers of one frame."""
    if dataset.SegmentationType == "LABELMAP":
        return pixels
    segment = get_frame_attributes(dataset, index, "SegmentIdentificationSequence")
    is_inside = pixels > dataset.get("MaximumFractionalValue", 1) / 2
    return np.asarray(is_inside * np.uint16(segment.ReferencedSegmentNumber))
