"""Write ImageJ ROI sets, which Fiji's ROI Manager opens."""

import io
import zipfile

import numpy as np
from roifile import ROI_TYPE, ImagejRoi

from masklike.core.result import Instance
from masklike.io.exports.job import ExportJob
from masklike.io.exports.names import UNPRINTABLE_PATTERN
from masklike.io.exports.polygons import trace_edge_rings

_MAX_COORDINATE = 60535  # The format stores a ROI's bounds in 16 bits, from -5000.
_MAX_VERTEX_COUNT, _MAX_POLYGON_SIDE = 65535, 32767
_MAX_GROUP = 255
_MOVE_TO, _LINE_TO, _CLOSE = 0, 1, 4  # The segment types of java.awt.geom.PathIterator.


def write_imagej_roi(job: ExportJob) -> None:
    """Write one RoiSet archive per image. A ROI's name is its object number and class."""
    labels = job.get_class_labels(rf"{UNPRINTABLE_PATTERN}|[/\\]")
    groups = {name: number for number, name in enumerate(job.classes[:_MAX_GROUP], 1)}
    for record in job.iter_records():
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for number, instance in enumerate(record.result.instances, 1):
                roi = _create_roi(instance)
                roi.name = f"{number:04d}-{labels[instance.class_name]}"
                roi.group = groups.get(instance.class_name, 0)
                roi.stroke_color = bytes.fromhex(f"ff{job.colors[instance.class_name][1:]}")
                # A `ZipInfo` has a fixed date, so that the export is reproducible.
                archive.writestr(zipfile.ZipInfo(f"{roi.name}.roi"), roi.tobytes(), zipfile.ZIP_DEFLATED)
        job.output.write(f"{record.stem}.zip", buffer.getvalue())


def _create_roi(instance: Instance) -> ImagejRoi:
    """Trace the pixel edges: a polygon if one suffices, and otherwise a composite shape."""
    rings = trace_edge_rings(instance)
    left, top, right, bottom = (min(value, _MAX_COORDINATE) for value in instance.box)
    roi = ImagejRoi(left=left, top=top, right=right, bottom=bottom)
    fits_16_bits = max(instance.box) <= _MAX_COORDINATE and max(instance.crop.shape) <= _MAX_POLYGON_SIDE
    if len(rings) == 1 and len(rings[0]) <= _MAX_VERTEX_COUNT and fits_16_bits:
        roi.roitype, roi.n_coordinates = ROI_TYPE.TRACED, len(rings[0])
        roi.integer_coordinates = (rings[0] - (left, top)).astype(np.int32)
        return roi
    segments = []
    for ring in rings:
        operations = np.r_[_MOVE_TO, np.full(len(ring) - 1, _LINE_TO)]
        segments += [np.column_stack([operations, ring]).ravel(), np.array([_CLOSE])]
    roi.multi_coordinates = np.concatenate(segments).astype(np.float32)
    roi.roitype, roi.shape_roi_size = ROI_TYPE.RECT, len(roi.multi_coordinates)
    return roi
