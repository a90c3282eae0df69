"""Decode DICOM: apply the modality transform, the VOI transform and the polarity, in that order."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError, import_extra
from masklike.io.decoders import dicom_codecs
from masklike.io.decoders.raw_image import RawImage, validate_spacing
from masklike.io.intensity import CT_WINDOW, find_8bit_scale, scale_to_uint8, select_valid_pixels
from masklike.io.read_options import ReadOptions

_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


class DicomReader:
    """Reads the frames of one DICOM file."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        pydicom = import_extra("pydicom", "dicom", "DICOM")
        self._dataset = dataset = pydicom.dcmread(path, force=True, defer_size="64 KB")
        if not any(tag in dataset for tag in _PIXEL_TAGS):
            raise InputError("this DICOM file has no pixel data or is truncated. Give an image file.")
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, _ = dataset.original_encoding
            syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax
        self.frame_count = int(dataset.get("NumberOfFrames") or 1)
        options.check_frame_count(self.frame_count)

    def close(self) -> None:
        """Do nothing: pydicom opens the file only while it loads the deferred pixel data."""

    def read_frame(self, index: int, options: ReadOptions) -> RawImage:
        from pydicom.pixels import apply_color_lut

        dataset = self._dataset
        options.check_size(dataset.Rows, dataset.Columns)
        decoder = dicom_codecs.get_decoder(dataset.file_meta.TransferSyntaxUID)
        stored, _ = decoder.as_array(dataset, index=index)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            colors = apply_color_lut(stored, dataset)[..., :3]
            raw_image = RawImage(colors, window=(0, 65535 if colors.max() > 255 else 255))
        elif stored.ndim == 3:
            raw_image = RawImage(stored)
        else:
            raw_image = self._transform_grayscale(stored[..., None], index, options)
        spacing = get_frame_attributes(dataset, index, "PixelMeasuresSequence").get("PixelSpacing")
        if np.shape(spacing) != (2,):
            return raw_image
        return replace(raw_image, spacing_xy_mm=validate_spacing(*spacing[::-1]))  # Stored as (y, x).

    def read_modality_frame(self, index: int, options: ReadOptions) -> RawImage:
        """Return a frame's rescaled values, with its window only if that applies to them linearly."""
        raw_image = self.read_frame(index, replace(options, intensity_range=None))
        if raw_image.modality_values is None:
            return raw_image
        window = raw_image.window if raw_image.values is raw_image.modality_values else None
        if window is None and self._dataset.get("Modality") == "CT":
            window = CT_WINDOW
        return replace(raw_image, values=raw_image.modality_values, window=window, modality_values=None)

    def _transform_grayscale(self, stored: np.ndarray, index: int, options: ReadOptions) -> RawImage:
        """Apply the grayscale pipeline of PS3.4 N.2 to (H, W, 1) stored values."""
        dataset = self._dataset
        nodata = _find_padding(stored, dataset)
        rescale = get_frame_attributes(dataset, index, "PixelValueTransformationSequence")
        slope = float(rescale.get("RescaleSlope") or 1)
        intercept = float(rescale.get("RescaleIntercept") or 0)
        values = stored
        is_linear = slope > 0 and not rescale.get("ModalityLUTSequence")
        is_signed = stored.dtype.kind != "u"
        if rescale.get("ModalityLUTSequence"):
            values, _ = _apply_lut(stored, rescale.ModalityLUTSequence[0], is_signed)
        elif (slope, intercept) != (1, 0):
            values = stored * np.float32(slope) + np.float32(intercept)
            is_signed = is_signed or min(slope, intercept) < 0

        modality_values = values
        voi = get_frame_attributes(dataset, index, "FrameVOILUTSequence")
        center, width = _get_first_number(voi.get("WindowCenter")), _get_first_number(voi.get("WindowWidth"))
        function = voi.get("VOILUTFunction") or "LINEAR"
        window: tuple[float, float] | None = None
        if options.intensity_range:
            window = options.intensity_range
        elif center is not None and width is not None and width > 0:
            if function == "SIGMOID":
                values, window = np.tanh(2 * (values - center) / width), (-1, 1)
            else:
                offset = 1 if function == "LINEAR" and width > 1 else 0  # PS3.3 C.11.2.1.2.
                window = (center - width / 2, center + width / 2 - offset)
        elif voi.get("VOILUTSequence"):
            values, window = _apply_lut(values, voi.VOILUTSequence[0], is_signed)
        elif is_linear and find_8bit_scale(select_valid_pixels(stored, nodata)):
            values = stored
        elif dataset.get("Modality") == "CT":
            window = CT_WINDOW

        if dataset.get("PresentationLUTSequence"):
            entries, output_window = _parse_lut(dataset.PresentationLUTSequence[0])
            positions = np.linspace(0, len(entries) - 1, 256).round().astype(int)
            values = entries[positions][scale_to_uint8(values, window, nodata)]
            return RawImage(values, nodata=nodata, window=output_window, modality_values=modality_values)
        # A MONOCHROME1 image declares INVERSE to describe the same inversion, not a second one.
        is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
        is_inverted |= dataset.get("PresentationLUTShape") == "INVERSE"
        return RawImage(
            values, nodata=nodata, window=window, is_inverted=is_inverted, modality_values=modality_values
        )


