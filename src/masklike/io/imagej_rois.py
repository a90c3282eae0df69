"""Rasterize ImageJ ROI sets. As in ImageJ, (0, 0) is the top left corner of the first pixel."""

import os
import warnings
from pathlib import Path

import numpy as np
import roifile
from roifile import ROI_SUBTYPE, ROI_TYPE

from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.result import Instance
from masklike.io.instance_labels import paint_instances

ROI_SUFFIXES = (".roi", ".zip")
_LINE_TYPES = (ROI_TYPE.LINE, ROI_TYPE.POLYLINE, ROI_TYPE.FREELINE)
_AREA_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.RECT, ROI_TYPE.OVAL, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
_OVERLAY_SUBTYPES = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)


def is_roi_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in ROI_SUFFIXES


def read_roi_labels(path: str | os.PathLike[str], size_hw: tuple[int, int]) -> np.ndarray:
    """Return (H, W) labels with one value for each area or line in a `.roi` file or a RoiSet archive."""
    rois = roifile.roiread(path)
    rois = rois if isinstance(rois, list) else [rois]
    instances = [instance for roi in rois if (instance := _rasterize_roi(roi, size_hw))]
    reason = f"an area or a line inside the {size_hw[1]}x{size_hw[0]} image"
    if rois and not instances:
        raise InputError(f"none of its {len(rois)} ROIs is {reason}. Give the image that they were drawn on.")
    if skipped_count := len(rois) - len(instances):
        message = f"Skipped {skipped_count} of the {len(rois)} ROIs in {path}: not {reason}."
        warnings.warn(message, MasklikeWarning, stacklevel=2)
    return paint_instances(instances, size_hw)


def _rasterize_roi(roi: roifile.ImagejRoi, size_hw: tuple[int, int]) -> Instance | None:
    if roi.subtype in _OVERLAY_SUBTYPES or roi.roitype not in (*_LINE_TYPES, *_AREA_TYPES):
        return None
    paths = [np.asarray(path, float) for path in roi.coordinates(multi=True) if len(path)]
    if not paths:
        return None
    points, line_width = np.concatenate(paths), max(1, roi.stroke_width)
    corner = (np.floor(points.min(axis=0)) - line_width).clip(0, size_hw[::-1]).astype(int)
    width, height = (np.ceil(points.max(axis=0)) + line_width).clip(0, size_hw[::-1]).astype(int) - corner
    if not width or not height:
        return None
    if roi.roitype in _LINE_TYPES:  # The vertices of a line are pixel centers.
        vertices = (points - corner).round().astype(np.int32)
        import cv2  # Slow to import, and only line ROIs need it.

        crop = cv2.polylines(np.zeros((height, width), np.uint8), [vertices], False, 1, line_width).view(bool)
    else:
        crop = _fill_even_odd([path - corner for path in paths], height, width)
    if not crop.any():
        return None
    instance = Instance.from_mask(crop, "", 1.0)
    left, top, right, bottom = (instance.box + np.tile(corner, 2)).tolist()
    return Instance("", 1.0, (left, top, right, bottom), instance.crop, size_hw)


def _fill_even_odd(rings: list[np.ndarray], height: int, width: int) -> np.ndarray:
    """Return (height, width) bool, True for pixel centers inside an odd number of the (N, 2) x, y rings."""
    starts, ends = np.concatenate(rings), np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    first_rows, stop_rows = np.sort(np.floor([starts[:, 1] + 0.5, ends[:, 1] + 0.5]).clip(0, height), axis=0)
    row_counts = (stop_rows - first_rows).astype(int)
    edges = np.repeat(np.arange(len(starts)), row_counts)  # One entry for each row that an edge crosses.
    rows = np.arange(len(edges)) + (stop_rows.astype(int) - row_counts.cumsum())[edges]
    (x, y), (dx, dy) = starts[edges].T, (ends - starts)[edges].T
    columns = np.floor(x + (rows + 0.5 - y) * dx / dy + 0.5).clip(0, width).astype(int)
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :width]
