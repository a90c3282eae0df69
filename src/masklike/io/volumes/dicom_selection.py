"""Apply `series` and `axis` to DICOM files that are segmented one by one, as they are stored."""

from pathlib import Path

from masklike.core.errors import InputError
from masklike.io import decoders
from masklike.io.read_options import ReadOptions
from masklike.io.volumes.dicom_headers import get_series_identifiers, read_dataset, read_frame
from masklike.io.volumes.dicom_series import compute_affine
from masklike.io.volumes.geometry import get_plane_name


def find_exclusion_reason(path: Path, options: ReadOptions) -> str | None:
    """Return why `options.series` or `options.axis` excludes a DICOM file. None for any other file."""
    if not (options.series or options.axis) or not decoders.is_dicom(path):
        return None
    try:
        with decoders.translate_read_errors(str(path)):
            dataset = read_dataset(path)
            if options.series and options.series not in get_series_identifiers(dataset):
                return f"it is not in the DICOM series {options.series!r}"
            frame = read_frame(path, dataset, 0) if "Rows" in dataset else None
            plane = frame and get_plane_name(compute_affine([frame]), 1)
    except InputError:  # Decoding reports it.
        return None
    if plane is None or options.axis in (None, "z", "t", plane):
        return None
    return f"its slices are {plane}, and only `masklike track` reslices DICOM along the axis {options.axis}"