def get_frame_attributes(dataset: Any, index: int, sequence: str) -> Any:
    """Return a frame's item of `sequence` from the functional groups, or the top-level dataset."""
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    shared = dataset.get("SharedFunctionalGroupsSequence") or ()
    groups = [*([per_frame[index]] if index < len(per_frame) else []), *shared]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), dataset)


def _find_padding(stored: np.ndarray, dataset: Any) -> np.ndarray | None:
    """Return where stored values are in the padding range (PS3.3 C.7.5.1.1.2), or None if there is none."""
    for prefix in ("", "Float", "DoubleFloat"):
        value = _get_first_number(dataset.get(f"{prefix}PixelPaddingValue"))
        if value is not None:
            limit = _get_first_number(dataset.get(f"{prefix}PixelPaddingRangeLimit"))
            bounds = np.array([value, value if limit is None else limit])
            if stored.dtype == np.int16:  # Some writers store a negative value as unsigned.
                bounds = bounds.astype(np.int64).astype(np.int16)
            return (stored >= bounds.min()) & (stored <= bounds.max())
    return None


def _parse_lut(item: Any) -> tuple[np.ndarray, tuple[float, float]]:
    """Return a LUT's entries and its output range (PS3.3 C.11.1.1.1 and C.11.2.1.1).

    pydicom's own functions misread 8-bit entries and do not look in functional groups.
    """
    entry_count, _, bit_count = item.LUTDescriptor
    entry_count = entry_count % 65536 or 65536
    data = item.LUTData
    if isinstance(data, bytes):
        words = np.frombuffer(data, ">u2" if item.original_encoding[1] is False else "<u2")
    else:
        words = np.ravel(data)
    entries = words.astype("<u2")
    if bit_count <= 8 and len(entries) < entry_count:  # Two entries per word.
        entries = entries.view(np.uint8)
    entries = entries[:entry_count]
    if bit_count <= 8 and entries.max() > 255 and not (entries & 255).any():  # Entries in the high byte.
        entries = entries >> 8
    return entries, (0, 2 ** max(bit_count, int(entries.max()).bit_length()) - 1)


def _apply_lut(values: np.ndarray, item: Any, is_signed: bool) -> tuple[np.ndarray, tuple[float, float]]:
    """Return `values` mapped through a LUT, and its output range. `is_signed` describes the input."""
    entries, output_range = _parse_lut(item)
    first_input = item.LUTDescriptor[1]
    if is_signed and first_input >= 32768:  # Implicit VR does not say that the descriptor is signed.
        first_input -= 65536
    indices = np.subtract(values, first_input, dtype=np.float32).round().clip(0, len(entries) - 1)
    return entries[indices.astype(np.uint16)], output_range


def _get_first_number(value: Any) -> float | None:
    """Return the first number of an attribute of any multiplicity, or None if it is empty."""
    return None if value is None or value == "" else float(np.ravel(value)[0])
